"""Measures the suites of docs/performance.md on a GPU, and writes their tables and charts.

    python scripts/peers/figures.py measure figures --qfuse target/release/qfuse --cutlass PEER
    python scripts/peers/figures.py write figures

`measure` keeps each suite's JSON in the folder, so the suites can come from several runs. `write`
replaces the text between `<!-- SUITE -->` and `<!-- end -->` for each suite that the folder has.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from results import Results

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs/performance.md"


@dataclass(frozen=True)
class Suite:
    """The arguments of run.py, and what must come first: a model to make, or a tuning."""

    arguments: str
    model: str | None = None
    tuning_seconds: int = 0
    has_chart: bool = False


SUITES = {
    "zoo": Suite("zoo --float f16", has_chart=True),
    "resnet50": Suite("resnet50", model="resnet50"),
    "encoder": Suite("encoder --batch 1 32", model="bert-base"),
    "layers": Suite("layers", tuning_seconds=2, has_chart=True),
    "operators": Suite("operators"),
    "weight_only": Suite("weight_only"),
    "decode": Suite("decode"),
    "vulkan": Suite("vulkan"),
    "vulkan_resnet50": Suite("resnet50 --device vulkan --batch 32", model="resnet50"),
}


def measure(name: str, folder: Path, qfuse: Path, cutlass: Path | None) -> bool:
    """Whether every step succeeded."""
    suite, steps = SUITES[name], list[list[object]]()
    if suite.model:
        steps.append([sys.executable, "scripts/make_model.py", suite.model, "--random-weights"])
    if suite.tuning_seconds:
        budget = f"--budget={suite.tuning_seconds}"
        steps.append([qfuse, "tune", "--device=cuda", budget, f"@benches/{name}.txt"])
    programs = [f"--qfuse={qfuse}", *([f"--cutlass={cutlass}"] if cutlass else [])]
    saved = f"--json={folder / name}.json"
    steps.append([sys.executable, HERE / "run.py", *suite.arguments.split(), *programs, saved])
    return all(subprocess.run(list(map(str, step)), cwd=ROOT).returncode == 0 for step in steps)


def write(name: str, folder: Path) -> None:
    results = Results.load(folder / f"{name}.json")
    section = re.compile(rf"(<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page = PAGE.read_text(encoding="utf-8")
    page, count = section.subn(lambda found: found[1] + results.summary(), page)
    if count != 1:
        raise ValueError(f"{PAGE} has {count} sections for {name}")
    PAGE.write_text(page, encoding="utf-8")
    if SUITES[name].has_chart:
        import chart  # Only the charts need matplotlib.

        chart.save(results, PAGE.with_name(f"{name}.svg"))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "write"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--qfuse", type=Path, default=ROOT / "target/release/qfuse")
    parser.add_argument("--cutlass", type=Path, help="the program built from cutlass_peer.cu")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if arguments.action == "measure":
        folder.mkdir(parents=True, exist_ok=True)
        programs = arguments.qfuse.resolve(), arguments.cutlass and arguments.cutlass.resolve()
        return sum(not measure(name, folder, *programs) for name in arguments.suites)
    measured = [name for name in arguments.suites if (folder / f"{name}.json").is_file()]
    if not measured:
        parser.error(f"{folder} holds no suite's figures")
    for name in measured:
        write(name, folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
