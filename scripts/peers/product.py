"""Times qfuse through its command line."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from results import FUSED, UNFUSED, UNTUNED, Row, Step
from servers import NoFigureError

MAKE_ZOO = Path(__file__).resolve().parents[1] / "make_zoo.py"
MAKE_DECODER = MAKE_ZOO.with_name("make_decoder.py")


@dataclass(frozen=True)
class Qfuse:
    """With a `model` a case is a batch size, and without one a problem."""

    program: Path
    model: Path | None
    timeout: float
    device: str = "cuda"
    options: tuple[str, ...] = ()
    times_untuned_too: bool = False

    def time(self, row: Row) -> None:
        """Adds qfuse's figures to the row."""
        workload = [str(self.model), "--dim", f"batch={row.case}"] if self.model else [row.case]
        _record(self.call("bench", *workload, *self.options), row)
        if self.times_untuned_too:
            row.us[UNTUNED] = self.call("bench", *workload, "--untuned", "--no-unfused")["fused_us"]

    def call(self, *arguments: str) -> dict[str, Any]:
        command = [str(self.program), *arguments, "--device", self.device, "--json"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            raise NoFigureError(f"no answer in {self.timeout:g} s") from None
        if done.returncode:
            raise NoFigureError(f"status {done.returncode}: {' '.join(done.stderr.split())}")
        return dict(json.loads(done.stdout))

    def time_fused(self, problems: list[str]) -> dict[str, float | str]:
        """Microseconds for each problem, or why it has none, from one process."""
        command = [str(self.program), "bench", "--device", self.device, "--json", "--no-unfused"]
        try:
            done = subprocess.run(
                [*command, *problems], capture_output=True, text=True, timeout=self.timeout
            )
        except subprocess.TimeoutExpired:
            return dict.fromkeys(problems, f"no answer in {self.timeout:g} s")
        failure = f"status {done.returncode}: {' '.join(done.stderr.split())}"
        replies = map(json.loads, done.stdout.splitlines())
        times = {each["problem"]: each.get("error") or each["fused_us"] for each in replies}
        return {problem: times.get(problem, failure) for problem in problems}

    def prepare(self, row: Row) -> None:
        """Fills the kernel cache. What fails here fails again when it is timed, and is reported."""
        with contextlib.suppress(NoFigureError):
            self.time(Row(row.case))


@dataclass(frozen=True)
class QfuseOnZoo:
    """A case is a network's name and a batch size. Its figure is the best over `float_types`."""

    qfuse: Qfuse
    folder: Path
    float_types: Sequence[str]

    def time(self, row: Row) -> None:
        name, batch = row.case.split()
        model = [str(self.folder / f"{name}.onnx"), "--dim", f"batch={batch}", "--no-unfused"]
        runs = {
            kind: self.qfuse.call("bench", *model, "--float", kind) for kind in self.float_types
        }
        fastest = min(runs, key=lambda kind: runs[kind]["fused_us"])
        _record(runs[fastest], row)
        row.notes["--float"] = fastest

    def prepare(self, row: Row) -> None:
        """Makes the model if it is missing, fills the kernel cache, and checks the result."""
        name, _ = row.case.split()
        model = self.folder / f"{name}.onnx"
        if not model.exists():
            command = [sys.executable, str(MAKE_ZOO), name, "--out", str(self.folder)]
            # Other models are made at the same time, so each keeps to a share of the cores.
            subprocess.run(command, stdout=sys.stderr, env={"OMP_NUM_THREADS": "2"} | os.environ)
        with contextlib.suppress(NoFigureError):
            self.time(Row(row.case))
            row.notes |= self._errors(model)

    def _errors(self, model: Path) -> dict[str, str]:
        """How far qfuse and ONNX Runtime's optimised run each are from the graph as written."""
        inputs = ["--inputs", str(model.with_suffix(".inputs.npz"))]
        with tempfile.TemporaryDirectory() as folder:
            outputs = Path(folder) / "outputs.npz"
            narrowest = ["--float", self.float_types[-1]]
            self.qfuse.call("run", str(model), *inputs, "--outputs", str(outputs), *narrowest)
            ours = np.load(outputs)["output"]
        expected = np.load(model.with_suffix(".expected.npz"))
        written = expected["output"]
        spread = np.linalg.norm(written - written.mean())
        return {
            heading: f"{np.linalg.norm(result - written) / spread:.1%}" if spread else "no spread"
            for heading, result in (("Error", ours), ("ONNX Runtime's", expected["optimised"]))
        }


@dataclass(frozen=True)
class QfuseOnDecoders:
    """A case is a decoder's name and the tokens in its cache. The weights are seeded."""

    qfuse: Qfuse
    folder: Path

    def time(self, row: Row) -> None:
        name, cached = row.case.split()
        model = str(self.folder / f"{name}.onnx")
        figures = self.qfuse.call("bench", model, "--decode", cached, "--no-unfused")
        _record(figures, row)
        rate = figures["decode"]["weight_gb_per_s"]
        row.notes["Weights, GB/s"] = f"{rate:.0f}"

    def prepare(self, row: Row) -> None:
        """Makes the model if it is missing."""
        name, _ = row.case.split()
        model = self.folder / f"{name}.onnx"
        if not model.exists():
            command = [sys.executable, str(MAKE_DECODER), name, str(model), "--float", "f16"]
            subprocess.run(command, stdout=sys.stderr)


Product = Qfuse | QfuseOnZoo | QfuseOnDecoders


def _record(figures: dict[str, Any], row: Row) -> None:
    row.us[FUSED] = figures["fused_us"]
    if figures["unfused_us"]:
        row.us[UNFUSED] = figures["unfused_us"]
    row.steps = [
        Step(f"{step['op']}:{step['config']['template']}", step["problem"], step["us"])
        for step in figures.get("steps", [])
    ]
