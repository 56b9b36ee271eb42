"""Convolutions and matrix products."""

from collections.abc import Sequence

from torch.fx import Node

from qfuse._torch import nodes, weight_only
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten
from qfuse._torch.rules.registry import register


@register(aten.convolution.default)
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
    return c.rounded(c.op("Conv", *inputs, group=groups, **window(axes, stride, padding, dilation)))


def window(
    axes: int, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> dict[str, tuple[int, ...]]:
    return {
        "strides": for_each_axis(axes, stride),
        "pads": for_each_axis(axes, padding) * 2,
        "dilations": for_each_axis(axes, dilation),
    }


def for_each_axis(axes: int, numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(numbers) * (axes // len(numbers))


@register(aten.mm.default, aten.bmm.default)
def _product(c: Call, x: Node, weights: Node, bias: Node | None = None) -> str:
    if source := weight_only.find(weights):
        return weight_only.product(c, x, source, bias)
    product = c.op("MatMul", c.factor(x), c.factor(weights))
    return c.rounded(product if bias is None else c.op("Add", product, c.floats(bias)))


@register(aten.addmm.default)
def _addmm(c: Call, bias: Node, x: Node, weights: Node, beta: float = 1, alpha: float = 1) -> str:
    require(beta == alpha == 1, "alpha or beta")
    return _product(c, x, weights, bias)


@register(*nodes.PACKED_PRODUCTS)
def _packed_product(c: Call, x: Node, *_: object) -> str:
    return weight_only.product(c, x, weight_only.packed_source(c.node))


@register(aten._int_mm.default)
def _integer_product(c: Call, x: Node, weights: Node) -> str:
    return c.op("MatMulInteger", c.values.value(x), c.values.value(weights))


def unflattened_product(c: Call, product: Node) -> str | None:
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
