"""A small residual network, trained on the 8x8 handwritten digits in scikit-learn."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from modelling.network import Floats, Network

SEED = 0
EPOCHS = 12
BATCH_SIZE = 64
HELD_OUT = 360
CALIBRATION_IMAGES = 256
SAMPLE_IMAGES = 8
DARKEST_PIXEL = 16


@dataclass(frozen=True)
class Digits:
    """Images [N, 1, 8, 8] with pixels from 0 to 1, and the digit that each one shows."""

    images: Floats
    labels: NDArray[np.int64]


def split() -> tuple[Digits, Digits]:
    """The training set and the held-out set, the same ones on every call."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / DARKEST_PIXEL).astype(np.float32).reshape(-1, 1, 8, 8)
    labels = labels.astype(np.int64)
    kept, held = train_test_split(
        np.arange(len(labels)), test_size=HELD_OUT, stratify=labels, random_state=SEED
    )
    return Digits(images[kept], labels[kept]), Digits(images[held], labels[held])


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Block(nn.Module):
    """ResNet's basic block. A strided one projects its shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.conv2 = _conv(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.conv2(torch.relu(self.conv1(x))) + self.shortcut(x))


class Classifier(nn.Module):
    """ResNet in miniature: it has each kind of layer that the full-sized ones have."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv(1, 32, 3)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.block1 = Block(32, 32, stride=1)
        self.block2 = Block(32, 64, stride=2)
        self.block3 = Block(64, 64, stride=1)
        self.average = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(64, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.pool(torch.relu(self.stem(image)))
        x = self.block3(self.block2(self.block1(x)))
        logits: Tensor = self.head(self.average(x).flatten(1))
        return logits


def train() -> Network:
    """Trains the classifier from a fixed seed. Its samples are held-out images."""
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # The order of the sums, and so the weights, depend on the count.
    training, held_out = split()
    images, labels = torch.from_numpy(training.images), torch.from_numpy(training.labels)
    module = Classifier()
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05)
    batches = [
        batch for _ in range(EPOCHS) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)
    ]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(module(images[batch]), labels[batch]))
        optimizer.step()
        schedule.step()
    return Network(
        module.eval(), training.images[:CALIBRATION_IMAGES], held_out.images[:SAMPLE_IMAGES]
    )
