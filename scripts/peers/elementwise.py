"""The elementwise suite: each operator beside PyTorch eager, Inductor and a copy of its bytes."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from statistics import geometric_mean

import elementwise_cases as cases
from method import await_turn
from product import Qfuse
from results import FUSED, Results, Row, table
from roster import CORES, WORKER
from servers import NoFigureError, Server

EAGER, INDUCTOR, COPY = "eager", "Inductor", "copy"
APART = "linear, then gate"
PEERS = [EAGER, INDUCTOR]

# The ratios, and the columns whose best time each divides by qfuse's.
RATIOS = {"best peer / qfuse": PEERS, "eager / qfuse": [EAGER], "copy / qfuse": [COPY]}

Timer = Callable[[str], float]


def _server(peer: str, timeout: float, ahead: Iterable[str] = ()) -> Server:
    return Server([sys.executable, str(WORKER), f"torch_elementwise:{peer}"], timeout, list(ahead))


def _compilers(problems: list[str], timeout: float) -> dict[str, Server]:
    """Inductor's worker for each problem. Each kernel is compiled once, and in one of them."""
    examples = {cases.parse(problem).kernel: problem for problem in reversed(problems)}
    kernels = list(examples)
    count = min(len(kernels), max(1, CORES * 3 // 4))
    servers: dict[tuple[str, str, int], Server] = {}
    for share in (kernels[first::count] for first in range(count)):
        servers |= dict.fromkeys(
            share, _server("inductor", timeout, map(examples.__getitem__, share))
        )
    return {problem: servers[cases.parse(problem).kernel] for problem in problems}


def _compile_qfuse(qfuse: Qfuse, problems: list[str]) -> None:
    """Fills the kernel cache, with one size of each kernel."""
    examples = {
        problem if cases.apart(problem) else cases.parse(problem).kernel: problem
        for problem in reversed(problems)
    }
    wanted = [each for problem in examples.values() for each in (problem, *cases.apart(problem))]
    count = max(1, CORES // 4)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(qfuse.time_fused, (wanted[first::count] for first in range(count))))


def _add_qfuse(rows: list[Row], qfuse: Qfuse) -> None:
    times = qfuse.time_fused([each for row in rows for each in (row.case, *cases.apart(row.case))])
    for row in rows:
        for column, kernels in {FUSED: [row.case], APART: cases.apart(row.case)}.items():
            if reasons := [time for each in kernels if isinstance(time := times[each], str)]:
                row.refused[column] = reasons[0]
            elif kernels:
                row.us[column] = sum(float(times[each]) for each in kernels)


def measure(problems: list[str], qfuse: Qfuse | None, timeout: float) -> Iterator[list[Row]]:
    """The rows of each type in turn. qfuse times them all in one process, which starts once."""
    plain = [problem for problem in problems if not cases.apart(problem)]
    with contextlib.ExitStack() as cleanup:
        compilers = _compilers(plain, timeout)
        eager, copier = _server("eager", timeout), _server("copy", timeout)
        started = {eager, copier, *compilers.values()}
        for server in started:
            cleanup.callback(server.close)
        if qfuse:
            _compile_qfuse(qfuse, problems)
        for server in started:
            server.wait_until_ready()
        await_turn()

        time_copy: Timer = cache(copier.time)
        for _, group in groupby(problems, key=lambda problem: problem.split()[2]):
            rows = [Row(problem) for problem in group]
            for row in (row for row in rows if row.case in compilers):
                requests: list[tuple[str, Timer, str]] = [
                    (EAGER, eager.time, row.case),
                    (INDUCTOR, compilers[row.case].time, row.case),
                    (COPY, time_copy, str(cases.parse(row.case).traffic)),
                ]
                for column, time, request in requests:
                    try:
                        row.us[column] = time(request)
                    except NoFigureError as reason:
                        row.refused[column] = str(reason)
            if qfuse:
                _add_qfuse(rows, qfuse)
            yield rows


def _table(headings: list[str], rows: Iterable[list[str]]) -> list[str]:
    """The lines of a table, or none if it has no rows."""
    lines = table(headings, rows).splitlines()
    return lines if len(lines) > 2 else []


def _figures(row: Row, columns: list[str], ratios: Iterable[list[str]]) -> list[str]:
    times = [f"{row.us[name]:.1f}" if name in row.us else "" for name in columns]
    return times + [f"{ratio:.2f}" if (ratio := row.speedup(each)) else "" for each in ratios]


def _summary(rows: list[Row], columns: list[str]) -> str:
    ratios = [ratio for row in rows if (ratio := row.speedup(columns))]
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def summary(results: Results) -> str:
    """The table for the manual: qfuse's speed over each peer, and over a gate's two kernels."""
    rivals = {"The faster of eager and Inductor": PEERS, "Eager": [EAGER], "A copy": [COPY]}
    rivals["A linear layer and then its gate"] = [APART]
    rows = [[name, _summary(results.rows, columns)] for name, columns in rivals.items()]
    headings = ["qfuse's speed over", "Geometric mean (lowest)"]
    return f"{table(headings, rows)}\nOn {results.machine}, over {len(results.rows)} cases.\n"


def markdown(results: Results) -> str:
    gated = [row for row in results.rows if cases.apart(row.case)]
    plain = [(cases.parse(row.case), row) for row in results.rows if not cases.apart(row.case)]
    by_op: dict[str, list[Row]] = {}
    for case, row in plain:
        by_op.setdefault(case.op, []).append(row)

    columns = [*PEERS, COPY, FUSED]
    paragraphs = [
        [f"Microseconds on {results.machine}. The copy moves as many bytes as the operator must."],
        _table(
            ["Case", *columns, *RATIOS, "qfuse, GB/s"],
            (
                [
                    f"`{case.label}`",
                    *_figures(row, columns, RATIOS.values()),
                    f"{case.traffic / row.us[FUSED] / 1e3:.0f}" if FUSED in row.us else "",
                ]
                for case, row in plain
            ),
        ),
        _table(
            ["Geometric mean (lowest)", "Cases", *RATIOS],
            (
                [f"`{op}`", str(len(rows)), *(_summary(rows, each) for each in RATIOS.values())]
                for op, rows in by_op.items()
            ),
        ),
        _table(
            ["Case", APART, FUSED, "ratio"],
            ([f"`{row.case}`", *_figures(row, [APART, FUSED], [[APART]])] for row in gated),
        ),
        [
            f"- {name} has no figure for `{row.case}`: {reason}"
            for row in results.rows
            for name, reason in row.refused.items()
        ],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
