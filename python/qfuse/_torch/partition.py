"""Cuts an ATen graph into regions that qfuse runs, and the nodes that stay in PyTorch.

Nodes are put in stages that alternate between PyTorch (even) and qfuse (odd), each node in the
earliest stage that its inputs allow. The nodes of an odd stage on one device are a region.
"""

import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from qfuse._torch import nodes
from qfuse._torch.nodes import aten
from qfuse._torch.region import Region
from qfuse._torch.translate import objection

# It is even, so it belongs to PyTorch.
_LAST_STAGE = sys.maxsize - 1


class _Step(NamedTuple):
    """A region's call, or else one node that stays in PyTorch."""

    stage: int
    results: Sequence[fx.Node]
    region: str | None = None
    arguments: Sequence[fx.Node] = ()


def replace_regions(module: fx.GraphModule, weights: Collection[int]) -> Counter[tuple[str, str]]:
    """Rewrites the module, whose inputs at the positions `weights` are parameters and buffers.

    Returns how often each operator stays in PyTorch, and for which reason.
    """
    partition = _Partition(module, weights)
    module.graph = partition.rebuild()
    module.graph.eliminate_dead_code()
    module.recompile()
    left = [node for node in module.graph.nodes if "qfuse_objection" in node.meta]
    return Counter((str(node.target), node.meta["qfuse_objection"]) for node in left)


class _Partition:
    def __init__(self, module: fx.GraphModule, positions: Collection[int]) -> None:
        self._module, graph = module, module.graph
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        placeholders = graph.find_nodes(op="placeholder")
        stored = [placeholders[at] for at in positions] + graph.find_nodes(op="get_attr")
        self._weights = {node for node in stored if nodes.is_tensor(node) and not _is_written(node)}
        self._constants = nodes.constants(graph, self._weights)
        self._translated = self._find_translated()
        self._stages: dict[fx.Node, int] = {}
        regions = defaultdict(list)
        for node in graph.nodes:
            self._stages[node] = stage = self._stage(node)
            if stage % 2:
                regions[stage, _device(node)].append(node)
        self._regions = {}
        for key, members in regions.items():
            if any(node.target in nodes.PRODUCTS for node in members):
                self._regions[key] = members
            else:
                self._object(members, "not next to a quantized product")

    def _find_translated(self) -> set[fx.Node]:
        translated = set()
        for node in self._order:
            if node.op != "call_function" or isinstance(nodes.example(node), torch.SymInt):
                continue
            if node.target is operator.getitem:
                translated |= {node} if node.args[0] in translated else set()
            elif node in self._constants:
                continue
            elif reason := objection(node, self._constants):
                self._object([node], reason)
            else:
                translated.add(node)
        # `as_strided` may read memory outside the view that it is given, which a copy would lack.
        if any(node.target is aten.as_strided.default for node in self._order.keys() - translated):
            views = {node for node in translated if node.target in nodes.VIEWS}
            self._object(views, "as_strided may read through it")
            translated -= views
        return translated

    @staticmethod
    def _object(left: Iterable[fx.Node], reason: str) -> None:
        for node in left:
            if node.target is not operator.getitem:
                node.meta["qfuse_objection"] = reason

    def _stage(self, node: fx.Node) -> int:
        # An input is overwritten only after everything has read it.
        if node.op == "output" or node.target is aten.copy_.default:
            return _LAST_STAGE
        earliest = max((self._stages[source] for source in node.all_input_nodes), default=0)
        if earliest == _LAST_STAGE:
            return earliest
        return earliest if earliest % 2 == (node in self._translated) else earliest + 1

    def rebuild(self) -> fx.Graph:
        """The graph with a call in place of each region."""
        inside = {node for members in self._regions.values() for node in members}
        outside = [node for node in self._order if node not in inside]
        needed = {source for node in outside for source in node.all_input_nodes}
        steps = [_Step(self._stages[node], [node]) for node in outside]
        # A region's outputs are known once the later ones have asked for their inputs.
        for (stage, device), members in sorted(self._regions.items(), reverse=True):
            if outputs := [node for node in members if node in needed]:
                name = f"qfuse_{len(steps)}"
                arguments = self._extract(name, set(members), outputs, device)
                needed.update(arguments)
                steps.append(_Step(stage, outputs, name, arguments))

        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for _, results, region, sources in sorted(steps, key=lambda step: step.stage):
            if region is None:
                copies[results[0]] = graph.node_copy(results[0], copies.__getitem__)
                continue
            called = graph.call_module(region, tuple(copies[node] for node in sources))
            for index, node in enumerate(results):
                copies[node] = graph.call_function(operator.getitem, (called, index))
        return graph

    def _extract(
        self, name: str, members: set[fx.Node], outputs: list[fx.Node], device: str
    ) -> list[fx.Node]:
        """Adds a region to the module, and returns the arguments that it takes."""
        reached, pending = set(outputs), list(outputs)
        arguments = []
        while pending:
            node = pending.pop()
            if node in members or self._is_repeated(node):
                pending += set(node.all_input_nodes) - reached
                reached.update(node.all_input_nodes)
            else:
                arguments.append(node)
        arguments.sort(key=lambda node: (node not in self._weights, self._order[node]))

        graph, copies = fx.Graph(), {}
        for node in arguments:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = nodes.example(node)
        for node in sorted(reached - copies.keys(), key=self._order.__getitem__):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in outputs])
        weight_count = len(self._weights.intersection(arguments))
        self._module.add_submodule(name, Region(fx.GraphModule({}, graph), weight_count, device))
        return arguments

    def _is_repeated(self, node: fx.Node) -> bool:
        """Whether each region that reads the node computes it again, rather than taking it.

        A repeated dequantization lets 8-bit values cross between regions, and products sum them.
        """
        if node in self._constants:
            return node not in self._weights
        return "qfuse_length" in node.meta or (
            node in self._translated and nodes.is_dequantized(node)
        )


def _is_written(node: fx.Node) -> bool:
    return any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)


def _device(node: fx.Node) -> str:
    result = nodes.example(node)
    return str((result[0] if isinstance(result, Sequence) else result).device)
