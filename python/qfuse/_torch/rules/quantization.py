"""torchao's quantizing operators."""

import numpy as np
import torch
from torch.fx import Node

from qfuse._activations import ACTIVATIONS
from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import quantized
from qfuse._torch.rules.registry import Operand, register


def _parameters(
    c: Call, scale: Operand, zero_point: Operand | None, dtype: torch.dtype
) -> list[str]:
    require(dtype in (torch.int8, torch.uint8), f"quantized to {dtype}")
    if zero_point is None:
        return [c.floats(scale)]
    if isinstance(zero_point, Node):
        return [c.floats(scale), c.values.value(zero_point, nodes.numpy_type(dtype))]
    return [c.floats(scale), c.graph.constant(zero_point, nodes.numpy_type(dtype))]


@register(quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor)
def _quantize(
    c: Call, x: Node, scale: Operand, zero_point: Operand, low: int, high: int, dtype: torch.dtype
) -> str:
    value, parameters = c.floats(x), _parameters(c, scale, zero_point, dtype)
    if (low, high) == (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        return c.op("QuantizeLinear", value, *parameters)
    # ONNX saturates only at the ends of the type, so a narrower range is a clip of the floats.
    for op, limit in (("Max", low), ("Min", high)):
        steps = c.op("Sub", c.floats(limit), c.floats(zero_point))
        value = c.op(op, value, c.op("Mul", steps, parameters[0]))
    return c.op("QuantizeLinear", value, *parameters)


@register(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor)
def _dequantize(
    c: Call, x: Node, scale: Operand, zero_point: Operand, *_: object, **__: object
) -> str:
    return _dequantize_per_channel(c, x, scale, zero_point, 0)


@register(quantized.dequantize_per_channel.default)
def _dequantize_per_channel(
    c: Call,
    x: Node,
    scale: Operand,
    zero_point: Operand | None,
    axis: int,
    *_: object,
    **__: object,
) -> str:
    parameters = _parameters(c, scale, zero_point, nodes.example(x).dtype)
    value = c.op("DequantizeLinear", c.values.value(x), *parameters, axis=axis)
    return value if c.is_factor else c.rounded(value)


@register(quantized.choose_qparams.tensor)
def _choose_qparams(c: Call, x: Node, low: int, high: int, eps: float, _: object) -> list[str]:
    """`DynamicQuantizeLinear` would differ, since it has no least scale and gives only u8."""
    require(nodes.example(x).dtype == torch.float32, "a range of 16-bit floats")
    least = c.op("Min", c.op("ReduceMin", c.floats(x), keepdims=0), c.floats(0))
    most = c.op("Max", c.op("ReduceMax", c.floats(x), keepdims=0), c.floats(0))
    scale = c.op("Max", c.op("Div", c.op("Sub", most, least), c.floats(high - low)), c.floats(eps))
    zero_point = c.op("Sub", c.floats(low), c.op("Round", c.op("Div", least, scale)))
    zero_point = c.graph.cast(ACTIVATIONS["clip"](c.graph, zero_point, low, high), np.int64)
    return [c.op("Reshape", each, c.integers(1)) for each in (scale, zero_point)]
