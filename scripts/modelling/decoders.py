"""Llama-shaped decoders with 4-bit weights, in the operators that ONNX Runtime publishes them with.

Writing one needs only onnx and NumPy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array = NDArray[Any]

BLOCK = 32
POSITIONS = 8192
EPSILON = 1e-5
CONTRIB = "com.microsoft"


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    heads: int
    key_heads: int
    layers: int
    words: int
    rotary_base: float

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def projected(self) -> int:
        """The features of the queries, the keys and the values together."""
        return (self.heads + 2 * self.key_heads) * self.head_size


SHAPES = {
    "SmolLM2-135M": Shape(576, 1536, 9, 3, 30, 49152, 1e5),
    "Llama-3.2-1B": Shape(2048, 8192, 32, 8, 16, 128256, 5e5),
}


def quantize(weights: Array) -> tuple[Array, Array]:
    """MatMulNBits' packed values and scales. Each block's largest magnitude becomes -8."""
    blocks = weights.reshape(len(weights), -1, BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -8
    values = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)) + 8, 0, 15).astype(np.uint8)
    return values[..., 0::2] | values[..., 1::2] << 4, scales.ravel()


class Writer:
    """Builds a decoder from `trained` weights under Hugging Face's names, or from seeded ones."""

    def __init__(self, shape: Shape, dtype: type, trained: Mapping[str, Array] | None) -> None:
        self.shape, self.dtype, self.trained = shape, np.dtype(dtype), trained
        self.random = np.random.default_rng(0)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        self.model = helper.make_model(
            helper.make_graph([], "decoder", [], []), opset_imports=opsets, ir_version=10
        )

    def write(self) -> onnx.ModelProto:
        shape, graph = self.shape, self.model.graph
        for name, length in (("input_ids", "sequence"), ("attention_mask", "total")):
            graph.input.append(
                helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
            )
        graph.output.append(self._floats("logits", ["batch", "sequence", shape.words]))
        self._lengths_and_tables()
        residual = self._node("Gather", [self._embedding(), "input_ids"], "embedded")
        x = self._node(
            "SimplifiedLayerNormalization",
            [residual, self._gain("model.layers.0.input_layernorm")],
            "normalized",
            epsilon=EPSILON,
        )
        for layer in range(shape.layers):
            name = f"model.layers.{layer}"
            x = self._attention(layer, x)
            x, residual = self._skip_norm(f"{name}.post_attention_layernorm", x, residual)
            x = self._feed_forward(f"{name}.mlp", x)
            following = f"model.layers.{layer + 1}.input_layernorm"
            x, residual = self._skip_norm(
                following if layer + 1 < shape.layers else "model.norm", x, residual
            )
        self._linear(["lm_head"], x, (shape.words, shape.width), "logits")
        return self.model

    def _floats(self, name: str, dims: list[int | str]) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, element, dims)

    def _constant(self, name: str, values: Array) -> str:
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        self.model.graph.initializer.add(
            name=name, data_type=element, dims=values.shape, raw_data=values.tobytes()
        )
        return name

    def _node(self, op: str, inputs: list[str], *outputs: str, **attributes: object) -> str:
        self.model.graph.node.append(
            helper.make_node(op, inputs, outputs, outputs[0], **attributes)
        )
        return outputs[0]

    def _lengths_and_tables(self) -> None:
        one, axes = self._constant("one", np.array(1)), self._constant("axes", np.array([1]))
        lengths = self._node("ReduceSum", ["attention_mask", axes], "lengths", keepdims=0)
        last = self._node("Sub", [lengths, one], "last_rows")
        self._node("Cast", [last], "seqlens_k", to=TensorProto.INT32)
        dims = self._node("Shape", ["attention_mask"], "mask_shape")
        total = self._node("Gather", [dims, one], "mask_length")
        self._node("Cast", [total], "total_length", to=TensorProto.INT32)
        size = self.shape.head_size
        frequencies = self.shape.rotary_base ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(POSITIONS), frequencies)
        self._constant("cos", np.cos(angles).astype(self.dtype))
        self._constant("sin", np.sin(angles).astype(self.dtype))

    def _embedding(self) -> str:
        if self.trained:
            table = self.trained["model.embed_tokens.weight"].astype(self.dtype)
        else:
            rows = self.random.standard_normal((1021, self.shape.width)).astype(self.dtype)
            table = rows[np.arange(self.shape.words) % len(rows)]
        return self._constant("embedding", table)

    def _gain(self, name: str) -> str:
        seeded = self.random.uniform(0.5, 1.5, self.shape.width)
        gain = self.trained[f"{name}.weight"] if self.trained else seeded
        return self._constant(f"{name}.weight", gain.astype(self.dtype))

    def _skip_norm(self, name: str, x: str, residual: str) -> tuple[str, str]:
        inputs, outputs = [residual, x, self._gain(name)], [name, "", "", f"{name}.sum"]
        op = "SkipSimplifiedLayerNormalization"
        return self._node(op, inputs, *outputs, domain=CONTRIB, epsilon=EPSILON), outputs[3]

    def _linear(self, parts: list[str], x: str, dims: tuple[int, int], output: str) -> str:
        """One product whose weights are those of `parts`, one below the other."""
        columns, depth = dims
        if self.trained:
            values, scales = quantize(np.vstack([self.trained[f"{part}.weight"] for part in parts]))
        else:
            values = np.frombuffer(self.random.bytes(columns * depth // 2), np.uint8)
            values = values.reshape(columns, depth // BLOCK, BLOCK // 2)
            signed = self.random.random(columns * depth // BLOCK, np.float32) - 0.5
            scales = signed * 0.75 / depth**0.5  # Results are then as large as the sources.
        inputs = [
            x,
            self._constant(f"{output}.values", values),
            self._constant(f"{output}.scales", scales.astype(self.dtype)),
        ]
        return self._node(
            "MatMulNBits",
            inputs,
            output,
            domain=CONTRIB,
            K=depth,
            N=columns,
            bits=4,
            block_size=BLOCK,
        )

    def _attention(self, layer: int, x: str) -> str:
        shape, graph, name = self.shape, self.model.graph, f"model.layers.{layer}.self_attn"
        parts = [f"{name}.{part}_proj" for part in "qkv"]
        packed = self._linear(parts, x, (shape.projected, shape.width), f"{name}.qkv")
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        presents = [f"present.{layer}.{part}" for part in ("key", "value")]
        for past, present in zip(pasts, presents, strict=True):
            graph.input.append(
                self._floats(past, ["batch", shape.key_heads, "past", shape.head_size])
            )
            graph.output.append(
                self._floats(present, ["batch", shape.key_heads, "total", shape.head_size])
            )
        mixed = self._node(
            "GroupQueryAttention",
            [packed, "", "", *pasts, "seqlens_k", "total_length", "cos", "sin"],
            name,
            *presents,
            domain=CONTRIB,
            num_heads=shape.heads,
            kv_num_heads=shape.key_heads,
            do_rotary=1,
        )
        return self._linear([f"{name}.o_proj"], mixed, (shape.width, shape.width), f"{name}.out")

    def _feed_forward(self, name: str, x: str) -> str:
        dims = (self.shape.hidden, self.shape.width)
        gate, up = (
            self._linear([f"{name}.{part}_proj"], x, dims, f"{name}.{part}")
            for part in ("gate", "up")
        )
        sigmoid = self._node("Sigmoid", [gate], f"{name}.sigmoid")
        silu = self._node("Mul", [gate, sigmoid], f"{name}.silu")
        gated = self._node("Mul", [silu, up], f"{name}.gated")
        return self._linear([f"{name}.down_proj"], gated, dims[::-1], f"{name}.down")
