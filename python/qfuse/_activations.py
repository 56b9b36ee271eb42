"""Functions of one f32 value in ONNX's operators, by the names that `post_ops` takes."""

from collections.abc import Callable

from qfuse._graph import Graph


def _clip(graph: Graph, x: str, low: float, high: float) -> str:
    return graph.op("Clip", x, graph.number(low), graph.number(high))


# Each takes the graph, the value, and then its own parameters.
ACTIVATIONS: dict[str, Callable[..., str]] = {
    "relu": lambda graph, x: graph.op("Relu", x),
    "relu6": lambda graph, x: _clip(graph, x, 0, 6),
    "clip": _clip,
    "hardtanh": lambda graph, x, low=-1, high=1: _clip(graph, x, low, high),
    "leaky_relu": lambda graph, x, slope=0.01: graph.op("LeakyRelu", x, alpha=float(slope)),
    "hardsigmoid": lambda graph, x: graph.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "hardswish": lambda graph, x: graph.op("HardSwish", x),
    "sigmoid": lambda graph, x: graph.op("Sigmoid", x),
    "tanh": lambda graph, x: graph.op("Tanh", x),
    "silu": lambda graph, x: graph.op("Mul", x, graph.op("Sigmoid", x)),
    "gelu": lambda graph, x: graph.op("Gelu", x),
    "gelu_tanh": lambda graph, x: graph.op("Gelu", x, approximate="tanh"),
}
