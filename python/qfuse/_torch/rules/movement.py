"""Views and copies."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.fx import Node

from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten
from qfuse._torch.rules.products import unflattened_product
from qfuse._torch.rules.registry import register


@register(*nodes.COPIES)
def _copy(c: Call, x: Node, **_: object) -> str:
    return c.source(x)


@register(aten.as_strided.default)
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


@register(*nodes.RESHAPES)
def _reshape(c: Call, x: Node, *_: object) -> str:
    if nodes.shape(x) == nodes.shape(c.node):
        return c.source(x)
    return unflattened_product(c, x) or c.op(
        "Reshape", c.source(x), _lengths(c, nodes.shape(c.node))
    )


@register(aten.expand.default)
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


@register(aten.permute.default)
def _permute(c: Call, x: Node, order: Sequence[int]) -> str:
    if len(order) < 2:
        return c.source(x)
    return c.op("Transpose", c.source(x), perm=tuple(axis % len(order) for axis in order))


@register(aten.transpose.int, aten.t.default)
def _transpose(c: Call, x: Node, first: int = 0, second: int = -1) -> str:
    order = list(range(len(nodes.shape(x))))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(c, x, order)


@register(aten.slice.Tensor)
def _slice(
    c: Call, x: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> str:
    bounds = (start or 0, np.iinfo(np.int64).max if end is None else end, axis, step)
    return c.op("Slice", c.source(x), *map(c.integers, bounds))


@register(aten.select.int)
def _select(c: Call, x: Node, axis: int, index: int) -> str:
    return c.op("Squeeze", _slice(c, x, axis, index, index + 1 or None), c.integers(axis))


@register(aten.unbind.int)
def _unbind(c: Call, x: Node, axis: int = 0) -> list[str]:
    return [_select(c, x, axis, index) for index in range(len(nodes.example(c.node)))]


@register(aten.split.Tensor)
def _split(c: Call, x: Node, size: int, axis: int = 0) -> list[str]:
    starts = range(0, size * len(nodes.example(c.node)), size)
    return [_slice(c, x, axis, start, start + size) for start in starts]


@register(aten.split_with_sizes.default)
def _split_with_sizes(c: Call, x: Node, sizes: Sequence[int], axis: int = 0) -> list[str]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(c, x, axis, start, end) for start, end in bounds]


@register(aten.roll.default)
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


@register(aten._unsafe_index.Tensor)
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


@register(aten.constant_pad_nd.default)
def _pad(c: Call, x: Node, padding: Sequence[int], fill: float = 0) -> str:
    """ATen lists a pair of amounts for each axis, starting from the last."""
    axes = c.integers(*range(-1, -1 - len(padding) // 2, -1))
    amounts = c.integers(*padding[::2], *padding[1::2])
    return c.op("Pad", c.values.value(x), amounts, c.graph.constant(fill, c.dtype), axes)


@register(aten.cat.default)
def _concatenate(c: Call, parts: Sequence[Node], axis: int = 0) -> str:
    require(all(0 not in nodes.shape(part) for part in parts), "an empty tensor")
    return c.op("Concat", *(c.values.value(part, c.dtype) for part in parts), axis=axis)


@register(aten.stack.default)
def _stack(c: Call, parts: Sequence[Node], axis: int = 0) -> str:
    values = (c.op("Unsqueeze", c.values.value(part, c.dtype), c.integers(axis)) for part in parts)
    return c.op("Concat", *values, axis=axis)
