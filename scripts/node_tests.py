"""Runs ONNX's own node tests through `qfuse run`.

Each case must pass, or be refused with exit status 2 and a message that says what is not supported.
Anything else is a failure, and the script then exits with status 1.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs" / "onnx-operators.md"
MARKER = "<!-- scripts/node_tests.py --write-docs writes everything below this line. -->\n"
WHEEL = "onnx==1.19.1"
DATA_IN_WHEEL = "onnx/backend/test/data"

Arrays = dict[str, NDArray[Any]]

# These files expect elements that wrap around, where the specification saturates to -128.
SATURATED = {
    "test_qlinearmatmul_2D_int8_float16": np.s_[1, 2],
    "test_qlinearmatmul_2D_int8_float32": np.s_[1, 2],
    "test_qlinearmatmul_3D_int8_float16": np.s_[:, 0, 1:],
    "test_qlinearmatmul_3D_int8_float32": np.s_[:, 0, 1:],
}


@dataclass(frozen=True)
class Outcome:
    case: str
    ops: frozenset[str]
    verdict: Literal["passed", "refused", "failed"]
    reason: str = ""


def fetch_data() -> Path:
    """Unpacks the test data of the pinned wheel under target/, unless it is already there."""
    cache = ROOT / "target" / WHEEL.replace("==", "-")
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
            download = [
                "download",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--dest",
                scratch,
            ]
            subprocess.run([sys.executable, "-m", "pip", *download, WHEEL], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [n for n in wheel.namelist() if n.startswith(f"{DATA_IN_WHEEL}/node/")]
                wheel.extractall(scratch, names)
            (Path(scratch) / DATA_IN_WHEEL).rename(cache)
    return cache


def read_arrays(case: Path, role: str, declared: list[onnx.ValueInfoProto]) -> Arrays:
    """A case's tensors, without those that an .npz cannot hold: qfuse must refuse such a model."""
    arrays = {}
    for position, info in enumerate(declared):
        if not info.type.HasField("tensor_type"):
            continue
        tensor = onnx.load_tensor(str(case / "test_data_set_0" / f"{role}_{position}.pb"))
        array = numpy_helper.to_array(tensor)
        if tensor.data_type == onnx.TensorProto.BFLOAT16:
            arrays[info.name] = array.astype(np.float32)
        elif array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf":
            arrays[info.name] = array
    return arrays


def difference(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Integers must be equal. Floats get the tolerance of ONNX's own test runner."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind == "f":
        wide = actual.astype(np.float64), expected.astype(np.float64)
        close = np.isclose(*wide, rtol=1e-3, atol=1e-7, equal_nan=True)
    else:
        close = actual == expected
    if close.all():
        return None
    return f"{np.sum(~close)} differ, first {actual[~close][0]} for {expected[~close][0]}"


def run_case(qfuse: Path, device: str, case: Path) -> Outcome:
    model = case / "model.onnx"
    graph = onnx.load(model).graph
    outcome = partial(Outcome, case.name, frozenset(node.op_type for node in graph.node))
    with tempfile.TemporaryDirectory() as scratch:
        inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
        np.savez(inputs, allow_pickle=False, **read_arrays(case, "input", list(graph.input)))
        files = [str(model), "--inputs", str(inputs), "--outputs", str(outputs)]
        command = [str(qfuse), "run", *files, "--device", device]
        try:
            ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        except subprocess.TimeoutExpired:
            return outcome("failed", "timed out")
        message = ran.stderr.strip().rpartition(f"{model}: ")[2]
        if ran.returncode == 2 and "not supported" in message:
            return outcome("refused", message)
        if ran.returncode != 0:
            return outcome("failed", f"exit status {ran.returncode}: {message}")
        with np.load(outputs) as archive:
            actual = dict(archive)

    expected = read_arrays(case, "output", list(graph.output))
    for info in graph.output:
        if info.name not in actual or info.name not in expected:
            return outcome(
                "failed", f"{info.name} is missing, or has a type that should be refused"
            )
        wanted = expected[info.name].copy()
        if case.name in SATURATED:
            wanted[SATURATED[case.name]] = -128
        if wrong := difference(actual[info.name], wanted):
            return outcome("failed", f"{info.name}: {wrong}")
    return outcome("passed")


def unsupported_in(refusal: str) -> list[str]:
    """The types or the operators, or else the one feature, that a refusal names."""
    cause = re.sub(r" \(\d+ (tensors|nodes)\)", "", refusal.rpartition(": ")[2])
    if re.search("these (types|operators) are not supported", refusal):
        return cause.split(", ")
    return [re.sub(",? (is|are) not supported.*|^the (type|operator) ", "", cause)]


def tables(outcomes: list[Outcome]) -> str:
    """Lists each op by the cases that test it alone."""
    by_op: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if len(outcome.ops) == 1:
            by_op[min(outcome.ops)].append(outcome)
    rows, refused_ops = [], []
    for op, cases in sorted(by_op.items()):
        causes = [case.reason for case in cases if case.verdict == "refused"]
        # An `If` may be refused for an operator inside it.
        if any(re.match(rf"the operator (\S+\.)?{op} ", cause) for cause in causes):
            refused_ops.append(op)
        else:
            subjects = {subject for cause in causes for subject in unsupported_in(cause)}
            why = ", ".join(sorted(subjects))
            rows.append(f"| {op} | {len(cases) - len(causes)} | {len(causes) or ''} | {why} |")
    counts = Counter(outcome.verdict for outcome in outcomes)
    lines = [
        f"Of {len(outcomes)} cases, {counts['passed']} pass and {counts['refused']} are refused.",
        "The table counts those that hold a single operator.",
        "",
        "| Operator | Pass | Refused | For |",
        "|---|--:|--:|---|",
        *rows,
        "",
        f"Not supported: {', '.join(refused_ops)}.",
    ]
    return "\n" + "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_resize_*'")
    parser.add_argument("--qfuse", type=Path, default=ROOT / "target" / "release" / "qfuse")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--data", type=Path, help=f"an installed {DATA_IN_WHEEL}; nothing is fetched"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="also print each refusal")
    parser.add_argument("--write-docs", action="store_true", help="update docs/onnx-operators.md")
    args = parser.parse_args()
    if not args.qfuse.is_file():
        parser.error(f"{args.qfuse} is missing: run `cargo build --release`, or give --qfuse")
    if args.write_docs and args.patterns != ["*"]:
        parser.error("--write-docs needs every case")

    folder = (args.data or fetch_data()) / "node"
    cases = sorted({m.parent for p in args.patterns for m in folder.glob(f"{p}/model.onnx")})
    if not cases:
        parser.error(f"no case in {folder} matches")
    outcomes = []
    with ThreadPoolExecutor(args.jobs) as pool:
        for outcome in pool.map(partial(run_case, args.qfuse.resolve(), args.device), cases):
            outcomes.append(outcome)
            if outcome.verdict == "failed" or (args.verbose and outcome.verdict == "refused"):
                print(f"{outcome.verdict} {outcome.case}: {outcome.reason}", flush=True)

    counts = Counter(outcome.verdict for outcome in outcomes)
    print(f"{counts['passed']} passed, {counts['refused']} refused, {counts['failed']} failed")
    if counts["failed"] or not counts["passed"]:
        return 1
    if args.write_docs:
        DOCS.write_text(DOCS.read_text().partition(MARKER)[0] + MARKER + tables(outcomes))
    return 0


if __name__ == "__main__":
    sys.exit(main())
