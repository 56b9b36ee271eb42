"""A detector and a segmenter: networks of concats, upsampling and pooling, which timm lacks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _unit(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type = nn.SiLU
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class _CrossStage(nn.Module):
    """Splits the channels, runs blocks on one half, and joins every intermediate result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, *, residual: bool = True) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter, self.leave = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]) + parts[-1] if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


def _head(inputs: int, width: int, outputs: int) -> nn.Module:
    last = nn.Conv2d(width, outputs, 1)
    return nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), last)


def _upsampled_beside(x: Tensor, skip: Tensor) -> Tensor:
    return torch.cat([F.interpolate(x, scale_factor=2), skip], 1)


class Detector(nn.Module):
    """A small one-stage detector: a backbone, pyramid pooling, a two-way neck and three heads."""

    def __init__(self) -> None:
        super().__init__()
        self.p3 = nn.Sequential(
            _unit(3, 32, 3, 2),
            _unit(32, 64, 3, 2),
            _CrossStage(64, 64),
            _unit(64, 128, 3, 2),
            _CrossStage(128, 128, 2),
        )
        self.p4 = nn.Sequential(_unit(128, 256, 3, 2), _CrossStage(256, 256, 2))
        self.p5 = nn.Sequential(_unit(256, 512, 3, 2), _CrossStage(512, 512), _unit(512, 256))
        self.pooled = _unit(1024, 512)
        self.neck = nn.ModuleList(
            _CrossStage(inputs, outputs, residual=False)
            for inputs, outputs in ((768, 256), (384, 128), (384, 256), (768, 512))
        )
        self.down = nn.ModuleList(_unit(width, width, 3, 2) for width in (128, 256))
        self.boxes = nn.ModuleList(_head(width, 64, 64) for width in (128, 256, 512))
        self.classes = nn.ModuleList(_head(width, 128, 80) for width in (128, 256, 512))

    def forward(self, image: Tensor) -> Tensor:
        p3 = self.p3(image)
        p4 = self.p4(p3)
        pools = [self.p5(p4)]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        p5 = self.pooled(torch.cat(pools, 1))
        middle = self.neck[0](_upsampled_beside(p5, p4))
        levels = [self.neck[1](_upsampled_beside(middle, p3))]
        for down, neck, skip in zip(self.down, self.neck[2:], (middle, p5), strict=True):
            levels.append(neck(torch.cat([down(levels[-1]), skip], 1)))
        predictions = [
            torch.cat([boxes(x), classes(x).sigmoid()], 1).flatten(2)
            for x, boxes, classes in zip(levels, self.boxes, self.classes, strict=True)
        ]
        return torch.cat(predictions, 2)


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        _unit(inputs, outputs, 3, activation=nn.ReLU),
        _unit(outputs, outputs, 3, activation=nn.ReLU),
    )


class UNet(nn.Module):
    """Four levels, joined on the way up by transposed convolutions, for two classes."""

    WIDTHS = (64, 128, 256, 512)

    def __init__(self) -> None:
        super().__init__()
        rising = self.WIDTHS[-2::-1]
        self.down = nn.ModuleList(_double_conv(*widths) for widths in pairwise((3, *self.WIDTHS)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in rising)
        self.up = nn.ModuleList(_double_conv(2 * width, width) for width in rising)
        self.head = nn.Conv2d(self.WIDTHS[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)
