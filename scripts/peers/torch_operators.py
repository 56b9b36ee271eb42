"""The peers of the operators suite: PyTorch's fp16 kernels, and a copy of an operator's bytes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import operands
import operators
import torch_elementwise
from method import Entry

torch.backends.cudnn.benchmark = True


def _half(shape: operators.Shape) -> Tensor:
    return torch.randn(shape, device=operands.DEVICE, dtype=torch.half)


def _channels_last(shape: operators.Shape) -> Tensor:
    return _half(shape).contiguous(memory_format=torch.channels_last)


def _entry(
    operator: operators.Operator,
    run: Callable[..., Tensor],
    shapes: Sequence[operators.Shape],
    make: Callable[[operators.Shape], Tensor] = _half,
) -> Entry:
    return Entry([lambda: partial(run, *map(make, shapes))], operator.fp16_traffic)


def _attention(backend: SDPBackend, problem: str) -> Entry:
    def run(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value)

    operator = operators.parse(problem)
    query, (*heads, size, keys), value, _ = operator.shapes
    return _entry(operator, run, [query, (*heads, keys, size), value])


flash_attention = partial(_attention, SDPBackend.FLASH_ATTENTION)
cudnn_attention = partial(_attention, SDPBackend.CUDNN_ATTENTION)


def linear(problem: str) -> Entry:
    """cuBLASLt's product, with a bias."""
    operator = operators.parse(problem)
    source, (terms, outputs), _ = operator.shapes
    return _entry(operator, F.linear, [source, (outputs, terms), (outputs,)])


def convolution(problem: str) -> Entry:
    """cuDNN's convolution alone, with no bias and no activation."""
    operator = operators.parse(problem)
    source, weights, _ = operator.shapes
    groups = source[1] // weights[1]
    run = partial(F.conv2d, stride=operator.stride, padding=operator.padding, groups=groups)
    return _entry(operator, run, [source, weights], _channels_last)


def copy(problem: str) -> Entry:
    return torch_elementwise.copy(str(operators.parse(problem).traffic))
