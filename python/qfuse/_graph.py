"""Writes down a computation as ONNX, the form in which a session takes any shape."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_OPSET = 21


class _Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: tuple[tuple[str, Hashable], ...]


class _Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    data: bytes = b""


@dataclass
class Graph:
    """A model under construction, whose values are names. Equal graphs make equal models."""

    # Starts the names of new values, by which the log and errors refer to them.
    scope: str = "value"
    outputs: list[str] = field(default_factory=list)
    _inputs: list[_Tensor] = field(default_factory=list)
    _constants: list[_Tensor] = field(default_factory=list)
    _nodes: list[_Node] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash((*self._inputs, *self._constants, *self._nodes))

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._inputs.append(_Tensor(name, np.dtype(dtype), tuple(shape)))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        array, name = np.asarray(value, dtype), f"{self.scope}.constant{len(self._constants)}"
        self._constants.append(_Tensor(name, array.dtype, array.shape, array.tobytes()))
        return name

    def op(self, op: str, *inputs: str, **attributes: Hashable) -> str:
        """Adds a node, whose operator may start with a domain.

        An attribute that is a list is given as a tuple, and a type as a dtype.
        """
        output = f"{self.scope}.{len(self._nodes)}"
        self._nodes.append(_Node(op, inputs, output, tuple(attributes.items())))
        return output

    def number(self, value: float) -> str:
        return self.constant(value, np.float32)

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=np.dtype(dtype))

    def serialize(self) -> bytes:
        # The import is slow, and sessions on existing models do without it.
        from onnx import helper, numpy_helper

        def node(op: str, inputs: Sequence[str], output: str, attributes: Sequence[Any]) -> object:
            encoded = {
                key: helper.np_dtype_to_tensor_dtype(value)
                if isinstance(value, np.dtype)
                else value
                for key, value in attributes
            }
            domain, _, name = op.rpartition(".")
            return helper.make_node(name, inputs, [output], output, domain=domain, **encoded)

        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, dtype, shape, _ in self._inputs
        ]
        constants = [
            numpy_helper.from_array(
                np.frombuffer(data, dtype).reshape(tuple(map(int, shape))), name
            )
            for name, dtype, shape, data in self._constants
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        nodes = [node(*each) for each in self._nodes]
        graph = helper.make_graph(nodes, "qfuse", inputs, outputs, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
        return bytes(model.SerializeToString())
