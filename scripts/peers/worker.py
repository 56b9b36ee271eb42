"""Times one PyTorch-hosted peer for run.py, in a process of its own.

It compiles the cases in its arguments and prints a line when it is ready. Then, for each case on
standard input, it prints {"us": TIME} or {"refused": REASON}.
"""

import argparse
import contextlib
import json
import os
import pkgutil
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from method import TIMED_REPLAYS, WARM_REPLAYS, Entry, Variant, rotation

Peer = Callable[[str], Entry]


def median_us(variant: Variant, traffic: int) -> float:
    sets, count = rotation(traffic)
    launches = [variant() for _ in range(sets)]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for launch in launches:
            launch()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for index in range(count):
            launches[index % sets]()
    samples: list[float] = []
    for _ in range(WARM_REPLAYS + TIMED_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / count)
    return statistics.median(samples[WARM_REPLAYS:])


def refusal(error: Exception) -> dict[str, float | str]:
    return {"refused": f"{type(error).__name__}: {error}".splitlines()[0]}


def answer(peer: Peer, case: str) -> dict[str, float | str]:
    """The peers refuse a shape with errors of every type, so any error is a refusal."""
    try:
        entry = peer(case)
    except Exception as error:
        return refusal(error)
    times = []
    failure = refusal(LookupError("the peer offers no variant"))
    for variant in entry.variants:
        try:
            times.append(median_us(variant, entry.traffic))
        except Exception as error:
            failure = refusal(error)
    return {"us": min(times)} if times else failure


def compile_ahead(peer: Peer, case: str) -> None:
    """Launches each variant once. What fails here fails again in `answer`, which reports it."""
    with contextlib.suppress(Exception), torch.no_grad():
        for variant in peer(case).variants:
            with contextlib.suppress(Exception):
                variant()()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="MODULE:FUNCTION")
    parser.add_argument("ahead", nargs="*", help="cases to compile before the timing starts")
    arguments = parser.parse_args()
    # The peers' libraries print too, so the replies keep standard output to themselves.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    sys.path.append(str(Path(__file__).resolve().parents[1]))  # For the package `modelling`.
    torch.set_grad_enabled(False)
    peer = cache(pkgutil.resolve_name(arguments.peer))
    # PyTorch remembers its choice of cuDNN algorithms for each thread. Those made here, while
    # other workers use the GPU, end with this thread, so the timed run chooses on an idle GPU.
    with ThreadPoolExecutor(1) as thread:
        for case in arguments.ahead:
            thread.submit(compile_ahead, peer, case)
    # A fault on the device spoils every later launch. These waits end the process if there was one.
    torch.cuda.synchronize()
    print("ready", file=replies)
    for line in sys.stdin:
        reply = answer(peer, line.strip())
        torch.cuda.synchronize()
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
