"""Serves requests of changing shapes from a new session of ONNX Runtime, in its exact mode.

    python scripts/peers/session.py models/minilm.onnx --threads 2

The requests and the JSON are those of the part `host` in benches/session, whose threads are set by
OMP_NUM_THREADS. The two report the same number of tokens.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime

from cpu import VOCABULARY, exact_session


def shapes() -> Iterator[tuple[int, int]]:
    """Batches of 1 to 8 and lengths of 5 to 256, from the MINSTD generator with the seed 1."""
    state = 1
    while True:
        state = state * 48_271 % 0x7FFF_FFFF
        yield 1 + state % 8, 5 + state // 8 % 252


def make_request(
    session: onnxruntime.InferenceSession, batch: int, length: int
) -> dict[str, np.ndarray]:
    """Tokens of one segment with no padding."""
    tokens = np.arange(batch * length, dtype=np.int64).reshape(batch, length) * 7919 % VOCABULARY
    special = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return {port.name: special.get(port.name, tokens) for port in session.get_inputs()}


def microseconds_since(start: float) -> float:
    return 1e6 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="its inputs are [batch, length] integers")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--requests", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.requests < 2:
        parser.error("--requests must be at least 2")
    requests = list(islice(shapes(), arguments.requests))

    processor_start, start = time.process_time(), time.perf_counter()
    session = exact_session(arguments.model, arguments.threads)
    opening, times = microseconds_since(start), list[float]()
    first_times = dict[tuple[int, int], float]()
    for shape in requests:
        inputs = make_request(session, *shape)
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(microseconds_since(start))
        first_times.setdefault(shape, times[-1])

    new = sorted(list(first_times.values())[1:])
    fractions = {"median_us": 0.5, "p99_us": 0.99, "max_us": 1.0}
    quantiles = {name: new[math.ceil(len(new) * part) - 1] for name, part in fractions.items()}
    results = {
        "requests": len(requests),
        "tokens": sum(batch * length for batch, length in requests),
        "open_us": opening,
        "first_us": times[0],
        "total_s": (opening + sum(times)) / 1e6,
        "processor_s": time.process_time() - processor_start,
        "later_new_shapes": {"count": len(new), **quantiles},
    }
    device = f"ONNX Runtime {onnxruntime.__version__}, {arguments.threads} thread(s)"
    print(json.dumps({"part": "host", "device": device, "results": results}))


if __name__ == "__main__":
    main()
