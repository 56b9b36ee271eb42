"""`Call`: what a rule uses to write one ATen node in ONNX's operators."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from torch import fx

from qfuse._graph import Graph
from qfuse._torch import nodes
from qfuse._torch.nodes import UnsupportedError

_T = TypeVar("_T")


class Values(Protocol):
    """Gives the ONNX values of the nodes that a rule reads."""

    graph: Graph

    def value(self, node: fx.Node, dtype: DTypeLike | None = None) -> str:
        """The node's value, converted to `dtype` if that is given."""

    def factor(self, node: fx.Node) -> str:
        """A dequantized value in f32, without the casts that autocast puts before a product."""

    def derived(self, constants: Sequence[fx.Node], make: Callable[..., _T], /) -> _T | None:
        """What `make` gives for the tensors of nodes that must be constants, computed only once.

        It is None while a rule is only being tried.
        """

    def length(self, symbol: str) -> str | None:
        """A symbolic length as a list of one number, if an input has an axis of that length."""


@dataclass
class Call:
    values: Values
    node: fx.Node
    # Whether the result is wanted as `Values.factor` gives it.
    is_factor: bool = False

    @property
    def graph(self) -> Graph:
        return self.values.graph

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the result, or of the first of several."""
        result = nodes.example(self.node)
        return nodes.numpy_type((result[0] if isinstance(result, Sequence) else result).dtype)

    def op(self, op: str, *inputs: str, **attributes: Hashable) -> str:
        return self.graph.op(op, *inputs, **attributes)

    def source(self, node: fx.Node) -> str:
        """The argument of a view, in its own type."""
        return self.values.factor(node) if self.is_factor else self.values.value(node)

    def floats(self, argument: fx.Node | float) -> str:
        """A tensor or a number in f32, in which PyTorch also computes 16-bit floats."""
        if isinstance(argument, fx.Node):
            return self.values.value(argument, np.float32)
        return self.graph.number(argument)

    def factor(self, node: fx.Node) -> str:
        require(nodes.is_dequantized(node), "not quantized")
        return self.values.factor(node)

    def integers(self, *numbers: int) -> str:
        return self.graph.constant(numbers, np.int64)

    def rounded(self, value: str) -> str:
        """An f32 value in the result's type."""
        require(self.dtype.kind not in "iub", "integer arithmetic")
        return value if self.dtype == np.float32 else self.graph.cast(value, self.dtype)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)
