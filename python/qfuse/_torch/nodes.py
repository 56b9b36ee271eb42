"""What the nodes of an ATen graph are: their kinds, types, shapes and layouts."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

# Importing it registers the `quantized_decomposed` operators.
import torch.ao.quantization.fx._decomposed
from torch import fx

from qfuse._types import TYPES

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed

DEQUANTIZES = {
    quantized.dequantize_per_tensor.default,
    quantized.dequantize_per_tensor.tensor,
    quantized.dequantize_per_channel.default,
}
PACKED_PRODUCTS = {aten._weight_int4pack_mm.default, aten._weight_int4pack_mm_for_cpu.default}
PRODUCTS = {
    *PACKED_PRODUCTS,
    aten.convolution.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten._int_mm.default,
}
RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
COPIES = {aten.clone.default, aten.alias.default, aten.detach.default}
# Each element of the result is an element of the first argument.
VIEWS = {
    *RESHAPES,
    *COPIES,
    aten.t.default,
    aten.transpose.int,
    aten.permute.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.select.int,
}

_NUMPY_TYPES = {getattr(torch, each.numpy.name): each.numpy for each in TYPES.values()}
# PyTorch keeps scales in f64, and multiplies by them in f32.
_NUMPY_TYPES[torch.float64] = np.dtype(np.float32)


class UnsupportedError(Exception):
    """Says why a node stays in PyTorch."""


def example(node: fx.Node) -> Any:  # noqa: ANN401
    """The fake tensor or the symbolic number that tracing gave the node, if any."""
    return node.meta.get("val")


def is_tensor(node: fx.Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _NUMPY_TYPES:
        raise UnsupportedError(f"the type {dtype}")
    return _NUMPY_TYPES[dtype]


def shape(node: fx.Node) -> list[int | str]:
    """Each length is a number, or the text of a symbolic expression."""
    texts = [str(length) for length in example(node).shape]
    return [int(text) if text.isdigit() else text for text in texts]


def memory_order(node: fx.Node) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, or None for row-major order."""
    # Comparing symbolic numbers would add guards, so this looks at the values seen in tracing.
    strides = [each if isinstance(each, int) else each.node.hint for each in example(node).stride()]
    if not all(strides):
        return None
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    lengths = shape(node)
    significant = [axis for axis in order if lengths[axis] != 1]
    return None if significant == sorted(significant) else tuple(order)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def is_dequantized(node: fx.Node) -> bool:
    """Whether it is a dequantization, perhaps seen through views and casts between floats."""
    while node.target in VIEWS or is_float_cast(node):
        node = node.args[0]
    return node.target in DEQUANTIZES


def is_float_cast(node: fx.Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    source, result = example(node.args[0]), example(node)
    return bool(result.is_floating_point() and result.device == source.device)


def is_zeros(node: fx.Node) -> bool:
    """Whether it was made as a tensor of zeros, perhaps seen through views and casts."""
    while node.target in VIEWS or node.target is aten._to_copy.default:
        node = node.args[0]
    is_filled_with_zero = node.target is aten.full_like.default and node.args[1] == 0
    return is_filled_with_zero or node.target is aten.zeros_like.default


def constants(graph: fx.Graph, weights: Collection[fx.Node]) -> set[fx.Node]:
    """The weights, and the nodes that depend on nothing else."""
    found = set(weights)
    for node in graph.nodes:
        is_repeatable = node.target is operator.getitem or (
            isinstance(node.target, torch._ops.OpOverload)
            and torch.Tag.nondeterministic_seeded not in node.target.tags
            and not node.is_impure()
        )
        if is_repeatable and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found
