"""Times quantized models on the processor: qfuse, ONNX Runtime's exact mode, and OpenVINO.

    python scripts/peers/cpu.py models/resnet50.onnx models/zoo/unet.onnx --threads 1
    python scripts/peers/cpu.py models/minilm.onnx --batch 8 --sequence 128

The engines stay open and take turns, run by run, so that other load falls on all of them. Each
figure is a median in milliseconds. OpenVINO is left out if it is not installed.
"""

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import qfuse

WARM_TURNS = 4
VOCABULARY = 1000  # Far below any text model's.


def make_inputs(model: Path, batch: int, sequence: int) -> dict[str, np.ndarray]:
    """Seeded images, or tokens of one segment with no padding."""
    random, inputs = np.random.default_rng(0), dict[str, np.ndarray]()
    for port in onnxruntime.InferenceSession(model).get_inputs():
        shape = [batch, *(dim if isinstance(dim, int) else sequence for dim in port.shape[1:])]
        if port.type == "tensor(float)":
            inputs[port.name] = random.standard_normal(shape, dtype=np.float32)
        elif port.name in ("attention_mask", "token_type_ids"):
            inputs[port.name] = np.full(shape, port.name == "attention_mask", np.int64)
        else:
            inputs[port.name] = random.integers(VOCABULARY, size=shape, dtype=np.int64)
    return inputs


def exact_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Without this, a processor that lacks VNNI saturates pairs of products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def engines(
    model: Path, inputs: dict[str, np.ndarray], threads: int
) -> dict[str, Callable[[], object]]:
    own = qfuse.InferenceSession(model, "cpu", threads=threads)
    runs: dict[str, Callable[[], object]] = {
        "qfuse": partial(own.run, None, inputs),
        "ONNX Runtime": partial(exact_session(model, threads).run, None, inputs),
    }
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        graph = core.read_model(model)
        graph.reshape({name: list(array.shape) for name, array in inputs.items()})
        # Left to itself, it narrows the floats to bf16 where the processor has that type.
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = core.compile_model(graph, "CPU", settings).create_infer_request()
        runs["OpenVINO"] = partial(request.infer, inputs, share_inputs=True, share_outputs=True)
    return runs


def milliseconds(run: Callable[[], object], pause: float) -> float:
    time.sleep(pause)
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="+", help="the first axis is the batch")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sequence", type=int, default=128, help="any other open axis")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=21)
    arguments = parser.parse_args()
    # After a run, an engine's idle threads spin on the cores that the next one needs.
    pause = 0.2 if arguments.threads > 1 else 0

    for model in arguments.models:
        inputs = make_inputs(model, arguments.batch, arguments.sequence)
        runs = engines(model, inputs, arguments.threads)
        turns = [
            {name: milliseconds(run, pause) for name, run in runs.items()}
            for _ in range(WARM_TURNS + arguments.turns)
        ]
        medians = {name: statistics.median(t[name] for t in turns[WARM_TURNS:]) for name in runs}
        own = medians.pop("qfuse")
        peers = [f"{name} {ms:.1f} ({ms / own:.2f}x)" for name, ms in medians.items()]
        print(f"{model.name}: qfuse {own:.1f}, {', '.join(peers)}", flush=True)


if __name__ == "__main__":
    main()
