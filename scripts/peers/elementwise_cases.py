"""The elementwise problems that PyTorch can run too, and the bytes that each must move."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

ELEMENT_BYTES = {"bool": 1, "f16": 2, "bf16": 2, "f32": 4, "s32": 4}
COMPARISONS = ("eq", "ne", "gt", "lt", "ge", "le")
GATES = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
OF_TWO_TENSORS = (
    *("add", "sub", "mul", "div", "remainder", "pow", "floor_divide", "maximum", "minimum"),
    *("and", "or", "bitwise_and", "bitwise_or", "bitwise_xor", *COMPARISONS),
)
BIAS_ADD = "bias add"
CHAIN, CHAIN_STEPS = "12 x relu(1.01 x + 0.1)", 12

_PROBLEM = re.compile(r"(\S+) ([1-9]\d*)x([1-9]\d*) (bool|f16|bf16|f32|s32)( arg0\.shape=\3)?")
_GATED_LINEAR = re.compile(
    r"(linear (\d+)x\d+:\d+x(\d+) s8):(\w+) (narrow:bf16\+|requantize\+)?(\w+_and_mul)"
)
_CHAIN_TEXT = "+".join(["mul:1.01+add:0.1+relu"] * CHAIN_STEPS)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """`rows` and `columns` are the result's."""

    op: str
    rows: int
    columns: int
    element: str

    @property
    def label(self) -> str:
        return f"{self.op} {self.rows}x{self.columns} {self.element}"

    @property
    def inputs(self) -> list[tuple[Shape, str]]:
        """The shape and the type of each."""
        whole = ((self.rows, self.columns), self.element)
        if self.op in GATES:
            return [((self.rows, 2 * self.columns), self.element)]
        special: dict[str, list[tuple[Shape, str]]] = {
            CHAIN: [whole],
            BIAS_ADD: [whole, ((self.columns,), self.element)],
            "lerp": [whole] * 3,
            "where": [(whole[0], "bool"), whole, whole],
        }
        return special.get(self.op, [whole] * 2)

    @property
    def traffic(self) -> int:
        result = ((self.rows, self.columns), "bool" if self.op in COMPARISONS else self.element)
        tensors = [*self.inputs, result]
        return sum(math.prod(shape) * ELEMENT_BYTES[element] for shape, element in tensors)

    @property
    def row_length(self) -> int:
        """Where the rows do not matter, any length gives the same memory and the same result."""
        return self.columns if self.op in (*GATES, BIAS_ADD) else math.gcd(self.size, 4096)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def kernel(self) -> tuple[str, str, int]:
        """Cases that agree in this differ only in their number of rows."""
        return self.op, self.element, self.row_length


def parse(problem: str) -> Case:
    if match := _PROBLEM.fullmatch(problem):
        op, rows, columns, element, is_broadcast = match.groups()
        if is_broadcast:
            known = {"add": BIAS_ADD}
        else:
            known = {name: name for name in (*OF_TWO_TENSORS, *GATES, "lerp", "where")}
            known[_CHAIN_TEXT] = CHAIN
        if op in known:
            return Case(known[op], int(rows), int(columns), element)
    raise ValueError(f"{problem!r} is not one of the suite's elementwise problems")


def apart(problem: str) -> list[str]:
    """A gated linear layer as a product that stores its columns, and a gate. Otherwise nothing."""
    if not (match := _GATED_LINEAR.fullmatch(problem)):
        return []
    product, rows, columns, result, rounding, gate = match.groups()
    stored = "s8" if rounding == "requantize+" else "bf16"
    return [f"{product}:{stored}", f"{gate} {rows}x{int(columns) // 2} {stored}:{result}"]


def read(path: Path, smoke: bool) -> list[str]:
    """The problems in a file, each one checked. The smoke set's have the comment `# smoke`."""
    problems = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        text, _, comment = line.partition("#")
        if (problem := " ".join(text.split())) and (not smoke or comment.strip() == "smoke"):
            try:
                if not apart(problem):
                    parse(problem)
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
            problems.append(problem)
    return problems
