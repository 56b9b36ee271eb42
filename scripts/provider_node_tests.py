"""Runs ONNX's own node tests through the execution provider, with an installed qfuse.

Each case that ONNX Runtime passes alone must pass with the provider. Few cases have a quantized
product, and the provider would leave the others alone. So each runs a second time with such a
product joined to its outputs, which makes the provider claim all of it that qfuse supports.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import qfuse.provider
from node_tests import DATA_IN_WHEEL, difference, fetch_data

# The first opset with `MatMulInteger`.
OLDEST_JOINABLE = 10


def read_values(case: Path, role: str, declared: list[onnx.ValueInfoProto]) -> dict[str, Any]:
    def read(position: int, info: onnx.ValueInfoProto) -> object:
        stored = (case / "test_data_set_0" / f"{role}_{position}.pb").read_bytes()
        if info.type.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(stored))
        if info.type.HasField("optional_type"):
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(stored))
        return numpy_helper.to_array(onnx.TensorProto.FromString(stored))

    return {info.name: read(position, info) for position, info in enumerate(declared)}


def joined_to_product(model: onnx.ModelProto) -> onnx.ModelProto:
    """Adds an output that depends on an integer product, and on the size of each other output."""
    joined = onnx.ModelProto.FromString(model.SerializeToString())
    graph, stored = joined.graph, np.ones((1, 1), np.uint8)
    graph.initializer.append(numpy_helper.from_array(stored, "join.weights"))
    graph.input.append(helper.make_tensor_value_info("join.input", onnx.TensorProto.UINT8, [1, 1]))
    graph.node.extend(
        [
            helper.make_node("MatMulInteger", ["join.input", "join.weights"], ["join.sums"]),
            helper.make_node("Cast", ["join.sums"], ["join.0"], to=onnx.TensorProto.INT64),
        ]
    )
    tensors = [info.name for info in graph.output if info.type.HasField("tensor_type")]
    for count, name in enumerate(tensors):
        size = helper.make_node("Size", [name], [f"join.size.{count}"])
        add = helper.make_node("Add", [f"join.{count}", *size.output], [f"join.{count + 1}"])
        graph.node.extend([size, add])
    graph.output.append(helper.make_empty_tensor_value_info(f"join.{len(tensors)}"))
    return joined


def fault(actual: object, expected: object) -> str | None:
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return next(filter(None, map(fault, actual, expected)), None)
    return difference(np.asarray(actual), np.asarray(expected))


def run(case: Path, model: onnx.ModelProto, device: str | None) -> tuple[str | None, bool]:
    """What is wrong, and whether the provider ran it all. Without a device it is not used."""
    options = qfuse.provider.session_options(device) if device else onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.intra_op_num_threads = 1
    inputs, outputs = (
        [info for info in side if not info.name.startswith("join.")]
        for side in (model.graph.input, model.graph.output)
    )
    try:
        feed, expected = read_values(case, "input", inputs), read_values(case, "output", outputs)
        if len(inputs) < len(model.graph.input):
            feed["join.input"] = np.ones((1, 1), np.uint8)
        stored = model.SerializeToString()
        session = onnxruntime.InferenceSession(stored, options, enable_fallback=False)
        wrong = fault(session.run(list(expected), feed), list(expected.values()))
    except Exception as error:
        return str(error), False
    providers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    return wrong, providers == {qfuse.provider.get_ep_name()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_resize_*'")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--data", type=Path, help=f"an installed {DATA_IN_WHEEL}; nothing is fetched"
    )
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)

    folder = (args.data or fetch_data()) / "node"
    cases = sorted({m.parent for p in args.patterns for m in folder.glob(f"{p}/model.onnx")})
    counts: Counter[str] = Counter()
    for case in cases:
        forms = {"as written": onnx.load(case / "model.onnx")}
        opsets = {each.domain: each.version for each in forms["as written"].opset_import}
        if opsets.get("", 0) >= OLDEST_JOINABLE:
            forms["joined"] = joined_to_product(forms["as written"])
        for form, model in forms.items():
            if run(case, model, None)[0]:
                break
            wrong, is_claimed = run(case, model, args.device)
            counts.update({form: not wrong, f"{form}, wholly on qfuse": is_claimed})
            if wrong:
                counts["failed"] += 1
                print(f"failed {case.name}, {form}: {wrong}", flush=True)
    summary = "; ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    print(f"ONNX Runtime {onnxruntime.__version__}, {len(cases)} cases. Passed: {summary}")
    return 1 if counts["failed"] or not counts["joined, wholly on qfuse"] else 0


if __name__ == "__main__":
    sys.exit(main())
