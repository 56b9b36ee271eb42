"""Random operands on the GPU. Their full range matters: zeros draw less power, and run faster."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

DEVICE = "cuda"
DTYPES = {"s8": torch.int8, "bf16": torch.bfloat16}
RESIDUAL_SCALE = 0.02
RESULT_MULTIPLIER = 20.0
WORKSPACE_BYTES = 1 << 28


def random(dimensions: Sequence[int], element: str = "s8") -> Tensor:
    values = torch.randint(-127, 128, tuple(dimensions), dtype=torch.int8, device=DEVICE)
    return values.to(DTYPES[element])


def channels_last(nchw: Sequence[int], element: str = "s8") -> Tensor:
    n, c, h, w = nchw
    return random((n, h, w, c), element).permute(0, 3, 1, 2)


def scales_and_bias(channels: int) -> tuple[Tensor, Tensor]:
    return torch.rand(channels, device=DEVICE) * 1e-5, torch.randn(channels, device=DEVICE)


def fp16_images(batch: int) -> Tensor:
    images = torch.randn(batch, 3, 224, 224, device=DEVICE, dtype=torch.half)
    return images.contiguous(memory_format=torch.channels_last)


@cache
def workspace() -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=DEVICE)
