"""Small ONNX models whose results are plain to see."""

from onnx import TensorProto, helper


def model(nodes, inputs, outputs):
    """Each input and output is a name, an ONNX type and a shape."""
    ports = [[helper.make_tensor_value_info(*port) for port in side] for side in (inputs, outputs)]
    graph = helper.make_graph(nodes, "test", *ports)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def sum_and_product(dtype=TensorProto.FLOAT, shape=("rows", None)):
    nodes = [
        helper.make_node("Add", ["a", "file"], ["sum"]),
        helper.make_node("Mul", ["a", "file"], ["product"]),
    ]
    ports = [(name, dtype, shape) for name in ("a", "file", "sum", "product")]
    return model(nodes, ports[:2], ports[2:])


def reshape():
    inputs = [("x", TensorProto.FLOAT, ["n"]), ("shape", TensorProto.INT64, [2])]
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    return model([node], inputs, [("y", TensorProto.FLOAT, None)])
