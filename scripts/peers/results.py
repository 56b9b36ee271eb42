"""One run's figures, as JSON and as a Markdown table."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import layers

FUSED = "qfuse"
UNFUSED = "qfuse unfused"
UNTUNED = "qfuse untuned"
LARGEST_COSTS = 5

# A peer that is slower than this has left its fast path, and a ratio to it says nothing.
PATHOLOGICAL_RATIO = 8


def table(headings: list[str], rows: Iterable[list[str]], text_columns: int = 1) -> str:
    """A Markdown table whose later columns hold numbers."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(headings))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headings, rule, *rows])


class Step(NamedTuple):
    """One kernel of a model, timed alone. Its kind is its op and its template."""

    kind: str
    problem: str
    us: float


@dataclass
class Row:
    """A problem or a batch size: microseconds by column, and why a column that tried has none."""

    case: str
    us: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def best(self, columns: Iterable[str]) -> str | None:
        return min(
            (name for name in columns if name in self.us), key=self.us.__getitem__, default=None
        )

    def speedup(self, columns: Iterable[str]) -> float | None:
        """How many times as fast qfuse is as the best of `columns`, where both have figures."""
        best = self.best(columns)
        return self.us[best] / self.us[FUSED] if best and FUSED in self.us else None

    def largest_costs(self) -> str:
        """The kinds of step that take most of a model's time, with their shares."""
        shares = defaultdict[str, float](float)
        total = sum(us for _, _, us in self.steps)
        for kind, _, us in self.steps:
            shares[kind] += us / total
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:LARGEST_COSTS]
        return ", ".join(f"{kind} {shares[kind]:.0%}" for kind in largest)


@dataclass
class Results:
    suite: str
    machine: str
    peers: list[str]
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text(encoding="utf-8"))
        return cls(**saved | {"rows": [Row(**row) for row in saved["rows"]]})

    def label(self, row: Row) -> str:
        return f"{self.suite}, batch {row.case}" if row.case.isdigit() else row.case

    def speedups(self, columns: list[str]) -> list[float]:
        return [speedup for row in self.rows if (speedup := row.speedup(columns))]

    def markdown(self) -> str:
        rows = [self._cells(row) for row in self.rows]
        paragraphs = [
            [f"Microseconds on {self.machine}. The best peer is in bold."],
            table(list(rows[0]), (list(row.values()) for row in rows)).splitlines(),
            self._means(),
            [
                f"- {name} has no figure for `{self.label(row)}`: {reason}"
                for row in self.rows
                for name, reason in row.refused.items()
            ],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def summary(self) -> str:
        """The table for the manual: each case beside its best peer."""
        others = [name for name in (UNTUNED, UNFUSED) if any(name in row.us for row in self.rows)]
        cells, ratios = list[list[str]](), list[float]()
        for row in self.rows:
            best, ratio = row.best(self.peers) or "", row.speedup(self.peers)
            peer, own, *rest = (_time(row.us.get(name)) for name in (best, FUSED, *others))
            shown = ""
            if ratio and ratio < PATHOLOGICAL_RATIO:
                ratios.append(ratio)
                shown = f"**{ratio:.2f}**"
            cells.append([f"`{self.label(row)}`", best, peer, own, shown, *rest])
        caption = f"On {self.machine}."
        if len(ratios) > 1:
            mean, lowest = geometric_mean(ratios), min(ratios)
            caption += f" The ratios' geometric mean is {mean:.2f}, and the lowest is {lowest:.2f}."
        if UNTUNED in others:
            slowdown = geometric_mean(row.us[UNTUNED] / row.us[FUSED] for row in self.rows)
            caption += f" Untuned, qfuse takes {slowdown:.2f} times as long."
        headings = ["Case", "Best peer", "Its time", FUSED, "Ratio", *others]
        return f"{table(headings, cells, text_columns=2)}\n{caption}\n"

    def _cells(self, row: Row) -> dict[str, str]:
        """The row's text under each heading."""
        has_qfuse = FUSED in row.us or FUSED in row.refused
        cells = {"Case": f"`{self.label(row)}`"}
        others = [name for name in (UNFUSED, UNTUNED) if any(name in each.us for each in self.rows)]
        ours = [*others, FUSED]
        for name in [*self.peers, *ours] if has_qfuse else self.peers:
            cells[name] = _number(row.us.get(name), ".1f")
        if best := row.best(self.peers):
            cells[best] = f"**{cells[best]}**"
        if has_qfuse:
            cells["best peer / qfuse"] = _number(row.speedup(self.peers), ".2f")
        if self.suite == "layers":
            cells["H100 limit"] = f"{layers.parse(row.case).h100_limit_us:.1f}"
        elif self.suite in ("zoo", "decode") and has_qfuse:
            headings = dict.fromkeys(heading for each in self.rows for heading in each.notes)
            cells |= {heading: row.notes.get(heading, "") for heading in headings}
            cells |= {"Kernels": str(len(row.steps)), "Largest costs": row.largest_costs()}
        elif row.case.isdigit():
            for name in [*self.peers, FUSED] if has_qfuse else self.peers:
                rate = int(row.case) * 1e6 / row.us[name] if name in row.us else None
                cells[f"{name}, images/s"] = _number(rate, ",.0f")
        return cells

    def _means(self) -> list[str]:
        rivals = {name: [name] for name in [*self.peers, UNFUSED]}
        if len(self.peers) > 1:
            rivals = {"the best peer for each case": self.peers} | rivals
        lines = [
            f"| {rival} | {len(speedups)} of {len(self.rows)} "
            f"| {geometric_mean(speedups):.2f} | {min(speedups):.2f} |"
            for rival, columns in rivals.items()
            if (speedups := self.speedups(columns))
        ]
        heading = [
            "| qfuse's speed over | Cases | Geometric mean | Lowest |",
            "|---|---:|---:|---:|",
        ]
        return heading + lines if lines else []


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _time(us: float | None) -> str:
    return _number(us, ",.0f" if us and us >= 100 else ".1f")
