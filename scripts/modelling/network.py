"""A float network with the data that quantizing it needs, and the run that checks the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

INPUT = "image"
OUTPUT = "logits"
BATCH = "batch"

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Network:
    """A classifier in evaluation mode. Images are [N, C, H, W] and ready to feed."""

    module: torch.nn.Module
    calibration: Floats
    samples: Floats


def logits_as_written(model: Path, images: Floats) -> Floats:
    """A classifier's result, from `output_as_written`."""
    return output_as_written(model, {INPUT: images})


def output_as_written(model: Path, inputs: Mapping[str, NDArray[np.generic]]) -> Floats:
    """Runs the file node by node in ONNX Runtime, whose fused int8 kernels saturate on AVX2."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    output: Floats = session.run(None, inputs)[0]
    return output
