"""Times qfuse through its command line."""

import contextlib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from servers import NoFigureError


@dataclass(frozen=True)
class Qfuse:
    """With a `model` a case is a batch size, and without one a problem."""

    program: Path
    model: Path | None
    timeout: float
    options: tuple[str, ...] = ()

    def time(self, case: str) -> tuple[float, float]:
        """Microseconds fused and unfused."""
        workload = [str(self.model), "--dim", f"batch={case}"] if self.model else [case]
        command = [str(self.program), "bench", "--device", "cuda", "--json", *workload]
        command += self.options
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            raise NoFigureError(f"no answer in {self.timeout:g} s") from None
        if done.returncode:
            raise NoFigureError(f"status {done.returncode}: {' '.join(done.stderr.split())}")
        figures = json.loads(done.stdout)
        return figures["fused_us"], figures["unfused_us"]

    def time_fused(self, problems: list[str]) -> dict[str, float | str]:
        """Microseconds for each problem, or why it has none, from one process."""
        command = [str(self.program), "bench", "--device", "cuda", "--json", "--no-unfused"]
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

    def compile_ahead(self, case: str) -> None:
        """Fills the kernel cache. What fails here fails again when it is timed, and is reported."""
        with contextlib.suppress(NoFigureError):
            self.time(case)
