"""Times qfuse's GPU peers, and qfuse itself, in one run, and prints a Markdown table.

Everything compiles first, side by side. Then the GPU serves one measurement at a time, a whole row
before the next, so that both sides of a ratio see the same clocks. The exit status is 1 if qfuse,
or a whole peer, has no figure.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import elementwise
import elementwise_cases
import layers
import roster
from method import ENCODER_SEQUENCE
from product import Qfuse
from results import FUSED, UNFUSED, Results, Row
from servers import NoFigureError, Server

ROOT = Path(__file__).resolve().parents[2]
BATCHES = {"resnet50": [1, 8, 32, 128], "mobilenetv2": [128], "encoder": [1, 8, 32, 128]}
OPTIONS = {"encoder": ("--float", "f16", "--dim", f"sequence={ENCODER_SEQUENCE}")}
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
    add("--layers", type=Path, default=ROOT / "benches/layers.txt", help="one problem a line")
    add("--smoke", action="store_true", help="only the elementwise suite's smoke set")
    add("--batch", type=positive, nargs="+", help="a network's batch sizes")
    add("--qfuse", type=existing_file, help="the qfuse program, to time it too")
    add("--model", type=Path, help="qfuse's network (default: the one in models/)")
    add("--cutlass", type=existing_file, help="the program built from cutlass_peer.cu")
    add("--timeout", type=positive, default=180, help="seconds for one answer (default: 180)")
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


def choose_cases(arguments: argparse.Namespace) -> list[str]:
    if arguments.suite == "layers":
        return layers.read(arguments.layers)
    return [str(batch) for batch in arguments.batch or BATCHES[arguments.suite]]


def choose_qfuse(arguments: argparse.Namespace) -> Qfuse | None:
    if not arguments.qfuse:
        return None
    if arguments.suite not in BATCHES:
        return Qfuse(arguments.qfuse, None, arguments.timeout)
    model = (
        arguments.model or ROOT / "models" / f"{MODELS.get(arguments.suite, arguments.suite)}.onnx"
    )
    if not model.is_file():
        raise ValueError(f"{model} is not a file; scripts/make_model.py makes it")
    return Qfuse(arguments.qfuse, model, arguments.timeout, OPTIONS.get(arguments.suite, ()))


def describe_machine() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    versions = [
        f"{package.name} {package.version}"
        for name in ("torch", "triton", "nvidia-cudnn-cu13")
        for package in metadata.distributions(name=name)
    ]
    return ", ".join([subprocess.check_output(query, text=True).strip(), *versions])


def measure(case: str, servers: dict[roster.Peer, dict[str, Server]], qfuse: Qfuse | None) -> Row:
    row = Row(case)
    for peer, by_case in servers.items():
        if case in by_case:
            try:
                row.us[peer.name] = by_case[case].time(peer.request(case))
            except NoFigureError as reason:
                row.refused[peer.name] = str(reason)
    if qfuse:
        try:
            row.us[FUSED], row.us[UNFUSED] = qfuse.time(case)
        except NoFigureError as reason:
            row.refused[FUSED] = str(reason)
    return row


def is_complete(rows: list[Row]) -> bool:
    refusers = {name for row in rows for name in row.refused}
    return FUSED not in refusers and refusers <= {name for row in rows for name in row.us}


def run_elementwise(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        if arguments.peers is not None:
            raise ValueError("--peers: the elementwise suite runs all of its peers")
        problems = elementwise_cases.read(ROOT / "benches/elementwise.txt", arguments.smoke)
        results = Results(arguments.suite, describe_machine(), elementwise.PEERS)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    for rows in elementwise.measure(problems, choose_qfuse(arguments), arguments.timeout):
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
        peers = choose_peers(roster.suites(arguments.cutlass)[arguments.suite], arguments.peers)
        results = Results(arguments.suite, describe_machine(), [peer.name for peer in peers])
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
            with ThreadPoolExecutor(roster.COMPILING_PROCESSES) as pool:
                list(pool.map(qfuse.compile_ahead, cases))
        for server in started:
            server.wait_until_ready()
        for number, case in enumerate(cases, start=1):
            row = measure(case, servers, qfuse)
            figures = ", ".join(f"{name} {us:.1f}" for name, us in row.us.items())
            print(f"[{number}/{len(cases)}] {results.label(row)}: {figures}", file=sys.stderr)
            results.rows.append(row)
            if arguments.json:
                results.save(arguments.json)

    print(results.markdown())
    return 0 if is_complete(results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
