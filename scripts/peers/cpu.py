"""Times a quantized model on the processor, in qfuse and in ONNX Runtime's exact mode.

    python scripts/peers/cpu.py models/resnet50.onnx --threads 2

The two take turns on the same number of threads, so that other load falls on both. Each turn gives
the median of a few runs, and the report has the median and the least of those.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime

RUNS_IN_A_TURN = 9


def time_qfuse(program: Path, model: Path, batch: int, threads: int) -> float:
    """Milliseconds for one run."""
    command = [str(program), "bench", str(model), "--device", "cpu", "--dim", f"batch={batch}"]
    done = subprocess.run(
        [*command, "--no-unfused", "--json"],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return float(json.loads(done.stdout)["fused_us"]) / 1e3


def time_onnxruntime(model: Path, batch: int, threads: int) -> float:
    """Milliseconds for one run. The session ends with the turn, or its threads would spin on."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Without this, a processor that lacks VNNI saturates pairs of products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    inputs = {
        port.name: random.standard_normal([batch, *port.shape[1:]], dtype=np.float32)
        for port in session.get_inputs()
    }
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
    parser.add_argument("model", type=Path, help="its f32 inputs have a first axis named batch")
    parser.add_argument("--qfuse", type=Path, default=Path("target/release/qfuse"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()

    case = (arguments.model, arguments.batch, arguments.threads)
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
