"""PyTorch's int8 matrix product, which is cuBLASLt's: bare, and with an epilogue from Inductor."""

from collections.abc import Callable
from functools import partial

import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor

import layers
import operands
from method import Entry, Launch

FEWEST_ROWS = 32  # torch._int_mm refuses 16 rows or fewer.


def _product(source: Tensor, weights: Tensor) -> Tensor:
    return torch._int_mm(source, weights.t())


def _entry(layer: layers.Layer, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Entry:
    m, k, n = layer.shape.mkn
    m = max(m, FEWEST_ROWS)

    def variant() -> Launch:
        residual = operands.random((m, n), layer.result_type)
        return partial(run, operands.random((m, k)), operands.random((n, k)), residual)

    return Entry([variant], layer.traffic)


def cublaslt(problem: str) -> Entry:
    """The product alone: it writes s32 sums and has no epilogue."""
    return _entry(layers.parse(problem), lambda source, weights, _: _product(source, weights))


def inductor(problem: str) -> Entry:
    """The whole layer under `torch.compile`."""
    layer = layers.parse(problem)
    scales, bias = operands.scales_and_bias(layer.shape.outputs)
    add, relu, to_bf16 = layer.add, layer.relu, layer.result_type == "bf16"

    def run(source: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        y = _product(source, weights).float() * scales + bias
        if add:
            y = y + residual.float() * operands.RESIDUAL_SCALE
        if relu:
            y = torch.relu(y)
        if to_bf16:
            return y.to(torch.bfloat16)
        return torch.clamp(torch.round(y * operands.RESULT_MULTIPLIER), -128, 127).to(torch.int8)

    # Each layer recompiles `run`, and the workers already fill the cores.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._inductor.config.compile_threads = 1
    return _entry(layer, torch.compile(run, dynamic=False, fullgraph=True))
