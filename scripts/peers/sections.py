"""Turns what a suite measured into the text of its section in docs/performance.md.

Each function is given the suite's path without a suffix.
"""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import elementwise
from results import Results, table


def _text(output: Path) -> str:
    return output.with_suffix(".txt").read_text(encoding="utf-8")


def _objects(output: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _text(output).splitlines()]


def printed(output: Path) -> str:
    return f"```text\n{_text(output)}```\n"


def peers(output: Path) -> str:
    return Results.load(output.with_suffix(".json")).summary()


def charted(svg: Path) -> Callable[[Path], str]:
    def render(output: Path) -> str:
        import chart  # Only the charts need matplotlib.

        chart.save(Results.load(output.with_suffix(".json")), svg)
        return peers(output)

    return render


def fused(svg: Path) -> Callable[[Path], str]:
    def render(output: Path) -> str:
        script = Path(__file__).resolve().parents[1] / "chart_fused.py"
        subprocess.run([sys.executable, script, svg, "--results", output], check=True)
        return f"![Each fused form's speed over its unfused sequence]({svg.name})\n"

    return render


def decoders(output: Path) -> str:
    rows = Results.load(output.with_suffix(".json")).rows
    rates = " and ".join(row.notes["Weights, GB/s"] for row in rows)
    return f"{peers(output)}The weights are read at {rates} GB/s.\n"


def elementwise_operators(output: Path) -> str:
    return elementwise.summary(Results.load(output.with_suffix(".json")))


def vulkan_layers(output: Path) -> str:
    times = {(each["device"], each["problem"]): each["fused_us"] for each in _objects(output)}
    ratios = [times["cuda", case] / us for (device, case), us in times.items() if device != "cuda"]
    return (
        "Untuned, the layer set's speed over the CUDA `mma` template has a geometric mean of "
        f"**{geometric_mean(ratios):.2f}**, and its lowest is {min(ratios):.2f}.\n"
    )


def sessions(output: Path) -> str:
    lines = _objects(output)
    parts = {line["part"]: line["results"] for line in lines}
    call, new, memory = parts["call"], parts["device"]["later_new_shapes"], parts["memory"]
    rows = [
        ("ResNet-50 at batch 1, a call and a wait from C", call["call_us"], call["captured_us"])
    ]
    rows += [
        ("MiniLM, {} x {} tokens again and again".format(*each["shape"]), *times)
        for each in parts["recurring"]
        for times in [(each["device"]["session_us"], each["device"]["plan_us"])]
    ]
    cells = [
        [name, f"{own:.0f}", f"{best:.0f}", f"**{own / best:.2f}**"] for name, own, best in rows
    ]

    def span(name: str) -> str:
        ends = dict.fromkeys(f"{end(memory[name]):.0f}" for end in (min, max))
        return f"{' to '.join(ends)} MiB"

    return (
        f"{table(['Request', 'Time', 'A captured plan', 'Ratio'], cells)}\n"
        f"On {lines[0]['device']}. MiniLM's {new['count']} new shapes take {new['median_us']:,.0f} "
        f"at the median, and {new['max_us']:,.0f} at worst. Over {memory['shapes']:,} shapes, the "
        f"process holds {span('host_mib')}, and the GPU {span('gpu_mib')}.\n"
    )


def calls(output: Path) -> str:
    found = re.findall(r"test (.+?) \.\.\. bench: +([\d,]+) ns", _text(output))
    rows = [[f"`{name}`", f"{int(ns.replace(',', '')) / 1e3:.2f}"] for name, ns in found]
    return table(["Call", "Host time"], rows)


def winners(output: Path) -> str:
    def cells(report: dict[str, Any]) -> list[str]:
        timed = {(c["device"], c["fused"]): c for c in report["candidates"] if "us" in c}
        selected, problem = report["candidates"][report["selected"]], report["problem"]
        figures = [
            f"{timed[device, is_fused][key]:.1f}" if (device, is_fused) in timed else ""
            for device in ("cuda", "cpu")
            for is_fused, key in ((True, "us"), (False, "us"), (True, "transfer_us"))
        ]
        repeated = re.sub(r"(\S+?\+relu)(\+\1)+", r"\1+...", problem)
        return [f"`{repeated}`", *figures, selected["device"]]

    kinds = [f"{on} {kind}" for on in ("GPU", "CPU") for kind in ("fused", "unfused", "copies")]
    return table(["Problem", *kinds, "Selected"], map(cells, _objects(output)))
