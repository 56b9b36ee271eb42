"""The peers of each suite, and how each one is started and asked."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import layers
import operators
from method import rotation
from servers import Server

WORKER = Path(__file__).with_name("worker.py")

CORES = len(os.sched_getaffinity(0))
# Three peers and qfuse compile at once, and each takes an equal share of the cores.
COMPILING_PROCESSES = max(1, CORES // 4)


def _any_case(_: str) -> bool:
    return True


def _is_gemm(problem: str) -> bool:
    return layers.parse(problem).shape.is_gemm


def _is_conv(problem: str) -> bool:
    return layers.parse(problem).op == "conv"


def _has_blocks_of_4_bits(problem: str) -> bool:
    operator = operators.parse(problem)
    return operator.weight_bits == 4 and operator.block > 0


def _is_memory_bound(problem: str) -> bool:
    return operators.parse(problem).is_memory_bound


def _is_dense_conv(problem: str) -> bool:
    return operators.parse(problem).op == "conv" and not _is_memory_bound(problem)


def _is_one_of(*ops: str) -> Callable[[str], bool]:
    return lambda problem: operators.parse(problem).op in ops


@dataclass(frozen=True)
class PythonPeer:
    """A function that worker.py times. One that `compiles` does so ahead, in `processes`."""

    name: str
    function: str
    takes: Callable[[str], bool] = _any_case
    compiles: bool = False
    needs: str = "torch"
    processes: int = COMPILING_PROCESSES

    def missing(self) -> str | None:
        return None if importlib.util.find_spec(self.needs) else f"no module named {self.needs}"

    def start(self, cases: list[str], timeout: float) -> dict[str, Server]:
        """The server that answers for each case."""
        count = min(len(cases), self.processes if self.compiles else 1)
        servers: dict[str, Server] = {}
        for share in (cases[first::count] for first in range(count)):
            command = [sys.executable, str(WORKER), self.function]
            servers |= dict.fromkeys(
                share, Server(command, timeout, share if self.compiles else ())
            )
        return servers

    def request(self, case: str) -> str:
        return case


@dataclass(frozen=True)
class CutlassPeer:
    """The program built from cutlass_peer.cu."""

    program: Path | None
    name: str = "CUTLASS"

    def takes(self, case: str) -> bool:
        return _is_gemm(case)

    def missing(self) -> str | None:
        return None if self.program else "no --cutlass program"

    def start(self, cases: list[str], timeout: float) -> dict[str, Server]:
        return dict.fromkeys(cases, Server([str(self.program)], timeout)) if cases else {}

    def request(self, case: str) -> str:
        layer = layers.parse(case)
        fields = (*layer.shape.mkn, layer.result_type, int(layer.add), *rotation(layer.traffic))
        return " ".join(map(str, fields))


@dataclass(frozen=True)
class NcnnPeer(PythonPeer):
    """It runs on Vulkan, so it times itself and not through worker.py."""

    def start(self, cases: list[str], timeout: float) -> dict[str, Server]:
        script = WORKER.with_name(self.function)
        return dict.fromkeys(cases, Server([sys.executable, str(script)], timeout))


Peer = PythonPeer | CutlassPeer


def suites(cutlass: Path | None = None) -> dict[str, list[Peer]]:
    return {
        "layers": [
            PythonPeer("cuBLASLt", "torch_gemm:cublaslt", _is_gemm),
            PythonPeer("Inductor", "torch_gemm:inductor", _is_gemm, compiles=True),
            PythonPeer("Triton", "triton_gemm:fused", _is_gemm, compiles=True, needs="triton"),
            PythonPeer("cuDNN-legacy", "cudnn_legacy:convolution", _is_conv),
            PythonPeer(
                "cuDNN-graph", "cudnn_graph:convolution", _is_conv, compiles=True, needs="cudnn"
            ),
            CutlassPeer(cutlass),
        ],
        "operators": [
            PythonPeer(
                "FlashAttention", "torch_operators:flash_attention", _is_one_of("attention")
            ),
            PythonPeer(
                "cuDNN-attention", "torch_operators:cudnn_attention", _is_one_of("attention")
            ),
            PythonPeer("cuBLAS-fp16", "torch_operators:linear", _is_one_of("linear")),
            PythonPeer("cuDNN-fp16", "torch_operators:convolution", _is_dense_conv),
            PythonPeer("copy", "torch_operators:copy", _is_memory_bound),
        ],
        "weight_only": [
            PythonPeer(
                "Humming",
                "weight_only:humming",
                compiles=True,
                needs="humming",
                processes=CORES,
            ),
            PythonPeer("tinygemm", "weight_only:tinygemm", _has_blocks_of_4_bits),
        ],
        "vulkan": [NcnnPeer("ncnn", "ncnn_conv.py", needs="ncnn")],
        "zoo": [
            PythonPeer(
                "Inductor-fp16", "torch_zoo:inductor", compiles=True, needs="timm", processes=CORES
            )
        ],
        "decode": [PythonPeer("Inductor-fp16", "torch_decode:inductor", compiles=True)],
        # A network picks its algorithms by timing them on its first run, which needs an idle GPU.
        "resnet50": [PythonPeer("cuDNN-fp16", "networks:resnet50", needs="torchvision")],
        "encoder": [PythonPeer("Inductor-fp16", "networks:encoder", needs="torchvision")],
        "mobilenetv2": [PythonPeer("Inductor-fp16", "networks:mobilenetv2", needs="torchvision")],
    }
