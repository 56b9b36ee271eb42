"""Draws qfuse's speed over the best peer for each case, as SVG, from the JSON of run.py."""

import argparse
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from results import FUSED, Results, Row

AHEAD, BEHIND, INK = "#2b6cb0", "#c05621", "#333333"


def _caption(row: Row, peers: list[str]) -> str:
    best = row.best(peers)
    if FUSED not in row.us:
        return "qfuse has no figure"
    if not best:
        return f"{row.us[FUSED]:.1f} µs; no peer has a figure"
    return f"{row.speedup(peers):.2f}   {row.us[FUSED]:.1f} µs, {best} {row.us[best]:.1f}"


def draw(results: Results) -> Figure:
    compared = results.speedups(results.peers)
    if not compared:
        raise ValueError("no case has a figure from both qfuse and a peer")
    lengths = [row.speedup(results.peers) or 0 for row in results.rows]
    figure, axes = plt.subplots(figsize=(10, 1.3 + 0.28 * len(lengths)), layout="constrained")
    axes.barh(
        range(len(lengths)),
        lengths,
        height=0.7,
        tick_label=[results.label(row) for row in results.rows],
        color=[AHEAD if length >= 1 else BEHIND for length in lengths],
    )
    for place, row in enumerate(results.rows):
        caption = _caption(row, results.peers)
        axes.text(1.01, place, caption, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_ylim(len(lengths) - 0.5, -0.5)
    axes.set_xlabel("best peer's time / qfuse's time")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(
        f"qfuse over the best peer: {geometric_mean(compared):.2f} times, "
        f"the geometric mean of {len(compared)} cases\n{results.machine}"
    )
    return figure


def save(results: Results, svg: Path) -> None:
    # A fixed salt and no date, so that the same figures give the same file.
    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "qfuse", "text.parse_math": False})
    plt.rcParams["svg.fonttype"] = "none"
    draw(results).savefig(svg, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    try:
        save(Results.load(arguments.json), arguments.svg)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.json}: {error}")


if __name__ == "__main__":
    main()
