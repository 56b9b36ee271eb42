"""The part of qfuse's problem notation that the peers can run, and what a layer must cost."""

import re
from dataclasses import dataclass

RESULT_BYTES = {"s8": 1, "bf16": 2}

# Measured on an H100 80GB HBM3.
OPERATIONS_PER_US = 1920e6
BYTES_PER_US = 3.0e6
LAUNCH_US = 0.6

_PROBLEM = re.compile(r"(conv|linear) (\S+) s8:(s8|bf16)(?: (add|relu|add\+relu))?")
_LINEAR = re.compile(r"([1-9]\d*)x([1-9]\d*):\2x([1-9]\d*)")
_CONV = re.compile(r"(?:(?:g|mb|ic|oc|ih|oh|kh|sh)[1-9]\d*|ph\d+)+")


@dataclass(frozen=True)
class Shape:
    """A square convolution. A linear layer is a 1x1 one on `batch` images of one pixel."""

    batch: int
    inputs: int
    outputs: int
    size: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    groups: int = 1

    @property
    def result_size(self) -> int:
        return (self.size + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def is_gemm(self) -> bool:
        """Whether channels-last tensors can go to a matrix product as they are."""
        return (self.kernel, self.stride, self.padding, self.groups) == (1, 1, 0, 1)

    @property
    def mkn(self) -> tuple[int, int, int]:
        """Pixels of the result, terms in each sum, and channels of the result."""
        terms = self.inputs // self.groups * self.kernel**2
        return self.batch * self.result_size**2, terms, self.outputs

    @property
    def source(self) -> tuple[int, int, int, int]:
        """The source's NCHW dimensions; `weights` and `result` are alike."""
        return self.batch, self.inputs, self.size, self.size

    @property
    def weights(self) -> tuple[int, int, int, int]:
        return self.outputs, self.inputs // self.groups, self.kernel, self.kernel

    @property
    def result(self) -> tuple[int, int, int, int]:
        return self.batch, self.outputs, self.result_size, self.result_size


@dataclass(frozen=True)
class Layer:
    """An s8 conv or linear layer with scales and a bias. A residual has the result's type."""

    op: str
    shape: Shape
    result_type: str
    add: bool
    relu: bool

    @property
    def traffic(self) -> int:
        """The bytes that any kernel must read or write."""
        m, k, n = self.shape.mkn
        # A stride longer than the kernel passes over some pixels.
        read_size = min(self.shape.size, self.shape.result_size * self.shape.kernel)
        source = self.shape.batch * self.shape.inputs * read_size**2
        return source + k * n + m * n * RESULT_BYTES[self.result_type] * (2 if self.add else 1)

    @property
    def h100_limit_us(self) -> float:
        m, k, n = self.shape.mkn
        return max(2 * m * k * n / OPERATIONS_PER_US, self.traffic / BYTES_PER_US) + LAUNCH_US


def parse(problem: str) -> Layer:
    """Raises ValueError, with the cause, for a problem that the peers cannot run."""
    match = _PROBLEM.fullmatch(problem)
    if not match:
        raise ValueError("expected conv|linear SHAPE s8:s8|s8:bf16 [add|relu|add+relu]")
    op, dimensions, result_type, chain = match.groups("")
    shape = _conv_shape(dimensions) if op == "conv" else _linear_shape(dimensions)
    return Layer(op, shape, result_type, add="add" in chain, relu="relu" in chain)


def _linear_shape(text: str) -> Shape:
    match = _LINEAR.fullmatch(text)
    if not match:
        raise ValueError(f"{text} is not MxK:KxN")
    m, k, n = map(int, match.groups())
    return Shape(m, k, n)


def _conv_shape(text: str) -> Shape:
    fields = {name: int(value) for name, value in re.findall(r"([a-z]+)(\d+)", text)}
    if not _CONV.fullmatch(text) or not fields.keys() >= {"mb", "ic", "oc", "ih", "oh", "kh", "ph"}:
        raise ValueError(f"{text} must give mb, ic, oc, ih, oh, kh and ph, and may give g and sh")
    shape = Shape(
        batch=fields["mb"],
        inputs=fields["ic"],
        outputs=fields["oc"],
        size=fields["ih"],
        kernel=fields["kh"],
        stride=fields.get("sh", 1),
        padding=fields["ph"],
        groups=fields.get("g", 1),
    )
    if shape.inputs % shape.groups or shape.outputs % shape.groups:
        raise ValueError(f"g{shape.groups} does not divide both ic and oc")
    if shape.result_size != fields["oh"]:
        raise ValueError(f"equal padding gives oh{shape.result_size}, not oh{fields['oh']}")
    return shape
