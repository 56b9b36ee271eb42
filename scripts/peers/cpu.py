"""Times a quantized model on the processor, in qfuse and in ONNX Runtime's exact mode.

    python scripts/peers/cpu.py models/resnet50.onnx --threads 2
    python scripts/peers/cpu.py models/minilm.onnx --batch 8 --sequence 128

The two take turns on the same number of threads, so that other load falls on both. Each turn gives
the median of a few runs, and the report has the median and the least of those.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

RUNS_IN_A_TURN = 9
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


def time_qfuse(program: Path, model: Path, arrays: Path, threads: int) -> float:
    """Milliseconds for one run."""
    command = [str(program), "bench", str(model), "--device", "cpu", "--inputs", str(arrays)]
    done = subprocess.run(
        [*command, "--no-unfused", "--json"],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return float(json.loads(done.stdout)["fused_us"]) / 1e3


def exact_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Without this, a processor that lacks VNNI saturates pairs of products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def time_onnxruntime(model: Path, arrays: Path, threads: int) -> float:
    """Milliseconds for one run. The session ends with the turn, or its threads would spin on."""
    session = exact_session(model, threads)
    inputs = dict(np.load(arrays))
    session.run(None, inputs)
    times = []
    for _ in range(RUNS_IN_A_TURN):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the first axis of its inputs is the batch")
    parser.add_argument("--qfuse", type=Path, default=Path("target/release/qfuse"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--sequence", type=int, default=128, help="any other open axis")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()

    inputs = make_inputs(arguments.model, arguments.batch, arguments.sequence)
    with tempfile.NamedTemporaryFile(suffix=".npz") as arrays:
        np.savez(arrays.name, allow_pickle=False, **inputs)
        case = (arguments.model, Path(arrays.name), arguments.threads)
        turns = [
            (time_qfuse(arguments.qfuse, *case), time_onnxruntime(*case))
            for _ in range(arguments.turns)
        ]
    ours, theirs = zip(*turns, strict=True)
    print(f"{arguments.model.name}, batch {arguments.batch}, {arguments.threads} thread(s)")
    for name, qfuse, peer in [
        ("median", statistics.median(ours), statistics.median(theirs)),
        ("least", min(ours), min(theirs)),
    ]:
        print(f"{name:>6}: qfuse {qfuse:.1f} ms, ONNX Runtime {peer:.1f} ms: {peer / qfuse:.2f}x")


if __name__ == "__main__":
    main()
