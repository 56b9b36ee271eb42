"""Whole networks in fp16, with PyTorch's initial weights. Images are channels-last."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import operands
from method import ENCODER_SEQUENCE, Entry

Forward = Callable[[Tensor], Tensor]

torch.backends.cudnn.benchmark = True


def _on_gpu(module: nn.Module) -> None:
    module.to(operands.DEVICE, torch.half, memory_format=torch.channels_last)


class _FoldedConv:
    """A convolution with its batch norm folded in, and cuDNN's fused ways to run it."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        self.plain = fuse_conv_bn_eval(conv, norm)
        _on_gpu(self.plain)
        self._geometry = (conv.stride, tuple(map(int, conv.padding)), conv.dilation, conv.groups)

    def relu(self, x: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(x, self.plain.weight, self.plain.bias, *self._geometry)

    def add_relu(self, x: Tensor, residual: Tensor) -> Tensor:
        return torch.cudnn_convolution_add_relu(
            x, self.plain.weight, residual, 1.0, self.plain.bias, *self._geometry
        )


def _bottleneck(block: torchvision.models.resnet.Bottleneck) -> Forward:
    reduce = _FoldedConv(block.conv1, block.bn1)
    middle = _FoldedConv(block.conv2, block.bn2)
    expand = _FoldedConv(block.conv3, block.bn3)
    shortcut = _FoldedConv(*block.downsample).plain if block.downsample else nn.Identity()
    return lambda x: expand.add_relu(middle.relu(reduce.relu(x)), shortcut(x))


@cache
def _fused_resnet50() -> Forward:
    network = torchvision.models.resnet50().eval()
    stem = _FoldedConv(network.conv1, network.bn1)
    stages = (network.layer1, network.layer2, network.layer3, network.layer4)
    blocks = [_bottleneck(block) for stage in stages for block in stage]
    _on_gpu(network.fc)

    def forward(images: Tensor) -> Tensor:
        x = F.max_pool2d(stem.relu(images), 3, 2, 1)
        for block in blocks:
            x = block(x)
        logits: Tensor = network.fc(x.mean((2, 3)))
        return logits

    return forward


def _entry(forward: Forward, batch: str) -> Entry:
    return Entry([lambda: partial(forward, operands.fp16_images(int(batch)))])


def resnet50(batch: str) -> Entry:
    """cuDNN's fused conv + relu and conv + add + relu."""
    return _entry(_fused_resnet50(), batch)


class _EncoderLayer(nn.Module):
    """A layer of BERT-base, with one projection for query, key and value."""

    HEADS, FEATURES = 12, 768

    def __init__(self) -> None:
        super().__init__()
        features = self.FEATURES
        self.project, self.mix = nn.Linear(features, 3 * features), nn.Linear(features, features)
        self.widen = nn.Linear(features, 4 * features)
        self.narrow = nn.Linear(4 * features, features)
        self.first_norm, self.second_norm = nn.LayerNorm(features), nn.LayerNorm(features)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        parts = self.project(x).view(batch, length, 3, self.HEADS, -1).transpose(1, 3).unbind(2)
        attended = F.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.mix(attended))
        result: Tensor = self.second_norm(x + self.narrow(F.gelu(self.widen(x))))
        return result


def encoder(batch: str) -> Entry:
    """Twelve layers under Inductor. With no embeddings and no mask, it does less than qfuse."""
    torch.compiler.reset()
    stack = [_EncoderLayer().eval().to(operands.DEVICE, torch.half) for _ in range(12)]
    for layer in stack:
        layer.compile(dynamic=False)  # They share one compilation.
    forward = nn.Sequential(*stack)
    shape = (int(batch), ENCODER_SEQUENCE, _EncoderLayer.FEATURES)
    tokens = partial(torch.randn, shape, dtype=torch.half, device=operands.DEVICE)
    return Entry([lambda: partial(forward, tokens())])


def mobilenetv2(batch: str) -> Entry:
    """`torch.compile`, which fuses each batch norm with the activation or the add after it."""
    network = torchvision.models.mobilenet_v2().eval()
    _on_gpu(network)
    torch.compiler.reset()  # Past a few batch sizes it would stop compiling.
    return _entry(torch.compile(network, dynamic=False), batch)
