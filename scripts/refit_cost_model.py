"""Refits the cost model that picks an untuned `wgmma` configuration.

The times are in benches/wgmma_times.txt. To measure problems anew, or more of them, on Hopper:

    qfuse bench --device cuda --template wgmma --all-configs --no-unfused --json @FILE > new.jsonl
    python scripts/refit_cost_model.py new.jsonl

Fitting needs cargo, because the features come from the crate itself, and no GPU. The shapes of
benches/layers.txt are held out, so that their untuned times say how well the model generalizes.
"""

import argparse
import json
import os
import subprocess
import tempfile
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
TIMES = ROOT / "benches/wgmma_times.txt"
WEIGHTS = ROOT / "src/backend/cuda/templates/wgmma/cost_weights.json"

RIDGE = 0.003
# Only fast configurations need ranking well: one that takes twice as long counts 2^-3 as much.
FOCUS = 3.0

Array = NDArray[np.float64]
# One problem's features, a row for each configuration, and the logarithms of their times.
Sample = tuple[Array, Array]


def merge(reports: list[Path]) -> None:
    """The table names the knobs, then has a paragraph of settings and times for each problem."""
    heading, *paragraphs = TIMES.read_text().strip().split("\n\n")
    knobs = heading.splitlines()[-1].split()[:-1]
    table = {paragraph.partition("\n")[0]: paragraph for paragraph in paragraphs}
    for line in (line for report in reports for line in report.read_text().splitlines()):
        bench = json.loads(line)
        rows = [
            " ".join(
                [*(str(trial["config"]["knobs"][knob]) for knob in knobs), f"{trial['us']:.2f}"]
            )
            for trial in bench["configs"]
            if "us" in trial
        ]
        table[bench["problem"]] = "\n".join([bench["problem"], *rows])
    TIMES.write_text("\n\n".join([heading, *table.values()]) + "\n")


def in_layer_set() -> list[bool]:
    """For each problem of the table, whether a layer of benches/layers.txt has its shape."""
    layers = (ROOT / "benches/layers.txt").read_text().replace("ph0", "").split()
    paragraphs = TIMES.read_text().strip().split("\n\n")[1:]
    return [paragraph.split()[1].replace("ph0", "") in layers for paragraph in paragraphs]


def read_features() -> tuple[list[str], list[Sample]]:
    with tempfile.NamedTemporaryFile() as file:
        # The test fails while the weights are stale, but it writes the features first.
        command = ["cargo", "test", "--quiet", "--lib", "untuned_choices"]
        subprocess.run(
            command, cwd=ROOT, env=os.environ | {"QFUSE_COST_FEATURES": file.name}, check=False
        )
        problems = json.load(file)
    names = sorted(problems[0][0]["features"])
    return names, [
        (
            np.array([[trial["features"][name] for name in names] for trial in trials]),
            np.log([trial["us"] for trial in trials]),
        )
        for trials in problems
    ]


def fit(samples: list[Sample]) -> Array:
    """Ridge regression on the differences within each problem, which are all that ranks."""
    rows, targets = [], []
    for features, times in samples:
        weights = np.exp(-FOCUS * (times - times.min()))
        weights /= weights.sum()
        rows.append((features - weights @ features) * np.sqrt(weights)[:, None])
        targets.append((times - weights @ times) * np.sqrt(weights))
    x, y = np.concatenate(rows), np.concatenate(targets)
    return np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ y).astype(np.float64)


def regret(weights: Array, sample: Sample) -> float:
    features, times = sample
    return float(times[np.argmin(features @ weights)] - times.min())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "reports", nargs="*", type=Path, help="the output of `qfuse bench --all-configs`"
    )
    merge(parser.parse_args().reports)
    names, samples = read_features()
    is_held_out = in_layer_set()
    held_out = list(compress(samples, is_held_out))
    training = list(compress(samples, (not held for held in is_held_out)))
    weights = fit(training)
    by_name = dict(zip(names, weights.round(4).tolist(), strict=True))
    WEIGHTS.write_text(json.dumps(by_name, indent=2) + "\n")

    left_out = [
        regret(fit(training[:at] + training[at + 1 :]), sample)
        for at, sample in enumerate(training)
    ]
    for name, regrets in [
        ("fitted", [regret(weights, sample) for sample in training]),
        ("each left out of the fit", left_out),
        ("the layer set", [regret(weights, sample) for sample in held_out]),
    ]:
        mean, worst = np.exp(np.mean(regrets)), np.exp(max(regrets))
        print(f"{name}: the choice takes {mean:.3f} times the best, and at worst {worst:.2f}")


if __name__ == "__main__":
    main()
