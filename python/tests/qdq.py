"""Small quantized models. Every scale is a power of two, so each engine's floats are exact."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

IMAGE = ("batch", 16, "height", "width")

_numbers = itertools.count()


class Net:
    """The nodes and constants of one graph. Each method adds some, and names their result."""

    def __init__(self):
        self.nodes, self.constants = [], []
        self.random = np.random.default_rng(0)

    def constant(self, value, dtype=None):
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), f"c{next(_numbers)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, **attributes):
        name = f"{op}{next(_numbers)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def rounded(self, x, scale=1 / 16, dtype=np.int8):
        parameters = self.constant(scale, np.float32), self.constant(0, dtype)
        stored = self.node("QuantizeLinear", x, *parameters)
        return self.node("DequantizeLinear", stored, *parameters)

    def weights(self, *shape):
        stored = self.constant(self.random.integers(-20, 20, shape), np.int8)
        parameters = self.constant(1 / 128, np.float32), self.constant(0, np.int8)
        return self.node("DequantizeLinear", stored, *parameters)

    def conv(self, x, channels=16):
        """A 3x3 convolution of 16 channels that are already rounded, and a rounded relu."""
        sums = self.node("Conv", x, self.weights(channels, 16, 3, 3), pads=[1] * 4)
        return self.rounded(self.node("Relu", sums))

    def in_doubles(self, x):
        """Negates a value in a type that qfuse lacks."""
        negated = self.node("Neg", self.node("Cast", x, to=TensorProto.DOUBLE))
        return self.node("Cast", negated, to=TensorProto.FLOAT)

    def graph(self, inputs, outputs):
        """Each input is a name, an ONNX type and a shape. Each output is a name."""
        inputs = [helper.make_tensor_value_info(*port) for port in inputs]
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, f"g{next(_numbers)}", inputs, outputs, self.constants)

    def model(self, *outputs, shape=IMAGE, more_inputs=()):
        graph = self.graph([("x", TensorProto.FLOAT, shape), *more_inputs], outputs)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def image(batch=2, height=8, width=8, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, 16, height, width), np.float32)


def two_convolutions():
    net = Net()
    return net.model(net.conv(net.conv(net.rounded("x"))))


def two_partitions():
    """A residual goes from the first partition to the second, past nodes of the runtime's."""
    net = Net()
    residual = net.conv(net.rounded("x"))
    between = net.in_doubles(net.node("Abs", net.conv(residual)))
    return net.model(net.node("Add", net.conv(net.rounded(between)), residual))


def detector():
    net = Net()
    features = net.conv(net.rounded("x"))
    boxes = net.node("Reshape", net.conv(features, 4), net.constant([0, 4, -1]))
    boxes = net.node("Transpose", boxes, perm=[0, 2, 1])
    scores = net.node("Reshape", net.conv(features, 3), net.constant([0, 3, -1]))
    limits = net.constant([10]), net.constant([0.5], np.float32), net.constant([0.25], np.float32)
    chosen = net.node("NonMaxSuppression", boxes, scores, *limits)
    positions = net.node("Gather", chosen, net.constant([0, 2]), axis=1)
    return net.model(chosen, net.node("GatherND", boxes, positions))


def branching():
    """A convolution before an `If`, one in its `else`, two in its `then`, and one after it."""
    net, then, otherwise = Net(), Net(), Net()
    features = net.conv(net.rounded("x"))
    chosen = net.node(
        "If",
        "flag",
        then_branch=then.graph([], [then.conv(then.conv(then.rounded(features)))]),
        else_branch=otherwise.graph([], [otherwise.conv(otherwise.rounded(features))]),
    )
    return net.model(net.conv(net.rounded(chosen)), more_inputs=[("flag", TensorProto.BOOL, [])])
