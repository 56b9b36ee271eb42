"""Each ATen operator that qfuse takes, in ONNX's operators. Fusing them is left to the fuser.

A rule takes a `Call` and then the operator's own arguments. It returns the result, or a list of
the first results of an operator that has several.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch.fx import Node

from qfuse._activations import ACTIVATIONS
from qfuse._torch import nodes, weight_only
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten, quantized

Rule: TypeAlias = Callable[..., str | list[str]]
Operand: TypeAlias = Node | float

RULES: dict[object, Rule] = {}


_Rule = TypeVar("_Rule", bound=Rule)


def _rule(*targets: object) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return register


# Quantization


def _parameters(
    c: Call, scale: Operand, zero_point: Operand | None, dtype: torch.dtype
) -> list[str]:
    require(dtype in (torch.int8, torch.uint8), f"quantized to {dtype}")
    if zero_point is None:
        return [c.floats(scale)]
    if isinstance(zero_point, Node):
        return [c.floats(scale), c.values.value(zero_point, nodes.numpy_type(dtype))]
    return [c.floats(scale), c.graph.constant(zero_point, nodes.numpy_type(dtype))]


@_rule(quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor)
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


@_rule(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor)
def _dequantize(
    c: Call, x: Node, scale: Operand, zero_point: Operand, *_: object, **__: object
) -> str:
    return _dequantize_per_channel(c, x, scale, zero_point, 0)


@_rule(quantized.dequantize_per_channel.default)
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


@_rule(quantized.choose_qparams.tensor)
def _choose_qparams(c: Call, x: Node, low: int, high: int, eps: float, _: object) -> list[str]:
    """`DynamicQuantizeLinear` would differ, since it has no least scale and gives only u8."""
    require(nodes.example(x).dtype == torch.float32, "a range of 16-bit floats")
    least = c.op("Min", c.op("ReduceMin", c.floats(x), keepdims=0), c.floats(0))
    most = c.op("Max", c.op("ReduceMax", c.floats(x), keepdims=0), c.floats(0))
    scale = c.op("Max", c.op("Div", c.op("Sub", most, least), c.floats(high - low)), c.floats(eps))
    zero_point = c.op("Sub", c.floats(low), c.op("Round", c.op("Div", least, scale)))
    zero_point = c.graph.cast(ACTIVATIONS["clip"](c.graph, zero_point, low, high), np.int64)
    return [c.op("Reshape", each, c.integers(1)) for each in (scale, zero_point)]


# Products


@_rule(aten.convolution.default)
def _convolution(
    c: Call,
    x: Node,
    weights: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: object,
    groups: int,
) -> str:
    inputs = [c.factor(x), c.factor(weights), *([] if bias is None else [c.floats(bias)])]
    axes = len(nodes.shape(weights)) - 2
    require(axes <= 2 and not transposed, "transposed or 3-D")
    return c.rounded(
        c.op("Conv", *inputs, group=groups, **_window(axes, stride, padding, dilation))
    )


def _window(
    axes: int, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> dict[str, tuple[int, ...]]:
    return {
        "strides": _for_each_axis(axes, stride),
        "pads": _for_each_axis(axes, padding) * 2,
        "dilations": _for_each_axis(axes, dilation),
    }


def _for_each_axis(axes: int, numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(numbers) * (axes // len(numbers))


@_rule(aten.mm.default, aten.bmm.default)
def _product(c: Call, x: Node, weights: Node, bias: Node | None = None) -> str:
    if source := weight_only.find(weights):
        return weight_only.product(c, x, source, bias)
    product = c.op("MatMul", c.factor(x), c.factor(weights))
    return c.rounded(product if bias is None else c.op("Add", product, c.floats(bias)))


@_rule(aten.addmm.default)
def _addmm(c: Call, bias: Node, x: Node, weights: Node, beta: float = 1, alpha: float = 1) -> str:
    require(beta == alpha == 1, "alpha or beta")
    return _product(c, x, weights, bias)


@_rule(*nodes.PACKED_PRODUCTS)
def _packed_product(c: Call, x: Node, *_: object) -> str:
    return weight_only.product(c, x, weight_only.packed_source(c.node))


@_rule(aten._int_mm.default)
def _integer_product(c: Call, x: Node, weights: Node) -> str:
    return c.op("MatMulInteger", c.values.value(x), c.values.value(weights))


def _unflattened_product(c: Call, product: Node) -> str | None:
    """Undoes ATen's flattening of a linear layer's input, which stops a residual from fusing."""
    if product.target not in (aten.mm.default, aten.addmm.default) or len(product.users) > 1:
        return None
    *bias, flat, weights = product.args
    is_plain = not product.kwargs and all(len(nodes.shape(each)) == 1 for each in bias)
    if not is_plain or flat.target not in nodes.RESHAPES:
        return None
    x = flat.args[0]
    is_quantized = nodes.is_dequantized(flat) and nodes.is_dequantized(weights)
    is_taken = is_quantized or (weight_only.find(weights) and "qfuse_objection" not in product.meta)
    if not is_taken or nodes.shape(x) != [*nodes.shape(c.node)[:-1], nodes.shape(weights)[0]]:
        return None
    return _product(c, x, weights, *bias)


# Pointwise operators


def _activation(name: str) -> Rule:
    return lambda c, x, *numbers: c.rounded(ACTIVATIONS[name](c.graph, c.floats(x), *numbers))


def _pointwise(op: str) -> Rule:
    def rule(c: Call, *operands: Operand, alpha: float = 1) -> str:
        require(alpha == 1, "alpha")
        # torchao's symmetric quantization compares with, and adds, whole tensors of zeros.
        others = [each for each in operands if isinstance(each, Node) and not nodes.is_zeros(each)]
        if any(nodes.shape(each) == nodes.shape(c.node) for each in others):
            operands = tuple(
                0 if isinstance(each, Node) and each not in others else each for each in operands
            )
        return c.rounded(c.op(op, *map(c.floats, operands)))

    return rule


for _name in (
    "relu",
    "hardtanh",
    "leaky_relu",
    "hardsigmoid",
    "hardswish",
    "sigmoid",
    "tanh",
    "silu",
):
    RULES[getattr(aten, _name).default] = _activation(_name)
for _name in (
    "neg",
    "abs",
    "exp",
    "sqrt",
    "erf",
    "round",
    "reciprocal",
    "mish",
    "log",
    "sin",
    "cos",
):
    RULES[getattr(aten, _name).default] = _pointwise(_name.capitalize())
for _name in ("add", "sub", "mul", "div"):
    _rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_pointwise(_name.capitalize()))
RULES[aten.pow.Tensor_Scalar] = _pointwise("Pow")
RULES[aten._prelu_kernel.default] = _pointwise("PRelu")
RULES[aten.minimum.default] = _pointwise("Min")
RULES[aten.maximum.default] = RULES[aten.clamp_min.default] = _pointwise("Max")


@_rule(aten.rsub.Scalar)
def _subtract_from(c: Call, x: Node, number: float, alpha: float = 1) -> str:
    require(alpha == 1, "alpha")
    return c.rounded(c.op("Sub", c.floats(number), c.floats(x)))


@_rule(aten.elu.default)
def _elu(c: Call, x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    require(scale == input_scale == 1, "a scale")
    return c.rounded(c.op("Elu", c.floats(x), alpha=float(alpha)))


@_rule(aten.glu.default)
def _glu(c: Call, x: Node, axis: int = -1) -> str:
    half = nodes.shape(c.node)[axis]
    require(isinstance(half, int), "a symbolic length")
    values, gates = (
        c.op("Slice", c.floats(x), *map(c.integers, (start, start + int(half), axis)))
        for start in (0, int(half))
    )
    return c.rounded(c.op("Mul", values, c.op("Sigmoid", gates)))


@_rule(aten.rsqrt.default)
def _reciprocal_root(c: Call, x: Node) -> str:
    return c.rounded(c.op("Reciprocal", c.op("Sqrt", c.floats(x))))


@_rule(aten.gelu.default)
def _gelu(c: Call, x: Node, approximate: str = "none") -> str:
    return c.rounded(c.op("Gelu", c.floats(x), approximate=approximate))


@_rule(aten.clamp.default)
def _clamp(c: Call, x: Node, low: float | None = None, high: float | None = None) -> str:
    limits = ["" if limit is None else c.floats(limit) for limit in (low, high)]
    return c.rounded(c.op("Clip", c.floats(x), *limits))


@_rule(aten._to_copy.default)
def _cast(c: Call, x: Node, **_: object) -> str:
    return c.source(x) if c.is_factor else c.values.value(x, c.dtype)


@_rule(aten.zeros_like.default, aten.full_like.default)
def _full_like(c: Call, x: Node, fill: float = 0, **_: object) -> str:
    return c.op("Expand", c.graph.constant(fill, c.dtype), c.op("Shape", c.values.value(x)))


# Pooling, reductions and norms


@_rule(aten.max_pool2d_with_indices.default)
def _max_pool(
    c: Call,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[str]:
    window = _pool_window(x, kernel, stride, padding, dilation, ceil_mode)
    return [c.rounded(c.op("MaxPool", c.floats(x), **window))]


@_rule(aten.avg_pool2d.default)
def _average_pool(
    c: Call,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> str:
    require(divisor is None, "divisor_override")
    window = _pool_window(x, kernel, stride, padding, (1,), ceil_mode)
    return c.rounded(
        c.op("AveragePool", c.floats(x), count_include_pad=int(counts_padding), **window)
    )


@_rule(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(c: Call, x: Node, sizes: Sequence[int]) -> str:
    lengths = [length for length in nodes.shape(x)[-2:] if isinstance(length, int)]
    require(len(lengths) == 2, "a symbolic length")
    kernel, remainders = zip(*map(divmod, lengths, sizes), strict=True)
    require(not any(remainders), "windows of several sizes")
    return _average_pool(c, x, kernel)


def _pool_window(
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> dict[str, Hashable]:
    require(len(nodes.shape(x)) == 4, "no batch axis")
    sizes, window = _for_each_axis(2, kernel), _window(2, stride or kernel, padding, dilation)
    # PyTorch drops a last window that starts in the padding, and ONNX's versions differ on that.
    reach = zip(sizes, window["strides"], window["pads"], strict=False)
    require(not ceil_mode or all(step + pad <= size for size, step, pad in reach), "ceil_mode")
    return {"kernel_shape": sizes, "ceil_mode": int(ceil_mode), **window}


def _reduction(op: str) -> Rule:
    def rule(c: Call, x: Node, axes: Sequence[int] = (), keepdim: bool = False, **_: object) -> str:
        return c.rounded(c.op(op, c.floats(x), c.integers(*axes or ()), keepdims=int(keepdim)))

    return rule


RULES[aten.mean.dim] = _reduction("ReduceMean")
RULES[aten.sum.dim_IntList] = _reduction("ReduceSum")
RULES[aten.amin.default] = _reduction("ReduceMin")
RULES[aten.amax.default] = _reduction("ReduceMax")


@_rule(aten._softmax.default)
def _softmax(c: Call, x: Node, axis: int, _half_to_float: bool) -> str:
    return c.rounded(c.op("Softmax", c.floats(x), axis=axis))


@_rule(aten._log_softmax.default)
def _log_softmax(c: Call, x: Node, axis: int, _half_to_float: bool) -> str:
    return c.rounded(c.op("LogSoftmax", c.floats(x), axis=axis))


@_rule(aten.native_layer_norm.default)
def _layer_norm(
    c: Call, x: Node, shape: Sequence[int], gain: Node | None, bias: Node | None, eps: float
) -> list[str]:
    inputs = [c.floats(x), _or_filled(c, gain, shape, 1), "" if bias is None else c.floats(bias)]
    return [c.rounded(c.op("LayerNormalization", *inputs, axis=-len(shape), epsilon=float(eps)))]


@_rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    c: Call,
    x: Node,
    gain: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    _momentum: float,
    eps: float,
) -> list[str]:
    inputs = [c.floats(x), *_per_channel(c, x, gain, bias), c.floats(mean), c.floats(variance)]
    return [c.rounded(c.op("BatchNormalization", *inputs, epsilon=float(eps)))]


@_rule(aten.native_group_norm.default)
def _group_norm(
    c: Call, x: Node, gain: Node | None, bias: Node | None, *numbers: Operand
) -> list[str]:
    *_, groups, eps = numbers
    require(isinstance(groups, int) and not isinstance(eps, Node), "a symbolic argument")
    inputs = [c.floats(x), *_per_channel(c, x, gain, bias)]
    return [c.rounded(c.op("GroupNormalization", *inputs, num_groups=groups, epsilon=float(eps)))]


def _per_channel(c: Call, x: Node, gain: Node | None, bias: Node | None) -> list[str]:
    channels = nodes.shape(x)[1:2]
    return [_or_filled(c, gain, channels, 1), _or_filled(c, bias, channels, 0)]


def _or_filled(c: Call, values: Node | None, shape: Sequence[int | str], fill: float) -> str:
    if values is not None:
        return c.floats(values)
    require(all(isinstance(length, int) for length in shape), "a symbolic length")
    return c.graph.constant(np.full([int(length) for length in shape], fill, np.float32))


# Views and copies


@_rule(*nodes.COPIES)
def _copy(c: Call, x: Node, **_: object) -> str:
    return c.source(x)


@_rule(aten.as_strided.default)
def _as_strided(c: Call, x: Node, _shape: object, _strides: object, offset: object = None) -> str:
    """Global pooling uses it to change only the strides of axes of length 1."""
    axes = zip(
        nodes.shape(x), nodes.example(x).stride(), nodes.example(c.node).stride(), strict=False
    )
    keeps_strides = all(length == 1 or str(old) == str(new) for length, old, new in axes)
    require(
        nodes.shape(x) == nodes.shape(c.node) and keeps_strides and offset is None, "new strides"
    )
    return c.source(x)


@_rule(*nodes.RESHAPES)
def _reshape(c: Call, x: Node, *_: object) -> str:
    if nodes.shape(x) == nodes.shape(c.node):
        return c.source(x)
    return _unflattened_product(c, x) or c.op(
        "Reshape", c.source(x), _lengths(c, nodes.shape(c.node))
    )


@_rule(aten.expand.default)
def _expand(c: Call, x: Node, *_: object, **__: object) -> str:
    old, new = nodes.shape(x), nodes.shape(c.node)
    if old == new:
        return c.source(x)
    padded = [1] * (len(new) - len(old)) + old
    repeats = [1 if before == after else after for before, after in zip(padded, new, strict=True)]
    return c.op("Expand", c.source(x), _lengths(c, repeats, inferred=0))


def _lengths(c: Call, shape: Sequence[int | str], inferred: int = 1) -> str:
    """A shape as a value. Up to `inferred` lengths may be left as -1, for `Reshape` to work out."""
    require(0 not in shape, "an empty tensor")
    if sum(isinstance(length, str) for length in shape) <= inferred:
        return c.integers(*(-1 if isinstance(length, str) else length for length in shape))
    parts = [c.values.length(each) if isinstance(each, str) else c.integers(each) for each in shape]
    require(parts.count(None) <= inferred, "lengths that no input has")
    return c.op("Concat", *(part or c.integers(-1) for part in parts), axis=0)


@_rule(aten.permute.default)
def _permute(c: Call, x: Node, order: Sequence[int]) -> str:
    if len(order) < 2:
        return c.source(x)
    return c.op("Transpose", c.source(x), perm=tuple(axis % len(order) for axis in order))


@_rule(aten.transpose.int, aten.t.default)
def _transpose(c: Call, x: Node, first: int = 0, second: int = -1) -> str:
    order = list(range(len(nodes.shape(x))))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(c, x, order)


@_rule(aten.slice.Tensor)
def _slice(
    c: Call, x: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> str:
    bounds = (start or 0, np.iinfo(np.int64).max if end is None else end, axis, step)
    return c.op("Slice", c.source(x), *map(c.integers, bounds))


@_rule(aten.select.int)
def _select(c: Call, x: Node, axis: int, index: int) -> str:
    return c.op("Squeeze", _slice(c, x, axis, index, index + 1 or None), c.integers(axis))


@_rule(aten.unbind.int)
def _unbind(c: Call, x: Node, axis: int = 0) -> list[str]:
    return [_select(c, x, axis, index) for index in range(len(nodes.example(c.node)))]


@_rule(aten.split.Tensor)
def _split(c: Call, x: Node, size: int, axis: int = 0) -> list[str]:
    starts = range(0, size * len(nodes.example(c.node)), size)
    return [_slice(c, x, axis, start, start + size) for start in starts]


@_rule(aten.split_with_sizes.default)
def _split_with_sizes(c: Call, x: Node, sizes: Sequence[int], axis: int = 0) -> list[str]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(c, x, axis, start, end) for start, end in bounds]


@_rule(aten.roll.default)
def _roll(c: Call, x: Node, shifts: Sequence[int], axes: Sequence[int] = ()) -> str:
    require(axes, "no axes")
    value = c.values.value(x)
    for shift, axis in zip(shifts, axes, strict=True):
        length = nodes.shape(x)[axis]
        require(isinstance(length, int) and length, "a symbolic length")
        if cut := -shift % int(length):
            parts = [(cut, int(length), axis), (0, cut, axis)]
            slices = (c.op("Slice", value, *map(c.integers, bounds)) for bounds in parts)
            value = c.op("Concat", *slices, axis=axis)
    return value


@_rule(aten._unsafe_index.Tensor)
def _index(c: Call, x: Node, indices: Sequence[Node | None]) -> str:
    """Upsampling is traced as this, with a list of positions for each axis of the image."""
    value = c.values.value(x)
    for axis, positions in enumerate(indices):
        if positions is not None:
            require(None not in indices[axis:], "indices of axes that are apart")
            is_own_axis = nodes.shape(positions)[1:] == [1] * (len(indices) - axis - 1)
            is_list = nodes.shape(positions) and nodes.example(positions).dtype == torch.int64
            require(is_own_axis and is_list, "indices that span several axes")
            flat = c.op("Reshape", c.values.value(positions), c.integers(-1))
            value = c.op("Gather", value, flat, axis=axis)
    return value


@_rule(aten.constant_pad_nd.default)
def _pad(c: Call, x: Node, padding: Sequence[int], fill: float = 0) -> str:
    """ATen lists a pair of amounts for each axis, starting from the last."""
    axes = c.integers(*range(-1, -1 - len(padding) // 2, -1))
    amounts = c.integers(*padding[::2], *padding[1::2])
    return c.op("Pad", c.values.value(x), amounts, c.graph.constant(fill, c.dtype), axes)


@_rule(aten.cat.default)
def _concatenate(c: Call, parts: Sequence[Node], axis: int = 0) -> str:
    require(all(0 not in nodes.shape(part) for part in parts), "an empty tensor")
    return c.op("Concat", *(c.values.value(part, c.dtype) for part in parts), axis=axis)


@_rule(aten.stack.default)
def _stack(c: Call, parts: Sequence[Node], axis: int = 0) -> str:
    values = (c.op("Unsqueeze", c.values.value(part, c.dtype), c.integers(axis)) for part in parts)
    return c.op("Concat", *values, axis=axis)
