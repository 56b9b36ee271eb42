"""A fused Triton kernel with TMA loads and stores, at the best of a few tiles."""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import layers
import operands
from method import Entry, Launch


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


TILES = (
    Tile(128, 256, 128, warps=8, stages=4),
    Tile(256, 128, 128, warps=8, stages=4),
    Tile(128, 128, 128, warps=4, stages=3),
    Tile(128, 128, 128, warps=8, stages=4),
    Tile(64, 128, 128, warps=4, stages=4),
    Tile(64, 32, 256, warps=4, stages=5),
)

BAND = tl.constexpr(8)  # Rows of tiles that go across together, and so share weights in the L2.
RESIDUAL_SCALE = tl.constexpr(operands.RESIDUAL_SCALE)
RESULT_MULTIPLIER = tl.constexpr(operands.RESULT_MULTIPLIER)


# The sizes are annotated as tensors because `int` would change how Triton specializes on them.
@triton.jit
def _fused_linear(
    source: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    residual: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    scales: tl.tensor,
    bias: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    ADD: tl.constexpr,
    RELU: tl.constexpr,
    TO_BF16: tl.constexpr,
) -> None:
    tiles_in_band = BAND * tl.cdiv(n, TILE_N)
    band_start = tl.program_id(0) // tiles_in_band * BAND
    band_height = tl.minimum(tl.cdiv(m, TILE_M) - band_start, BAND)
    place = tl.program_id(0) % tiles_in_band
    row = (band_start + place % band_height) * TILE_M
    column = place // band_height * TILE_N

    sums = tl.zeros((TILE_M, TILE_N), tl.int32)
    for depth in range(0, k, TILE_K):
        left, right = source.load([row, depth]), weights.load([column, depth])
        sums = tl.dot(left, right.T, sums, out_dtype=tl.int32)

    channels = column + tl.arange(0, TILE_N)
    y = sums.to(tl.float32) * tl.load(scales + channels, channels < n)[None]
    y += tl.load(bias + channels, channels < n)[None]
    if ADD:
        y += residual.load([row, column]).to(tl.float32) * RESIDUAL_SCALE
    if RELU:
        y = tl.maximum(y, 0.0)
    if TO_BF16:
        result.store([row, column], y.to(tl.bfloat16))
    else:
        y = tl.minimum(tl.extra.cuda.libdevice.rint(y * RESULT_MULTIPLIER), 127.0)
        if not RELU:
            y = tl.maximum(y, -128.0)
        result.store([row, column], y.to(tl.int8))


def fused(problem: str) -> Entry:
    layer = layers.parse(problem)
    m, k, n = layer.shape.mkn
    scales, bias = operands.scales_and_bias(n)
    chain = (layer.add, layer.relu, layer.result_type == "bf16")

    def variant(tile: Tile) -> Launch:
        describe = TensorDescriptor.from_tensor
        matrices = (
            describe(operands.random((m, k)), [tile.m, tile.k]),
            describe(operands.random((n, k)), [tile.n, tile.k]),
            describe(operands.random((m, n), layer.result_type), [tile.m, tile.n]),
            describe(operands.random((m, n), layer.result_type), [tile.m, tile.n]),
        )
        grid = (triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)
        arguments = (*matrices, scales, bias, m, n, k, tile.m, tile.n, tile.k, *chain)
        return lambda: _fused_linear[grid](*arguments, num_warps=tile.warps, num_stages=tile.stages)

    return Entry([partial(variant, tile) for tile in TILES], layer.traffic)
