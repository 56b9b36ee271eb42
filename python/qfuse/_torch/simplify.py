"""Rewrites of an ATen graph that keep its results, and let more of it join a region."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._higher_order_ops.out_dtype import out_dtype

from qfuse._torch import nodes
from qfuse._torch.nodes import aten


def simplify(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is out_dtype:
            _name_integer_product(node)
        elif node.target is aten.sub.Tensor:
            _undo_unsigned_offset(node)
        elif node.target is aten.mul.Tensor:
            _broadcast_implicitly(node)
        elif node.target is aten.slice.Tensor:
            _read_what_was_scattered(node)
        elif node.target is aten._assert_tensor_metadata.default:
            # Tracing has made the check. Left in, it would make its tensor an output of a region.
            graph.erase_node(node)
    _compute_lengths_from_inputs(graph)
    graph.eliminate_dead_code()


def _name_integer_product(node: fx.Node) -> None:
    """On a GPU, torchao writes `_int_mm(a, b)` as `out_dtype(mm, int32, a, b)`."""
    op, dtype, *factors = node.args
    is_integer_mm = op is aten.mm.default and dtype == torch.int32
    if is_integer_mm and all(nodes.example(each).dtype == torch.int8 for each in factors):
        node.target, node.args = aten._int_mm.default, tuple(factors)


def _undo_unsigned_offset(node: fx.Node) -> None:
    """With VNNI, torchao writes `_int_mm(a, b)` as `_int_mm(u8(a + 128), b) - b.sum(0) * 128`."""
    product, correction = node.args
    unsigned, weights = _arguments(product, aten._int_mm.default, 2)
    (shifted,) = _arguments(unsigned, aten._to_copy.default, 1)
    widened, offset = _arguments(shifted, aten.add.Tensor, 2)
    (signed,) = _arguments(widened, aten._to_copy.default, 1)
    sums, factor = _arguments(correction, aten.mul.Tensor, 2)
    if signed is None or node.kwargs or shifted.kwargs or (offset, factor) != (128, 128):
        return
    types = [nodes.example(each).dtype for each in (signed, widened, unsigned, correction)]
    is_exact = types == [torch.int8, torch.int32, torch.uint8, torch.int32]
    if is_exact and _arguments(sums, aten.sum.dim_IntList, 3) == (weights, [0], True):
        node.target, node.args = aten._int_mm.default, (signed, weights)


def _arguments(node: object, target: object, count: int) -> tuple[Any, ...]:
    """The arguments of a call of `target`, or else as many Nones."""
    if isinstance(node, fx.Node) and node.target is target and len(node.args) == count:
        return tuple(node.args)
    return (None,) * count


def _broadcast_implicitly(node: fx.Node) -> None:
    """A scale that has been expanded to the product's shape would not fuse as a scale."""
    x, scale = node.args
    is_expanded = isinstance(scale, fx.Node) and scale.target is aten.expand.default
    if is_expanded and nodes.shape(x) == nodes.shape(node) and nodes.shape(scale.args[0]):
        node.args = (x, scale.args[0])


def _read_what_was_scattered(node: fx.Node) -> None:
    """`y[a:b] += bias` is traced as a scatter into `y`, from which the same slice is then read."""
    scatter, *bounds = node.args
    if scatter.target is aten.slice_scatter.default and list(scatter.args[2:]) == bounds:
        part = scatter.args[1]
        if nodes.example(part).dtype == nodes.example(node).dtype:
            node.replace_all_uses_with(part, lambda user: user.op != "output")


def _compute_lengths_from_inputs(graph: fx.Graph) -> None:
    """Asking a tensor for its length would make that tensor an output of its region."""
    lengths = {
        node: nodes.example(node).node.expr
        for node in graph.nodes
        if isinstance(nodes.example(node), torch.SymInt)
    }
    inputs = {expression: node for node, expression in lengths.items() if node.op == "placeholder"}
    for node, expression in lengths.items():
        symbols = tuple(expression.free_symbols)
        if node.op != "placeholder" and all(symbol in inputs for symbol in symbols):
            node.target, node.kwargs = _evaluator(expression, symbols), {}
            node.args = tuple(inputs[symbol] for symbol in symbols)
            node.meta["qfuse_length"] = True


def _evaluator(expression: sympy.Expr, symbols: Sequence[object]) -> object:
    @functools.lru_cache(maxsize=1024)
    def length(*values: int) -> int:
        return int(expression.subs(dict(zip(symbols, values, strict=True))))

    return lambda *values: length(*values)
