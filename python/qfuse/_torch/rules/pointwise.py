"""Pointwise operators."""

from torch.fx import Node

from qfuse._activations import ACTIVATIONS
from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten
from qfuse._torch.rules.registry import RULES, Operand, Rule, register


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
    register(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(
        _pointwise(_name.capitalize())
    )
RULES[aten.pow.Tensor_Scalar] = _pointwise("Pow")
RULES[aten._prelu_kernel.default] = _pointwise("PRelu")
RULES[aten.minimum.default] = _pointwise("Min")
RULES[aten.maximum.default] = RULES[aten.clamp_min.default] = _pointwise("Max")


@register(aten.rsub.Scalar)
def _subtract_from(c: Call, x: Node, number: float, alpha: float = 1) -> str:
    require(alpha == 1, "alpha")
    return c.rounded(c.op("Sub", c.floats(number), c.floats(x)))


@register(aten.elu.default)
def _elu(c: Call, x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    require(scale == input_scale == 1, "a scale")
    return c.rounded(c.op("Elu", c.floats(x), alpha=float(alpha)))


@register(aten.glu.default)
def _glu(c: Call, x: Node, axis: int = -1) -> str:
    half = nodes.shape(c.node)[axis]
    require(isinstance(half, int), "a symbolic length")
    values, gates = (
        c.op("Slice", c.floats(x), *map(c.integers, (start, start + int(half), axis)))
        for start in (0, int(half))
    )
    return c.rounded(c.op("Mul", values, c.op("Sigmoid", gates)))


@register(aten.rsqrt.default)
def _reciprocal_root(c: Call, x: Node) -> str:
    return c.rounded(c.op("Reciprocal", c.op("Sqrt", c.floats(x))))


@register(aten.gelu.default)
def _gelu(c: Call, x: Node, approximate: str = "none") -> str:
    return c.rounded(c.op("Gelu", c.floats(x), approximate=approximate))


@register(aten.clamp.default)
def _clamp(c: Call, x: Node, low: float | None = None, high: float | None = None) -> str:
    limits = ["" if limit is None else c.floats(limit) for limit in (low, high)]
    return c.rounded(c.op("Clip", c.floats(x), *limits))


@register(aten._to_copy.default)
def _cast(c: Call, x: Node, **_: object) -> str:
    return c.source(x) if c.is_factor else c.values.value(x, c.dtype)


@register(aten.zeros_like.default, aten.full_like.default)
def _full_like(c: Call, x: Node, fill: float = 0, **_: object) -> str:
    return c.op("Expand", c.graph.constant(fill, c.dtype), c.op("Shape", c.values.value(x)))
