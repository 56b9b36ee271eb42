"""`explain`, `verify`, `bench` and `tune`, which run the `qfuse` command in a child process.

That gives Python the command's own reports, and lets Ctrl-C stop any of them at once.
"""

import html
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qfuse._devices import split_name
from qfuse._native import Error
from qfuse._types import BFLOAT16

# The command exits with 1 for a mismatch, which is a finding and not a failure.
_REPORTED = (0, 1)


class Report(dict[str, Any]):
    """What a command prints with `--json`, as a dict that prints and displays as a table."""

    def __repr__(self) -> str:
        summary, rows, notes = self._layout()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([summary, *table, *notes])

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

        summary, rows, notes = self._layout()
        table = "".join(
            f"<tr>{''.join(element('td' if index else 'th', cell) for cell in row)}</tr>"
            for index, row in enumerate(rows)
        )
        paragraphs = "".join(element("p", note) for note in notes)
        return f"{element('p', summary)}<table>{table}</table>{paragraphs}"

    def _layout(self) -> tuple[str, list[list[str]], list[str]]:
        """A summary, a table whose first row is its heading, and notes."""
        summary = ", ".join(
            f"{key}: {_cell(value)}"
            for key, value in self.items()
            if isinstance(value, str | int | float)
        )
        records = (
            [_step_record(index, step) for index, step in enumerate(self.get("steps", []))]
            or [_candidate_record(candidate) for candidate in self.get("candidates", [])]
            or self.get("mismatches", [])
        )
        heading = list(dict.fromkeys(key for record in records for key in record))
        rows = [[_cell(record.get(key, "")) for key in heading] for record in records]
        notes = [
            _cell(f"declined {each['rule']} at {each['node']}: {each['reason']}")
            for each in self.get("declined", [])
        ]
        return summary, [heading, *rows] if rows else [], notes


def _step_record(index: int, step: dict[str, Any]) -> dict[str, object]:
    return {
        "step": index,
        **({"us": step["us"]} if "us" in step else {}),
        "kernel": " + ".join([step["op"], *step["post_ops"]]),
        "result": f"{step['type']}{step['shape']}",
        "node": step["node"],
        "implementation": step["impl"],
    }


def _candidate_record(candidate: dict[str, Any]) -> dict[str, object]:
    shown = ("batch", "device", "fused", "untuned_us", "us", "samples_per_s", "error")
    return {key: candidate[key] for key in shown if key in candidate}


def _cell(value: object) -> str:
    """Escapes the control characters that a name from a model may hold."""
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def run_command(
    words: Sequence[str],
    model: str | bytes,
    inputs: Mapping[str, NDArray[Any]] | None,
    device: str,
    threads: int | None,
) -> Report:
    """Runs `qfuse WORDS` on a model, which is a path or the file's bytes."""
    kind, ordinal = split_name(device)
    environment = dict(os.environ)
    if threads is not None:
        environment["OMP_NUM_THREADS"] = str(threads)
    if ordinal:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = (
            visible.split(",")[ordinal] if visible else str(ordinal)
        )
    # `-P` keeps a `qfuse.py` in the current folder from being run.
    command = [sys.executable, "-P", "-m", "qfuse", *words, "--json", f"--device={kind}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(model) if isinstance(model, str) else Path(folder, "model.onnx")
        if isinstance(model, bytes):
            path.write_bytes(model)
        if inputs is not None:
            archive = Path(folder, "inputs.npz")
            _save(archive, inputs)
            command.append(f"--inputs={archive}")
        child = subprocess.run(
            [*command, str(path)], env=environment, capture_output=True, encoding="utf-8"
        )
    if child.returncode not in _REPORTED or not child.stdout:
        message = child.stderr.partition("error: ")[2] or child.stderr
        raise Error(message.strip() or f"qfuse {words[0]} ended with status {child.returncode}")
    report = Report(json.loads(child.stdout.splitlines()[-1]))
    if isinstance(model, bytes):
        del report["model"]
    return report


def _save(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """As `np.savez`, which cannot take an array named `file`, nor bfloat16."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array.astype(np.float32) if array.dtype == BFLOAT16 else array)
