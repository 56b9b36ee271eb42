"""How every peer is timed: a CUDA graph of launches that rotate over sets of random operands."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROTATED_BYTES = 110_000_000  # Twice an H100's L2, so that no launch finds its operands there.
FEWEST_SETS = 2
MOST_SETS = 48
FEWEST_LAUNCHES = 12
WARM_REPLAYS = 2
TIMED_REPLAYS = 9
ENCODER_SEQUENCE = 128

# The variable that figures.py sets for the scripts that it runs, and their answer.
TAKES_TURNS = "QFUSE_PEERS_TAKE_TURNS"
READY = "ready to time"

Launch = Callable[[], object]

Variant = Callable[[], Launch]
"""One way to run a case, such as a tile size. Each call allocates a fresh set of operands."""


@dataclass(frozen=True)
class Entry:
    """What a peer offers for a case. Its figure is that of its fastest variant."""

    variants: Sequence[Variant]
    traffic: int = ROTATED_BYTES


def rotation(traffic: int) -> tuple[int, int]:
    """The sets of operands and the launches in a graph, for a launch that moves `traffic` bytes."""
    sets = max(FEWEST_SETS, min(MOST_SETS, ROTATED_BYTES // traffic + 1))
    return sets, max(sets, FEWEST_LAUNCHES)


def await_turn() -> None:
    """Under figures.py, says that everything has compiled, and waits until the GPU is idle."""
    if TAKES_TURNS in os.environ:
        print(READY, flush=True)
        input()
