"""Times a PT2E model through `torch.compile`, with qfuse's back end beside Inductor.

On a GPU the peer runs the float model in fp16, and both sides replay a CUDA graph. On the processor
the peer runs the same quantized model. Weights are random, and tensors are channels-last.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import timm
import torch
import torch._inductor.config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from method import await_turn

ROUNDS, CALLS = 9, 10
IMAGE = (3, 224, 224)


def float_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    # timm starts the last norm of a residual block at zero, which would hide that block's errors.
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1)
    return model


def quantize(model: torch.nn.Module) -> torch.nn.Module:
    """Calibrates on two images on the processor. The result takes any batch."""
    images, shapes = torch.randn(2, *IMAGE), [{0: torch.export.Dim.AUTO}]
    config = x86.get_default_x86_inductor_quantization_config()
    exported = torch.export.export(model, (images,), dynamic_shapes=shapes, strict=True).module()
    observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    observed(images)
    return convert_pt2e(observed)


def warmed(model: torch.nn.Module, images: torch.Tensor) -> Callable[[], object]:
    for _ in range(3):
        model(images)
    if not images.is_cuda:
        return lambda: model(images)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(images)
    # The graph reads the model's weights and the images, so the result keeps them alive.
    return lambda: (graph.replay(), model, images)


def seconds(call: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / CALLS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", help="a name that timm knows")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True
    placement = {"device": options.device, "memory_format": torch.channels_last}
    images = torch.randn(options.batch, *IMAGE).to(**placement)
    quantized = quantize(float_model(options.model)).to(**placement)

    expected = quantized(images)

    def checked(name: str, model: torch.nn.Module) -> Callable[[], object]:
        error = (model(images) - expected).norm() / expected.norm()
        print(f"{name}: relative error {error:.4f} against the uncompiled model", flush=True)
        return warmed(model, images)

    own, on_gpu = torch.compile(quantized, backend="qfuse"), options.device == "cuda"
    model = float_model(options.model).to(dtype=torch.half, **placement) if on_gpu else quantized
    peer = torch.compile(copy.deepcopy(model), options={"freezing": True})
    # cuDNN's choices of algorithms end with this thread, so the timed run chooses on an idle GPU.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.no_grad()(peer), images.half() if on_gpu else images).result()
    own(images)
    await_turn()

    calls = {"qfuse": checked("qfuse", own)}
    if on_gpu:
        calls["Inductor, fp16"] = warmed(peer, images.half())
    else:
        calls["Inductor, int8"] = checked("Inductor", peer)
    rounds = [[seconds(call, options.device) for call in calls.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(calls, medians, strict=True):
        print(f"{name}: {median * 1e3:.3f} ms")
    print(f"ratio: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
