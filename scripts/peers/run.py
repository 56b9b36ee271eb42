"""Times qfuse's GPU peers, and qfuse itself, in one run, and prints a Markdown table.

Everything compiles first, side by side. Then the GPU serves one measurement at a time, a whole row
before the next, so that both sides of a ratio see the same clocks. The exit status is 1 if qfuse,
or a whole peer, has no figure.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import elementwise
import elementwise_cases
import layers
import operators
import roster
from method import ENCODER_SEQUENCE, await_turn
from product import Product, Qfuse, QfuseOnDecoders, QfuseOnZoo
from results import FUSED, Results, Row
from servers import NoFigureError, Server

ROOT = Path(__file__).resolve().parents[2]
BATCHES = {"resnet50": [1, 8, 32, 128], "mobilenetv2": [128], "encoder": [1, 8, 32, 128]}
OPTIONS = {"encoder": ("--float", "f16", "--dim", f"sequence={ENCODER_SEQUENCE}")}
WITHOUT_UNFUSED = ("operators", "weight_only", "vulkan")
MODELS = {"encoder": "bert-base-static"}


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", choices=[*roster.suites(), "elementwise"])
    add("--json", type=Path, metavar="OUT", help="save the figures, after each row, for chart.py")
    add("--peers", nargs="*", metavar="NAME", help="only these; with no name, qfuse alone")
    add("--cases", "--layers", type=Path, help="one case a line (default: benches/SUITE.txt)")
    add("--only", nargs="+", metavar="TEXT", help="only the cases that contain one of these")
    add("--peers-from", type=Path, metavar="JSON", help="take the peers' times from an earlier run")
    add("--smoke", action="store_true", help="only the elementwise suite's smoke set")
    add("--batch", type=positive, nargs="+", help="a network's batch sizes")
    add("--qfuse", type=existing_file, help="the qfuse program, to time it too")
    add("--device", choices=["cuda", "vulkan"], help="qfuse's (default: cuda, or the suite's)")
    add("--model", type=Path, help="qfuse's network (default: the one in models/)")
    add(
        "--zoo", type=Path, default=ROOT / "models/zoo", help="where networks and decoders are kept"
    )
    add("--float", nargs="+", default=["f32", "f16"], help="the zoo gets the fastest of these")
    add("--cutlass", type=existing_file, help="the program built from cutlass_peer.cu")
    add("--timeout", type=positive, default=400, help="seconds for one answer (default: 400)")
    return parser


def choose_peers(suite: list[roster.Peer], names: list[str] | None) -> list[roster.Peer]:
    """A peer that cannot run here is an error if it was named, and is left out if it was not."""
    if names is None:
        for peer in suite:
            if reason := peer.missing():
                print(f"leaving out {peer.name}: {reason}", file=sys.stderr)
        return [peer for peer in suite if not peer.missing()]
    by_name = {peer.name.lower(): peer for peer in suite}
    for name in names:
        if name.lower() not in by_name:
            raise ValueError(f"--peers: {name} is not one of {', '.join(by_name)}")
        if reason := by_name[name.lower()].missing():
            raise ValueError(f"--peers: {name} cannot run: {reason}")
    return [peer for peer in suite if peer.name.lower() in map(str.lower, names)]


def check_model_case(case: str) -> None:
    if not re.fullmatch(r"[\w.-]+ [1-9]\d*", case):
        raise ValueError("expected a network's name, and a batch size or a cache's length")


def read_cases(path: Path, check: Callable[[str], object]) -> list[str]:
    """The cases in a file, one a line and each one checked. `#` starts a comment."""
    cases = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if case := " ".join(line.partition("#")[0].split()):
            try:
                check(case)
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
            cases.append(case)
    if not cases:
        raise ValueError(f"{path}: no cases")
    return cases


def select(cases: list[str], texts: list[str] | None) -> list[str]:
    for text in texts or []:
        if not any(text in case for case in cases):
            raise ValueError(f"--only: no case contains {text}")
    return [case for case in cases if not texts or any(text in case for text in texts)]


def choose_cases(arguments: argparse.Namespace) -> list[str]:
    if arguments.suite in BATCHES:
        return [str(batch) for batch in arguments.batch or BATCHES[arguments.suite]]
    checks = {
        "layers": layers.parse,
        "vulkan": layers.parse,
        "operators": operators.parse,
        "weight_only": operators.parse_weight_only,
    }
    path = arguments.cases or ROOT / "benches" / f"{arguments.suite}.txt"
    return select(read_cases(path, checks.get(arguments.suite, check_model_case)), arguments.only)


def choose_qfuse(arguments: argparse.Namespace) -> Product | None:
    if not arguments.qfuse:
        return None
    device = arguments.device or ("vulkan" if arguments.suite == "vulkan" else "cuda")
    if arguments.suite not in BATCHES:
        options = ("--no-unfused",) if arguments.suite in WITHOUT_UNFUSED else ()
        is_tuned = arguments.suite == "layers" and not arguments.cases
        qfuse = Qfuse(arguments.qfuse, None, arguments.timeout, device, options, is_tuned)
        if arguments.suite == "decode":
            return QfuseOnDecoders(qfuse, arguments.zoo)
        return (
            QfuseOnZoo(qfuse, arguments.zoo, arguments.float) if arguments.suite == "zoo" else qfuse
        )
    model = (
        arguments.model or ROOT / "models" / f"{MODELS.get(arguments.suite, arguments.suite)}.onnx"
    )
    if not model.is_file():
        raise ValueError(f"{model} is not a file; scripts/make_model.py makes it")
    return Qfuse(
        arguments.qfuse, model, arguments.timeout, device, OPTIONS.get(arguments.suite, ())
    )


def describe_machine() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    versions = [
        f"{package.name} {package.version}"
        for name in ("torch", "triton", "nvidia-cudnn-cu13")
        for package in metadata.distributions(name=name)
    ]
    return ", ".join([subprocess.check_output(query, text=True).strip(), *versions])


def copy_peers(earlier: Results, results: Results, rows: list[Row]) -> None:
    """Saves compiling the peers again, at the price of ratios whose sides come from two runs."""
    results.peers = earlier.peers
    results.machine += f", with the peers' times from an earlier run on {earlier.machine}"
    times = {row.case: row.us for row in earlier.rows}
    for row in rows:
        row.us = {name: us for name, us in times.get(row.case, {}).items() if name in earlier.peers}


def measure(row: Row, servers: dict[roster.Peer, dict[str, Server]], qfuse: Product | None) -> None:
    case = row.case
    for peer, by_case in servers.items():
        if case in by_case:
            try:
                row.us[peer.name] = by_case[case].time(peer.request(case))
            except NoFigureError as reason:
                row.refused[peer.name] = str(reason)
    if qfuse:
        try:
            qfuse.time(row)
        except NoFigureError as reason:
            row.refused[FUSED] = str(reason)


def is_complete(rows: list[Row]) -> bool:
    refusers = {name for row in rows for name in row.refused}
    return FUSED not in refusers and refusers <= {name for row in rows for name in row.us}


def run_elementwise(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        if arguments.peers is not None:
            raise ValueError("--peers: the elementwise suite runs all of its peers")
        problems = elementwise_cases.read(ROOT / "benches/elementwise.txt", arguments.smoke)
        problems = select(problems, arguments.only)
        results = Results(arguments.suite, describe_machine(), elementwise.PEERS)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    qfuse = Qfuse(arguments.qfuse, None, arguments.timeout) if arguments.qfuse else None
    for rows in elementwise.measure(problems, qfuse, arguments.timeout):
        results.rows += rows
        print(f"[{len(results.rows)}/{len(problems)}]", file=sys.stderr)
        if arguments.json:
            results.save(arguments.json)
    print(elementwise.markdown(results))
    return 0 if is_complete(results.rows) else 1


def main() -> int:
    parser = command_line()
    arguments = parser.parse_args()
    if arguments.suite == "elementwise":
        return run_elementwise(parser, arguments)
    try:
        cases, qfuse = choose_cases(arguments), choose_qfuse(arguments)
        names = [] if arguments.peers_from else arguments.peers
        peers = choose_peers(roster.suites(arguments.cutlass)[arguments.suite], names)
        results = Results(arguments.suite, describe_machine(), [peer.name for peer in peers])
        rows = [Row(case) for case in cases]
        if arguments.peers_from:
            copy_peers(Results.load(arguments.peers_from), results, rows)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.error(str(error))

    with ExitStack() as cleanup:
        servers = {
            peer: peer.start(list(filter(peer.takes, cases)), arguments.timeout) for peer in peers
        }
        started = {server for by_case in servers.values() for server in by_case.values()}
        for server in started:
            cleanup.callback(server.close)
        if qfuse:
            threads = roster.COMPILING_PROCESSES if arguments.suite == "layers" else roster.CORES
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(qfuse.prepare, rows))
        for server in started:
            server.wait_until_ready()
        await_turn()
        for number, row in enumerate(rows, start=1):
            measure(row, servers, qfuse)
            figures = ", ".join(f"{name} {us:.1f}" for name, us in row.us.items())
            print(f"[{number}/{len(cases)}] {results.label(row)}: {figures}", file=sys.stderr)
            results.rows.append(row)
            if arguments.json:
                results.save(arguments.json)

    print(results.markdown())
    return 0 if is_complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
