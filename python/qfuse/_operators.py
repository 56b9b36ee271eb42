"""`qconv2d` and `qlinear`: one fused layer, on arrays or tensors."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from qfuse import _tensors
from qfuse._activations import ACTIVATIONS
from qfuse._graph import Graph
from qfuse._native import Error
from qfuse._session import InferenceSession
from qfuse._tensors import Tensor
from qfuse._types import BFLOAT16, TYPES, is_float

PostOp: TypeAlias = str | tuple[Any, ...]

_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "min": "Min", "max": "Max"}
_INT8 = (np.dtype(np.int8), np.dtype(np.uint8))
_OUTPUT_TYPES = ("s8", "u8", "f32", "f16", "bf16")


class LayerOptions(TypedDict, total=False):
    """What `qconv2d` and `qlinear` both take. Scales default to 1 and zero points to 0.

    A number is compiled into the kernel, so give a value that often changes as an array or tensor.

    Attributes:
        weight_scale, weight_zero_point: One for all weights, or one for each output channel.
        bias: Floats, one for each output channel, which are added after the scales.
        post_ops: Applied in order, in f32. Each is a name such as `"relu"`, or a tuple such as
            `("clip", 0, 6)`, `("add", floats)` or `("add", integers, scale, zero_point)`.
        output_type: `s8`, `u8`, `f16`, `bf16`, or by default `f32`.
        device: By default that of the tensors, or for NumPy arrays the best one present.
    """

    input_scale: Tensor
    input_zero_point: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor
    bias: Tensor
    post_ops: Sequence[PostOp]
    output_type: str
    output_scale: Tensor
    output_zero_point: Tensor
    device: str


def qconv2d(
    input: Tensor,
    weights: Tensor,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    **options: Unpack[LayerOptions],
) -> Tensor:
    """Convolves 8-bit images `[N, C, H, W]` with 8-bit weights `[O, C / groups, KH, KW]`.

    `LayerOptions` describes the scales, the bias, the post-ops and the result.
    """

    def pair(value: int | Sequence[int]) -> tuple[int, ...]:
        return tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),) * 2

    layer = _Layer(input, weights, options, channel_axis=0)
    geometry = {"strides": pair(stride), "pads": pair(padding) * 2, "dilations": pair(dilation)}
    return layer.run(layer.graph.op("Conv", *layer.factors, *layer.bias, group=groups, **geometry))


def qlinear(input: Tensor, weights: Tensor, **options: Unpack[LayerOptions]) -> Tensor:
    """Multiplies an 8-bit input `[.., M, K]` by 8-bit weights `[K, N]`.

    `LayerOptions` describes the scales, the bias, the post-ops and the result.
    """
    layer = _Layer(input, weights, options, channel_axis=-1)
    product = layer.graph.op("MatMul", *layer.factors)
    return layer.run(layer.graph.op("Add", product, *layer.bias) if layer.bias else product)


class _Layer:
    """The graph of one call, in which each array or tensor is an input."""

    def __init__(
        self, x: Tensor, weights: Tensor, options: LayerOptions, channel_axis: int
    ) -> None:
        if unknown := options.keys() - LayerOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.graph, self._options = Graph(), options
        self._feed: dict[str, Tensor] = {}
        self._library = _tensors.library_of([x])
        self.factors = [
            self._dequantized("input", x, *self._quantization("input")),
            self._dequantized("weight", weights, *self._quantization("weight"), channel_axis),
        ]
        bias = options.get("bias")
        self.bias = [] if bias is None else [self._floats("bias", bias)]

    def run(self, value: str) -> Tensor:
        """Applies the post-ops and the output's type to the product, and computes it."""
        post_ops = self._options.get("post_ops", ())
        for index, post_op in enumerate([post_ops] if isinstance(post_ops, str) else post_ops):
            name, *arguments = (post_op,) if isinstance(post_op, str) else post_op
            value = self._post_op(f"post_ops[{index}]", value, name, arguments)
        self.graph.outputs = [self._stored(value)]
        device = self._options.get("device") or (self._library.device if self._library else "auto")
        return _session(self.graph, device).run(None, self._feed)[0]

    def _post_op(self, place: str, value: str, name: str, arguments: list[Any]) -> str:
        if name in _BINARY and len(arguments) == 1:
            return self.graph.op(_BINARY[name], value, self._floats(place, *arguments))
        if name in _BINARY and len(arguments) == 3:
            return self.graph.op(_BINARY[name], value, self._dequantized(place, *arguments))
        if name in _BINARY:
            raise Error(f"{place}: {name} takes floats, or integers, a scale and a zero point")
        if name not in ACTIVATIONS:
            raise Error(f"{place} is {name!r}; there are {', '.join([*ACTIVATIONS, *_BINARY])}")
        try:
            return ACTIVATIONS[name](self.graph, value, *arguments)
        except TypeError:
            expected = list(inspect.signature(ACTIVATIONS[name]).parameters)[2:]
            raise Error(f"{place}: {name} takes the numbers {expected}") from None

    def _stored(self, value: str) -> str:
        name = self._options.get("output_type", "f32")
        if name not in _OUTPUT_TYPES:
            raise Error(f"output_type is {name!r}; there are {', '.join(_OUTPUT_TYPES)}")
        dtype = TYPES[name].numpy
        if dtype in _INT8:
            parameters = self._parameters("output", dtype, *self._quantization("output"))
            return self.graph.op("QuantizeLinear", value, *parameters)
        if self._options.keys() & {"output_scale", "output_zero_point"}:
            raise Error("output_scale and output_zero_point need the output_type s8 or u8")
        return value if name == "f32" else self.graph.cast(value, dtype)

    def _quantization(self, role: str) -> tuple[Tensor, Tensor]:
        return self._options.get(f"{role}_scale", 1), self._options.get(f"{role}_zero_point", 0)

    def _dequantized(
        self,
        role: str,
        integers: Tensor,
        scale: Tensor,
        zero_point: Tensor,
        axis: int | None = None,
    ) -> str:
        dtype = self._dtype(integers)
        if dtype not in _INT8:
            raise Error(f"{role} has the type {dtype}; it must be int8 or uint8")
        value = self._input(role, integers, dtype)
        parameters = self._parameters(role, dtype, scale, zero_point, per_channel=axis is not None)
        return self.graph.op("DequantizeLinear", value, *parameters, axis=axis or 0)

    def _parameters(
        self,
        role: str,
        dtype: np.dtype[Any],
        scale: Tensor,
        zero_point: Tensor,
        per_channel: bool = False,
    ) -> list[str]:
        """A scale and a zero point of the same shape, as ONNX requires."""
        shape = max(tuple(np.shape(scale)), tuple(np.shape(zero_point)), key=math.prod)
        if math.prod(shape) != 1 and not per_channel:
            raise Error(f"the scale and the zero point of {role} must be single values")
        limits = np.iinfo(dtype)
        if _is_number(zero_point) and zero_point not in range(limits.min, limits.max + 1):
            raise Error(f"the zero point of {role} is {zero_point}, which {dtype} does not hold")

        def parameter(name: str, value: Tensor, dtype: np.dtype[Any]) -> str:
            if _is_number(value):
                return self.graph.constant(np.full(shape, value), dtype)
            return self._input(name, value, dtype)

        return [
            parameter(f"{role}_scale", scale, np.dtype(np.float32)),
            parameter(f"{role}_zero_point", zero_point, dtype),
        ]

    def _floats(self, name: str, value: Tensor) -> str:
        if _is_number(value):
            return self.graph.number(value)
        dtype = self._dtype(value)
        if not is_float(dtype):
            raise Error(f"{name} has the type {dtype}; it must be floats")
        if dtype in (np.float16, BFLOAT16):
            return self.graph.cast(self._input(name, value, dtype), np.float32)
        return self._input(name, value, np.dtype(np.float32))

    def _input(self, name: str, value: Tensor, dtype: np.dtype[Any]) -> str:
        self._feed[name] = value
        return self.graph.input(name, dtype, np.shape(value))

    @staticmethod
    def _dtype(value: Tensor) -> np.dtype[Any]:
        library = _tensors.library_of([value])
        return library.dtype(value) if library else np.asarray(value).dtype


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number)


@functools.lru_cache(maxsize=256)
def _session(graph: Graph, device: str) -> InferenceSession:
    return InferenceSession(graph.serialize(), device)
