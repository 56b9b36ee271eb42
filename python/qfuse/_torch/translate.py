"""Applies the rules: to one node to see whether it translates, or to a region to get its model."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import DTypeLike
from torch import fx

from qfuse._graph import Graph
from qfuse._tensors import torch_on
from qfuse._torch import nodes
from qfuse._torch.call import Call, require
from qfuse._torch.nodes import UnsupportedError, aten, quantized
from qfuse._torch.rules import RULES

# Their rules take lengths from the traced result, and so never read a symbolic argument.
_TAKE_SYMBOLS = {
    *nodes.RESHAPES,
    aten.expand.default,
    aten.as_strided.default,
    aten.native_group_norm.default,
}


class _Placeholders:
    """Stands in for a region while a rule is tried."""

    def __init__(self, constants: set[fx.Node]) -> None:
        self.graph, self._constants = Graph(), constants

    def value(self, node: fx.Node, dtype: DTypeLike | None = None) -> str:
        nodes.numpy_type(nodes.example(node).dtype)
        return str(node.name)

    def factor(self, node: fx.Node) -> str:
        return self.value(node)

    def derived(self, constants: Sequence[fx.Node], _make: object, /) -> None:
        require(self._constants.issuperset(constants), "quantized weights that are not constant")

    def length(self, symbol: str) -> str:
        return symbol


def objection(node: fx.Node, constants: set[fx.Node]) -> str | None:
    """Why the node cannot be translated, or None if it can."""
    try:
        require(node.target in RULES, "not supported")
        result = nodes.example(node)
        first = result[0] if isinstance(result, Sequence) else result
        require(first.device.type in ("cpu", "cuda"), f"on {first.device.type}")
        is_scale = node.target is quantized.choose_qparams.tensor
        require(is_scale or first.dtype != torch.float64, "the type torch.float64")
        for source in node.all_input_nodes:
            if not nodes.is_tensor(source):
                require(node.target in _TAKE_SYMBOLS, "a symbolic argument")
            elif source not in constants:
                require(nodes.example(source).device == first.device, "between devices")
        call = Call(_Placeholders(constants), node)
        results = RULES[node.target](call, *node.args, **node.kwargs)
        if isinstance(results, list):
            require(all(user.args[1] < len(results) for user in node.users), "a further result")
    except UnsupportedError as error:
        return str(error)
    return None


class Translator:
    """Writes a region as a model, in which its weights are constants.

    The model's inputs and outputs have their axes in memory order, so that a channels-last tensor
    keeps its layout.
    """

    def __init__(self, region: fx.Graph, weights: Mapping[fx.Node, torch.Tensor]) -> None:
        self.graph = Graph()
        self._constants = nodes.constants(region, weights)
        self._evaluated: dict[fx.Node, Any] = dict(weights)
        self._values: dict[fx.Node, Any] = {}
        self._converted: dict[tuple[fx.Node, object], str] = {}
        self._derived: dict[tuple[fx.Node, ...], Any] = {}
        self._axes: dict[str, tuple[str, int]] = {}
        for node in region.nodes:
            self.graph.scope = node.name
            if node.op == "output":
                self.graph.outputs = [self._output(result) for result in node.args[0]]
            elif node in self._constants or isinstance(nodes.example(node), torch.SymInt):
                continue
            elif node.op == "placeholder":
                self._values[node] = self._input(node)
            elif node.target is operator.getitem:
                self._values[node] = self._values[node.args[0]][node.args[1]]
            else:
                self._values[node] = self._apply(Call(self, node))

    def value(self, node: fx.Node, dtype: DTypeLike | None = None) -> str:
        own = nodes.numpy_type(nodes.example(node).dtype)
        wanted = own if dtype is None else dtype
        if (node, wanted) not in self._converted:
            if node in self._constants:
                tensor = self._evaluate(node)
                value = self.graph.constant(torch_on(tensor.device).to_numpy(tensor).astype(wanted))
            else:
                value = self._values[node]
                value = value if wanted == own else self.graph.cast(value, wanted)
            self._converted[node, wanted] = value
        return self._converted[node, wanted]

    def factor(self, node: fx.Node) -> str:
        if (node, "factor") not in self._converted:
            self._converted[node, "factor"] = self._apply(Call(self, node, is_factor=True))
        return self._converted[node, "factor"]

    def derived(self, constants: Sequence[fx.Node], make: Callable[..., Any], /) -> Any:  # noqa: ANN401
        if (key := tuple(constants)) not in self._derived:
            self._derived[key] = make(*(self._evaluate(node).detach() for node in constants))
        return self._derived[key]

    def length(self, symbol: str) -> str | None:
        if symbol not in self._axes:
            return None
        value, axis = self._axes[symbol]
        return self.graph.op("Shape", value, start=axis, end=axis + 1)

    def _apply(self, call: Call) -> Any:  # noqa: ANN401
        require(call.node.target in RULES, "not supported")
        return RULES[call.node.target](call, *call.node.args, **call.node.kwargs)

    def _evaluate(self, node: fx.Node) -> torch.Tensor:
        if node not in self._evaluated:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._evaluate)
            self._evaluated[node] = node.target(*args, **kwargs)
        return self._evaluated[node]

    def _input(self, node: fx.Node) -> str:
        shape, order = nodes.shape(node), nodes.memory_order(node)
        stored = [shape[axis] for axis in order] if order else shape
        value = self.graph.input(node.name, nodes.numpy_type(nodes.example(node).dtype), stored)
        for axis, length in enumerate(stored):
            if isinstance(length, str):
                self._axes.setdefault(length, (value, axis))
        return self.graph.op("Transpose", value, perm=nodes.inverse(order)) if order else value

    def _output(self, node: fx.Node) -> str:
        order, value = nodes.memory_order(node), self.value(node)
        return (
            self.graph.op("Transpose", value, perm=order)
            if order
            else self.graph.op("Identity", value)
        )
