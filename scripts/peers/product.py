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

    def time(self, case: str) -> tuple[float, float]:
        """Microseconds fused and unfused."""
        subject = [str(self.model), "--dim", f"batch={case}"] if self.model else [case]
        command = [str(self.program), "bench", "--device", "cuda", "--json", *subject]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            raise NoFigureError(f"no answer in {self.timeout:g} s") from None
        if done.returncode:
            raise NoFigureError(f"status {done.returncode}: {' '.join(done.stderr.split())}")
        figures = json.loads(done.stdout)
        return figures["fused_us"], figures["unfused_us"]

    def compile_ahead(self, case: str) -> None:
        """Fills the kernel cache. What fails here fails again when it is timed, and is reported."""
        with contextlib.suppress(NoFigureError):
            self.time(case)
