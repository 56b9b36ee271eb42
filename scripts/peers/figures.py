"""Measures the figures of docs/performance.md, and writes their tables and charts.

    python scripts/peers/figures.py measure figures --programs programs
    python scripts/peers/figures.py write figures

`measure` lets all suites compile side by side, and then gives each the idle GPU in turn. It keeps
what they print in the folder, so the suites can come from several runs. `write` replaces the text
between `<!-- SUITE -->` and `<!-- end -->` for each suite that the folder has.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from method import READY, TAKES_TURNS
from suites import MODELS, PAGE, ROOT, SUITES, Suite


@dataclass
class Measurement:
    """One suite's run. `paused` is its command that has compiled and waits for its turn."""

    suite: Suite
    output: Path
    programs: Path
    paused: subprocess.Popen[str] | None = None

    def words(self, command: str) -> list[str]:
        places = {"python": sys.executable, "programs": self.programs, "output": self.output}
        return [word.format(**places) for word in shlex.split(command)]

    def environment(self) -> dict[str, str]:
        """With two threads for each process, the many that compile at once do not thrash."""
        settings = {TAKES_TURNS: "1", "CRITERION_HOME": str(self.output)}
        return os.environ | {"OMP_NUM_THREADS": "2"} | settings

    def run(self, command: str) -> str:
        words, environment = self.words(command), self.environment()
        return subprocess.check_output(words, cwd=ROOT, env=environment, text=True)

    def prepare(self, models: dict[str, Future[None]]) -> None:
        self.output.with_suffix(".txt").unlink(missing_ok=True)
        for model in self.suite.models:
            models[model].result()
        for command in self.suite.warm_up:
            self.run(command)
        if self.suite.pausing:
            words, pipe = self.words(self.suite.pausing), subprocess.PIPE
            self.paused = subprocess.Popen(
                words, cwd=ROOT, env=self.environment(), stdin=pipe, stdout=pipe, text=True
            )
            assert self.paused.stdout
            next((line for line in self.paused.stdout if line.strip() == READY), None)

    def time(self) -> None:
        printed = [self.run(command) for command in self.suite.commands]
        if self.paused:
            printed.append(self.paused.communicate("\n")[0])
            if self.paused.returncode:
                raise subprocess.CalledProcessError(self.paused.returncode, self.paused.args)
        self.output.with_suffix(".txt").write_text("".join(printed), encoding="utf-8")


def make_model(name: str) -> None:
    if not (ROOT / "models" / f"{name}.onnx").exists():
        subprocess.run([sys.executable, *MODELS[name].split()], cwd=ROOT, check=True)


def measure(names: list[str], folder: Path, programs: Path) -> int:
    """Gives the number of suites that failed."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = {name: Measurement(SUITES[name], folder / name, programs) for name in names}
    needed = {model for name in names for model in SUITES[name].models}
    with ThreadPoolExecutor(len(needed) + len(runs)) as pool:
        models = {model: pool.submit(make_model, model) for model in needed}
        prepared = {name: pool.submit(run.prepare, models) for name, run in runs.items()}
    failures = 0
    for name, run in runs.items():
        print(f"timing {name}", file=sys.stderr)
        try:
            prepared[name].result()
            run.time()
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failures += 1
            if run.paused:
                run.paused.kill()
    return failures


def write(name: str, folder: Path) -> None:
    text = SUITES[name].render(folder / name)
    section = re.compile(rf"(<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page, count = section.subn(lambda found: found[1] + text, PAGE.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{PAGE} has {count} sections for {name}")
    PAGE.write_text(page, encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "write"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--programs", type=Path, help="the folder that docs/performance.md lists")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if arguments.action == "measure":
        if not arguments.programs:
            parser.error("measure needs --programs")
        return measure(arguments.suites, folder, arguments.programs.resolve())
    measured = [name for name in arguments.suites if (folder / f"{name}.txt").is_file()]
    if not measured:
        parser.error(f"{folder} holds no suite's figures")
    for name in measured:
        write(name, folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
