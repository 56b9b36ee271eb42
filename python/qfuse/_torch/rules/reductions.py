"""Pooling, reductions and norms."""

from collections.abc import Hashable, Sequence

import numpy as np
from torch.fx import Node

from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten
from qfuse._torch.rules.products import for_each_axis, window
from qfuse._torch.rules.registry import RULES, Operand, Rule, register


@register(aten.max_pool2d_with_indices.default)
def _max_pool(
    c: Call,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[str]:
    attributes = _pool_window(x, kernel, stride, padding, dilation, ceil_mode)
    return [c.rounded(c.op("MaxPool", c.floats(x), **attributes))]


@register(aten.avg_pool2d.default)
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
    attributes = _pool_window(x, kernel, stride, padding, (1,), ceil_mode)
    return c.rounded(
        c.op("AveragePool", c.floats(x), count_include_pad=int(counts_padding), **attributes)
    )


@register(aten._adaptive_avg_pool2d.default)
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
    sizes, steps = for_each_axis(2, kernel), window(2, stride or kernel, padding, dilation)
    # PyTorch drops a last window that starts in the padding, and ONNX's versions differ on that.
    reach = zip(sizes, steps["strides"], steps["pads"], strict=False)
    require(not ceil_mode or all(step + pad <= size for size, step, pad in reach), "ceil_mode")
    return {"kernel_shape": sizes, "ceil_mode": int(ceil_mode), **steps}


def _reduction(op: str) -> Rule:
    def rule(c: Call, x: Node, axes: Sequence[int] = (), keepdim: bool = False, **_: object) -> str:
        return c.rounded(c.op(op, c.floats(x), c.integers(*axes or ()), keepdims=int(keepdim)))

    return rule


RULES[aten.mean.dim] = _reduction("ReduceMean")
RULES[aten.sum.dim_IntList] = _reduction("ReduceSum")
RULES[aten.amin.default] = _reduction("ReduceMin")
RULES[aten.amax.default] = _reduction("ReduceMax")


@register(aten._softmax.default)
def _softmax(c: Call, x: Node, axis: int, _half_to_float: bool) -> str:
    return c.rounded(c.op("Softmax", c.floats(x), axis=axis))


@register(aten._log_softmax.default)
def _log_softmax(c: Call, x: Node, axis: int, _half_to_float: bool) -> str:
    return c.rounded(c.op("LogSoftmax", c.floats(x), axis=axis))


@register(aten.native_layer_norm.default)
def _layer_norm(
    c: Call, x: Node, shape: Sequence[int], gain: Node | None, bias: Node | None, eps: float
) -> list[str]:
    inputs = [c.floats(x), _or_filled(c, gain, shape, 1), "" if bias is None else c.floats(bias)]
    return [c.rounded(c.op("LayerNormalization", *inputs, axis=-len(shape), epsilon=float(eps)))]


@register(aten._native_batch_norm_legit_no_training.default)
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


@register(aten.native_group_norm.default)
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
