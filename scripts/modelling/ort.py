"""Quantization by ONNX Runtime's `quantize_static`, in its QDQ form and its operator form."""

import tempfile
from collections.abc import Collection
from enum import Enum
from pathlib import Path

import numpy as np
import torch
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from modelling.network import BATCH, INPUT, OUTPUT, Floats, Network

OPSET = 17


class Option(Enum):
    """A departure from asymmetric s8 activations, s8 weights per channel and int32 biases."""

    U8 = "u8 activations"
    SYMMETRIC = "activation ranges centred on zero"
    PER_TENSOR = "one scale for all of a weight"
    FLOAT_BIAS = "biases stay float"
    FLOAT_WEIGHTS = "float weights behind a Q and DQ pair"
    DEDICATED_PAIRS = "a Q and DQ pair for each consumer"

    @property
    def flag(self) -> str:
        """The option's name on the command line and in file names."""
        return self.name.lower().replace("_", "-")


class _CalibrationReader:
    """Feeds the calibrator one image at a time, since it keeps every activation of a batch."""

    def __init__(self, images: Floats) -> None:
        self._feeds = ({INPUT: image[np.newaxis]} for image in images)

    def get_next(self) -> dict[str, Floats] | None:
        return next(self._feeds, None)


def write_qdq(network: Network, path: Path, options: Collection[Option] = ()) -> None:
    """Float operators between QuantizeLinear and DequantizeLinear nodes."""
    _quantize(network, path, QuantFormat.QDQ, options)


def write_operators(network: Network, path: Path) -> None:
    """QLinearConv and its kin, on s8: with u8, ONNX Runtime's own results saturate on AVX2."""
    _quantize(network, path, QuantFormat.QOperator, ())


def _quantize(network: Network, path: Path, form: QuantFormat, options: Collection[Option]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        float_model = Path(folder) / "float.onnx"
        torch.onnx.export(
            network.module,
            (torch.from_numpy(network.samples),),
            float_model,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: BATCH}, OUTPUT: {0: BATCH}},
            opset_version=OPSET,
            dynamo=False,  # The PT2E spellings cover the other exporter.
        )
        quantize_static(
            float_model,
            path,
            _CalibrationReader(network.calibration),
            quant_format=form,
            per_channel=Option.PER_TENSOR not in options,
            activation_type=QuantType.QUInt8 if Option.U8 in options else QuantType.QInt8,
            weight_type=QuantType.QInt8,
            extra_options={
                "ActivationSymmetric": Option.SYMMETRIC in options,
                "QuantizeBias": Option.FLOAT_BIAS not in options,
                "AddQDQPairToWeight": Option.FLOAT_WEIGHTS in options,
                "DedicatedQDQPair": Option.DEDICATED_PAIRS in options,
            },
        )
