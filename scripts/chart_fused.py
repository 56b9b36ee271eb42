"""Draws what `cargo bench --bench fused` measured: the speedup of each fused form, as an SVG."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

# Layer, then form, to how many times as fast the fused kernel is.
Speedups = dict[str, dict[str, float]]


def read_speedups(folder: Path) -> dict[str, Speedups]:
    """Each device's speedups, from the medians of criterion's latest run."""
    medians: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for path in sorted(folder.glob("**/new/benchmark.json")):
        benchmark = json.loads(path.read_bytes())
        estimates = json.loads(path.with_name("estimates.json").read_bytes())
        sides = medians[benchmark["group_id"], benchmark["value_str"]]
        sides[benchmark["function_id"]] = estimates["median"]["point_estimate"]

    devices: dict[str, Speedups] = defaultdict(lambda: defaultdict(dict))
    for (device, problem), sides in medians.items():
        if sides.keys() == {"fused", "unfused"}:
            op, shape, form = problem.split(" ", 2)
            devices[device][f"{op} {shape}"][form] = sides["unfused"] / sides["fused"]
    return devices


def draw(devices: dict[str, Speedups], output: Path) -> None:
    """One panel for each device, with a bar for each layer in each form."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qfuse", "font.size": 9})
    figure, panels = plt.subplots(
        len(devices), figsize=(10, 3.2 * len(devices)), layout="constrained", squeeze=False
    )
    for panel, (device, layers) in zip(panels.flat, devices.items(), strict=True):
        forms = sorted({form for speedups in layers.values() for form in speedups})
        width = 0.84 / len(layers)
        for index, (layer, speedups) in enumerate(layers.items()):
            shift = (index - (len(layers) - 1) / 2) * width
            positions = [forms.index(form) + shift for form in speedups]
            bars = panel.bar(positions, list(speedups.values()), width, label=layer)
            panel.bar_label(bars, fmt="%.1f", fontsize=7)
        panel.axhline(1, color="black", linewidth=0.8, linestyle="--")
        panel.set_xticks(range(len(forms)), [form.replace(" ", "\n") for form in forms])
        panel.set(title=device, ylabel="unfused time / fused time")
        panel.margins(y=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="upper center", ncols=len(layers), frameon=False)
    figure.savefig(output, format="svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the SVG to write")
    parser.add_argument(
        "--results", type=Path, default=Path("target/criterion"), help="criterion's folder"
    )
    arguments = parser.parse_args()
    devices = read_speedups(arguments.results)
    if not devices:
        parser.error(f"{arguments.results} holds no result of `cargo bench --bench fused`")
    draw(devices, arguments.output)


if __name__ == "__main__":
    main()
