"""The commands behind each section of docs/performance.md, in the order in which they are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sections

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"

# The arguments that make each model. MiniLM is a download, which docs/performance.md names.
MODELS = {
    "resnet50": "scripts/make_model.py resnet50 --random-weights",
    "bert-base-static": "scripts/make_model.py bert-base --random-weights",
} | {f"zoo/{name}": f"scripts/make_zoo.py {name}" for name in ("mobilenetv2", "detector", "unet")}


@dataclass(frozen=True)
class Suite:
    """`warm_up` fills caches beside the other suites, and `pausing` compiles beside them too.

    In the suite's turn `commands` run, and then `pausing` goes on. `render` is given the path that
    `{output}` stands for, and what they printed lies beside it as a .txt file.
    """

    render: Callable[[Path], str]
    models: tuple[str, ...] = ()
    warm_up: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    pausing: str | None = None


def _script(name: str) -> str:
    return f"{{python}} scripts/peers/{name}.py"


def _run(arguments: str) -> str:
    return f"{_script('run')} {arguments} --qfuse {{programs}}/qfuse --json {{output}}.json"


def _twice(render: Callable[[Path], str], *commands: str, models: tuple[str, ...] = ()) -> Suite:
    """For commands that are quick once their kernels are in the cache."""
    return Suite(render, models, warm_up=commands, commands=commands)


_LAYERS = "{programs}/qfuse bench @benches/layers.txt --json --no-unfused --untuned"
_SESSION = "{programs}/session --device cuda"
_CRITERION = "--bench --noplot --nresamples 1001 --warm-up-time 0.02"
_WINNERS = "{programs}/qfuse tune @benches/winners.txt --budget 1 --again --json"
_IMAGE_MODELS = tuple(name for name in MODELS if name != "bert-base-static")
_IMAGE_FILES = " ".join(f"models/{name}.onnx" for name in _IMAGE_MODELS)

SUITES = {
    "zoo": Suite(sections.charted(PAGE.with_name("zoo.svg")), pausing=_run("zoo --float f16")),
    "resnet50": Suite(sections.peers, ("resnet50",), pausing=_run("resnet50")),
    "encoder": Suite(sections.peers, ("bert-base-static",), pausing=_run("encoder --batch 1 32")),
    "decode": Suite(sections.decoders, pausing=_run("decode")),
    "weight_only": Suite(sections.peers, pausing=_run("weight_only")),
    "operators": Suite(sections.peers, pausing=_run("operators")),
    "vulkan": Suite(sections.peers, pausing=_run("vulkan")),
    "vulkan_resnet50": Suite(
        sections.peers, ("resnet50",), pausing=_run("resnet50 --device vulkan --batch 32")
    ),
    "vulkan_layers": _twice(
        sections.vulkan_layers,
        f"{_LAYERS} --device vulkan",
        f"{_LAYERS} --device cuda --template mma",
    ),
    "layers": Suite(
        sections.charted(PAGE.with_name("layers.svg")),
        commands=("{programs}/qfuse tune --device cuda --budget 2 @benches/layers.txt",),
        pausing=_run(
            "layers --cutlass {programs}/cutlass_peer"
            " --peers CUTLASS cuBLASLt cuDNN-legacy cuDNN-graph"
        ),
    ),
    "doors": Suite(
        sections.printed,
        ("resnet50",),
        commands=(
            f"{_script('python_call')} {{programs}}/libqfuse.so --device cuda",
            f"{_script('provider_call')} models/resnet50.onnx models/minilm.onnx --device cuda",
        ),
        pausing=f"{_script('torch_compile')} resnet50 --device cuda --batch 64",
    ),
    "elementwise": Suite(sections.elementwise_operators, pausing=_run("elementwise --smoke")),
    # It reads the whole GPU's memory, so it comes after the suites that hold some while they wait.
    "sessions": Suite(
        sections.sessions,
        ("resnet50",),
        warm_up=(
            f"{_SESSION} models/minilm.onnx --parts device,recurring --requests 3",
            f"{_SESSION} models/resnet50.onnx --parts call",
        ),
        commands=(
            f"{_SESSION} models/minilm.onnx --parts device,recurring,memory",
            f"{_SESSION} models/resnet50.onnx --parts call",
        ),
    ),
    "call": _twice(
        sections.calls,
        f"{{programs}}/call {_CRITERION} --measurement-time 0.3 --output-format bencher",
    ),
    "winners": _twice(sections.winners, _WINNERS),
    "fused": _twice(
        sections.fused(PAGE.with_name("fused.svg")),
        f"{{programs}}/fused {_CRITERION} --measurement-time 0.05 ^(cuda|cpu)/",
    ),
    "processor": Suite(
        sections.printed,
        _IMAGE_MODELS,
        commands=(
            f"{_script('cpu')} --threads 1 {_IMAGE_FILES} models/minilm.onnx",
            f"{_script('cpu')} --threads 1 --batch 8 models/minilm.onnx",
        ),
    ),
}
