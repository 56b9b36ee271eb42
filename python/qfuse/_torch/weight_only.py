"""Finds quantized weights that meet float activations, and writes their product as `MatMulNBits`.

torchao's int8 and intx weights are bytes that its graphs dequantize in several plain operators.
Its packed int4 weights go to one operator, in a layout that depends on the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from qfuse._graph import Graph
from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import aten

# The lengths of a block that kernels take are the powers of two between these.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 256


class Weights(NamedTuple):
    """`(levels - zero_points) * scales`, where each row of the levels is cut into equal groups."""

    # [N, K] int8.
    levels: torch.Tensor
    # Both are [N, groups] float32.
    scales: torch.Tensor
    zero_points: torch.Tensor


class Source(NamedTuple):
    """The constants that weights are made from, and the function that makes them."""

    constants: list[fx.Node]
    group: int
    read: Callable[..., Weights]


def find(weights: fx.Node) -> Source | None:
    """The source of the [K, N] factor of a matrix product, if it is made from bytes."""
    if len(nodes.shape(weights)) != 2 or not nodes.example(weights).is_floating_point():
        return None
    depth, columns = nodes.example(weights).shape
    if not isinstance(depth, int) or not isinstance(columns, int) or 0 in (depth, columns):
        return None
    if (levels := _bytes_behind(weights)) is not None:
        return Source([levels], depth, lambda levels: _weights(levels.T, torch.ones(columns, 1)))
    if weights.target is not aten.t.default:
        return None
    scaled = weights.args[0]
    while scaled.target in nodes.RESHAPES or nodes.is_float_cast(scaled):
        scaled = scaled.args[0]
    if scaled.target is not aten.mul.Tensor:
        return None
    steps, scales = scaled.args
    is_shifted = steps.target is aten.sub.Tensor and not steps.kwargs
    levels, *zero_points = map(_bytes_behind, steps.args if is_shifted else [steps])
    parameters, (*groups, group) = [scales, *zero_points], nodes.example(scaled).shape
    fits = all(
        isinstance(each, fx.Node) and nodes.shape(each) == [*groups, 1] for each in parameters
    )
    if levels is None or not fits or nodes.shape(levels) != [*groups, group] or depth % group:
        return None
    return Source(
        [levels, *parameters],
        group,
        lambda *tensors: _weights(*(each.reshape(columns, -1) for each in tensors)),
    )


def _bytes_behind(node: object) -> fx.Node | None:
    """The int8 tensor that a node is cast from. Every type that it passes holds its values."""
    exact = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
    while isinstance(node, fx.Node) and nodes.example(node).dtype != torch.int8:
        is_cast = node.target is aten._to_copy.default and nodes.example(node).dtype in exact
        node = node.args[0] if is_cast else None
    return node if isinstance(node, fx.Node) else None


def _weights(
    levels: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None = None
) -> Weights:
    zero_points = torch.zeros_like(scales) if zero_points is None else zero_points
    return Weights(levels.cpu(), scales.float().cpu(), zero_points.float().cpu())


def packed_source(product: fx.Node) -> Source:
    """The source of a `_weight_int4pack_mm`, whose weights are `level * scale + offset`."""
    x, packed, group, parameters = product.args
    dtype = nodes.example(x).dtype

    def read(packed: torch.Tensor, parameters: torch.Tensor) -> Weights:
        # With scales of 1, the operator's own product with an identity matrix gives the levels.
        unit = torch.zeros_like(parameters)
        unit[..., 0] = 1
        identity = torch.eye(len(parameters) * group, dtype=dtype, device=packed.device)
        levels = product.target(identity, packed, group, unit).T.to(torch.int8)
        scales, offsets = parameters.float().permute(2, 1, 0)
        zero_points = torch.where(offsets == 0, 0, -offsets / scales)
        require(zero_points.isfinite().all(), "a scale of 0")
        return _weights(levels, scales, zero_points)

    require(isinstance(group, int), "a symbolic argument")
    return Source([packed, parameters], group, read)


def product(c: Call, x: fx.Node, source: Source, bias: fx.Node | None = None) -> str:
    """`x` may have any number of leading axes."""
    depth = nodes.shape(x)[-1]
    require(source.group == depth or source.group % _SHORTEST_BLOCK == 0, "the size of the groups")
    require(bias is None or len(nodes.shape(bias)) == 1, "a bias with several axes")
    value, added = c.values.value(x), "" if bias is None else c.values.value(bias, c.dtype)
    written = c.values.derived(
        source.constants, lambda *tensors: _write(c.graph, source.read(*tensors), source.group)
    )
    inputs, attributes = written or ([], {})
    return c.op("com.microsoft.MatMulNBits", value, *inputs, "", added, **attributes)


def _write(graph: Graph, weights: Weights, group: int) -> tuple[list[str], dict[str, int]]:
    """Adds the operator's three constants, and gives them with its attributes."""
    levels, scales, zero_points = (each.numpy() for each in weights)
    columns, depth = levels.shape
    block = _LONGEST_BLOCK if group == depth else min(group & -group, _LONGEST_BLOCK)
    group_of_block = np.arange(0, depth, block) // group
    scales, zero_points = scales[:, group_of_block], zero_points[:, group_of_block]

    bits = 4 if levels.min() >= -8 and levels.max() < 8 else 8
    # The operator's integers are unsigned, and its default zero point is the middle of their range.
    middle = 1 << (bits - 1)
    stored = np.pad(levels.astype(np.int16) + middle, [(0, 0), (0, -depth % block)])
    shifted = zero_points + middle
    is_whole = np.array_equal(shifted, shifted.round().clip(0, 2 * middle - 1))
    inputs = [
        graph.constant(_pack(stored, bits).reshape(columns, len(group_of_block), -1)),
        graph.constant(scales),
        graph.constant(_pack(shifted, bits) if is_whole else shifted) if zero_points.any() else "",
    ]
    return inputs, {"K": depth, "N": columns, "bits": bits, "block_size": block}


def _pack(rows: NDArray[np.generic], bits: int) -> NDArray[np.uint8]:
    values = rows.astype(np.uint8)
    if bits == 8:
        return values
    values = np.pad(values, [(0, 0), (0, values.shape[1] % 2)])
    return np.asarray(values[:, ::2] | values[:, 1::2] << 4, np.uint8)
