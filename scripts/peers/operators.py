"""The sizes of the problems in the operators and weight_only suites, read from qfuse's notation."""

import re
from dataclasses import dataclass
from math import prod

Shape = tuple[int, ...]

PRODUCTS = ("attention", "linear", "conv")
MEMORY_BOUND = ("pool", "resample", "reduce", "norm", "softmax")
ELEMENT_BYTES = {"s8": 1, "u8": 1, "f16": 2, "bf16": 2, "f32": 4}


@dataclass(frozen=True)
class Operator:
    """`shapes` are the operands' and then the result's. Images are NCHW, and weights OIHW."""

    op: str
    shapes: list[Shape]
    types: list[str]
    stride: Shape = ()
    padding: Shape = ()
    block: int = 0
    """The weights along K that share a scale, or 0 if a whole column does."""

    @property
    def traffic(self) -> int:
        """The bytes of the source and the result."""
        return sum(prod(self.shapes[end]) * ELEMENT_BYTES[self.types[end]] for end in (0, -1))

    @property
    def is_memory_bound(self) -> bool:
        """A depthwise convolution counts, since no peer has a good int8 kernel for it."""
        return self.op in MEMORY_BOUND or (self.op == "conv" and self.shapes[1][1] == 1)

    @property
    def weight_bits(self) -> int:
        return int(self.types[1][1:])

    @property
    def packed_traffic(self) -> int:
        """The bytes of the source, the result and the quantized weights, without their scales."""
        return self.traffic + prod(self.shapes[1]) * self.weight_bits // 8

    @property
    def fp16_traffic(self) -> int:
        """The bytes of every operand and the result, for a peer that holds them in fp16."""
        return ELEMENT_BYTES["f16"] * sum(map(prod, self.shapes))


def parse(problem: str) -> Operator:
    """Raises ValueError, with the cause, for a problem that no peer can run."""
    op, sizes, types, *words = problem.split()
    if op not in PRODUCTS + MEMORY_BOUND:
        raise ValueError(f"{op} is not one of {', '.join(PRODUCTS + MEMORY_BOUND)}")
    if op in ("conv", "pool"):
        return _windowed(op, sizes, types.split(":"))
    shapes = [tuple(map(int, shape.split("x"))) for shape in sizes.split(":")]
    if op in PRODUCTS:
        shapes.append((*shapes[0][:-1], shapes[-1][-1]))
    attributes = dict(word.split("=", 1) for word in words if "=" in word)
    return Operator(op, shapes, types.split(":"), block=int(attributes.get("wei.block", 0)))


def parse_weight_only(problem: str) -> Operator:
    """As `parse`, for the weight_only suite."""
    operator = parse(problem)
    if operator.op != "linear" or operator.types not in (
        ["f16", "s4", "f16"],
        ["f16", "s8", "f16"],
    ):
        raise ValueError("expected a linear of the types f16:s4:f16 or f16:s8:f16")
    return operator


def _windowed(op: str, text: str, types: list[str]) -> Operator:
    given = {name: int(value) for name, value in re.findall(r"([a-z]+)(\d+)", text)}
    if not given.keys() >= {"mb", "ic", "ih", "oh", "kh"}:
        raise ValueError(f"{text} must give mb, ic, ih, oh and kh")
    sizes = {"g": 1, "oc": given["ic"], "sh": 1, "ph": 0} | given

    def plane(letter: str) -> Shape:
        return sizes[f"{letter}h"], sizes.get(f"{letter}w", sizes[f"{letter}h"])

    shapes = [
        (sizes["mb"], sizes["ic"], *plane("i")),
        (sizes["oc"], sizes["ic"] // sizes["g"], *plane("k")),
        (sizes["mb"], sizes["oc"], *plane("o")),
    ]
    return Operator(op, shapes, types, plane("s"), plane("p"))
