"""Times models through ONNX Runtime's provider interface, beside qfuse's own session.

    python scripts/peers/provider_call.py resnet50.onnx minilm.onnx --batch 1 32 --device cuda

Both sides take and return NumPy arrays, so on a GPU both times include the copies. The sides take
turns, and each time is the median of the rounds. `--cpu-time` suits a busy machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import qfuse
import qfuse.provider

ROUND_SECONDS = 0.01


def random_feed(session: qfuse.InferenceSession, batch: int, length: int) -> dict[str, Any]:
    random = np.random.default_rng(0)

    def values(port: qfuse.NodeArg) -> NDArray[Any]:
        open_lengths = [batch, *[length] * len(port.shape)]
        pairs = zip(port.shape, open_lengths, strict=False)
        shape = [own if isinstance(own, int) else given for own, given in pairs]
        if port.type == "tensor(float)":
            return random.standard_normal(shape, np.float32)
        return random.integers(0, 1000, shape) if port.name == "input_ids" else np.ones(shape, int)

    return {port.name: values(port) for port in session.get_inputs()}


def microseconds(
    calls: Sequence[Callable[[], object]], clock: Callable[[], float], rounds: int
) -> list[float]:
    def mean(call: Callable[[], object]) -> float:
        start, count = clock(), 0
        while clock() - start < ROUND_SECONDS:
            call()
            count += 1
        return (clock() - start) / count * 1e6

    times = [[mean(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--length", type=int, default=128, help="of the other open dimensions")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    for model in args.models:
        options = qfuse.provider.session_options(args.device, threads=args.threads)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        through = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        providers = [part.ep_name for part in through.get_provider_graph_assignment_info()]
        own = qfuse.InferenceSession(model, args.device, threads=args.threads)
        partitions = providers.count(qfuse.provider.get_ep_name())
        print(
            f"{model.name} on ONNX Runtime {onnxruntime.__version__}: {partitions} partition(s), "
            f"{len(providers) - partitions} other nodes"
        )
        for batch in args.batch:
            feed = random_feed(own, batch, args.length)
            # The provider finds these kernels in the cache, once its shape has recurred.
            own.prepare(feed)
            calls = [partial(side.run, None, feed) for side in (through, own)]
            microseconds(calls, clock, args.rounds // 2 + 1)
            provider, session = microseconds(calls, clock, args.rounds)
            pairs = zip(*(call() for call in calls), strict=True)
            error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
            print(
                f"  batch {batch}: provider {provider:.0f} us, session {session:.0f} us, ratio "
                f"{provider / session:.3f}; largest difference {error:.2g} of the largest value",
                flush=True,
            )


if __name__ == "__main__":
    main()
