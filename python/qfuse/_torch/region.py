"""Runs one region of a graph in a session, which is made anew when the weights change."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from google.protobuf.message import EncodeError
from torch import fx

from qfuse._devices import open_device
from qfuse._native import Error
from qfuse._session import InferenceSession
from qfuse._torch import nodes
from qfuse._torch.nodes import UnsupportedError
from qfuse._torch.translate import Translator

_log = logging.getLogger("qfuse")


@dataclass
class _Frozen:
    """The region with one set of weights compiled in."""

    # None if qfuse refused the model.
    session: InferenceSession | None
    versions: list[tuple[int, int]]
    # Their callbacks drop this entry when a weight is freed.
    references: list[weakref.ref[torch.Tensor]]


class Region(torch.nn.Module):
    """Computes what `module` does. The first `weight_count` of its arguments are weights."""

    def __init__(self, module: fx.GraphModule, weight_count: int, device: str) -> None:
        super().__init__()
        # A missing driver or library is an error, and not a reason to run in PyTorch.
        open_device(device)
        self.original, self._weight_count, self._device = module, weight_count, device
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._inputs = [
            (position, node.name, nodes.memory_order(node))
            for position, node in enumerate(self._placeholders)
            if position >= weight_count and nodes.is_tensor(node)
        ]
        self._outputs = [
            (
                nodes.example(node).dtype,
                (order := nodes.memory_order(node)) and nodes.inverse(order),
            )
            for node in module.graph.output_node().args[0]
        ]
        # Modules of one class share a compiled graph, and each brings its own weights.
        self._frozen: dict[tuple[int, ...], _Frozen] = {}

    def forward(self, *arguments: Any) -> Sequence[torch.Tensor]:  # noqa: ANN401
        session = self._session(arguments)
        if session is None:
            return list(self.original(*arguments))
        results = session.run(None, self._feed(arguments))
        return [
            (result.permute(order) if order else result).to(dtype)
            for result, (dtype, order) in zip(results, self._outputs, strict=True)
        ]

    def _feed(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {
            name: arguments[position].permute(order) if order else arguments[position]
            for position, name, order in self._inputs
        }

    def _session(self, arguments: Sequence[Any]) -> InferenceSession | None:
        weights = arguments[: self._weight_count]
        key = tuple(map(id, weights))
        # A tensor that was made in inference mode does not count its changes.
        versions = [
            (each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights
        ]
        frozen = self._frozen.get(key)
        if frozen is None or frozen.versions != versions:
            references = [
                weakref.ref(each, lambda _: self._frozen.pop(key, None)) for each in weights
            ]
            frozen = self._frozen[key] = _Frozen(self._freeze(arguments), versions, references)
        return frozen.session

    def _freeze(self, arguments: Sequence[Any]) -> InferenceSession | None:
        weights = dict(zip(self._placeholders[: self._weight_count], arguments, strict=False))
        try:
            model = Translator(self.original.graph, weights).graph.serialize()
            session = InferenceSession(model, self._device)
            session.prepare(self._feed(arguments))
        except (Error, UnsupportedError, EncodeError) as error:
            _log.warning("qfuse leaves a whole region to PyTorch: %s", error)
            return None
        return session
