"""BERT-base and ViT-base, exported by PyTorch and quantized by ONNX Runtime."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from numpy.typing import NDArray
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from modelling.network import BATCH
from modelling.ort import OPSET

CHECKPOINTS = {
    "bert-base": "google-bert/bert-base-uncased",
    "vit-base": "google/vit-base-patch16-224",
}
OUTPUT = "last_hidden_state"
SEQUENCE_LENGTH = 128

Feed = dict[str, NDArray[np.generic]]


class HiddenStates(torch.nn.Module):
    """Takes its inputs by position and gives one tensor, as the exporter wants."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


@dataclass(frozen=True)
class Encoder:
    """A float encoder in evaluation mode, seeded inputs for it, and their symbolic axes."""

    module: torch.nn.Module
    samples: Feed
    symbolic_axes: dict[int, str]


def load(name: str, *, pretrained: bool, layers: int | None) -> Encoder:
    """The named encoder, or its first layers. Random weights need no download."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    samples: Feed
    if name == "bert-base":
        kind, samples, axes = transformers.BertModel, _padded_tokens(rng), {0: BATCH, 1: "sequence"}
    else:
        samples = {"pixel_values": rng.uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32)}
        kind, axes = transformers.ViTModel, {0: BATCH}
    config = kind.config_class(attn_implementation="eager")
    config.num_hidden_layers = layers or config.num_hidden_layers
    if pretrained:
        model = kind.from_pretrained(CHECKPOINTS[name], config=config, add_pooling_layer=False)
    else:
        model = kind(config, add_pooling_layer=False)
        # Biases start as zeros and gains as ones, which an exporter would share or drop.
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.data += 0.02 * torch.randn_like(vector)
    return Encoder(HiddenStates(model, list(samples)).eval(), samples, axes)


def _padded_tokens(rng: np.random.Generator) -> Feed:
    positions, lengths = np.arange(SEQUENCE_LENGTH), np.array([[SEQUENCE_LENGTH], [77]])
    mask = (positions < lengths).astype(np.int64)
    return {
        "input_ids": mask * rng.integers(1000, 30000, mask.shape),
        "attention_mask": mask,
        "token_type_ids": mask * (positions >= lengths // 2),
    }


class OneBatch:
    """Gives the calibrator one batch."""

    def __init__(self, samples: Feed) -> None:
        self._feeds = iter([samples])

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _static(encoder: Encoder, exported: Path, path: Path) -> None:
    """QuantizeLinear and DequantizeLinear nodes around each product that has weights."""
    quantize_static(
        exported,
        path,
        OneBatch(encoder.samples),
        quant_format=QuantFormat.QDQ,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=_products_with_weights(exported),
        per_channel=True,
        activation_type=QuantType.QInt8,
        weight_type=QuantType.QInt8,
    )


def _dynamic(_: Encoder, exported: Path, path: Path) -> None:
    """DynamicQuantizeLinear and MatMulInteger, and 8-bit embedding tables."""
    quantize_dynamic(exported, path, op_types_to_quantize=["MatMul", "Gather"], per_channel=True)


SPELLINGS: dict[str, Callable[[Encoder, Path, Path], None]] = {
    "static": _static,
    "dynamic": _dynamic,
}


def _products_with_weights(exported: Path) -> list[str]:
    graph = onnx.load(exported).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [
        node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights
    ]


def write(encoder: Encoder, spellings: list[str], stem: Path) -> Iterator[Path]:
    """Exports once, then writes STEM-SPELLING.onnx for each spelling."""
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder) / "float.onnx"
        torch.onnx.export(
            encoder.module,
            tuple(torch.from_numpy(array) for array in encoder.samples.values()),
            exported,
            input_names=list(encoder.samples),
            output_names=[OUTPUT],
            dynamic_axes=dict.fromkeys([*encoder.samples, OUTPUT], encoder.symbolic_axes),
            opset_version=OPSET,
            dynamo=False,
        )
        for spelling in spellings:
            path = stem.with_name(f"{stem.name}-{spelling}.onnx")
            SPELLINGS[spelling](encoder, exported, path)
            yield path
