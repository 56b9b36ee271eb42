"""ncnn's int8 convolution on Vulkan, as a peer of run.py that answers as worker.py does.

ncnn times whole networks only. A layer's time is therefore the slope between two chains of it,
which leaves out the copies and the submission. Its tensors stay in the cache, and qfuse's do not.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ncnn
import numpy as np

import layers
from method import TIMED_REPLAYS, WARM_REPLAYS

SHORT, LONG = 4, 68
# What precedes 8-bit weights in a model's file.
INT8_TAG = np.uint32(0x000D4B38)


def write_chain(layer: layers.Layer, count: int, folder: Path) -> None:
    """Each layer but the last requantizes its result, so the chain stays in int8."""
    shape, random = layer.shape, np.random.default_rng(0)
    weights = random.integers(-127, 128, shape.weights, np.int8)
    ones = np.ones(shape.outputs, np.float32)
    lines = ["7767517", f"{count + 1} {count + 1}", "Input input 0 1 x0"]
    with (folder / "bin").open("wb") as constants:
        for index in range(count):
            requantizes = index + 1 < count
            lines.append(
                f"Convolution conv{index} 1 1 x{index} x{index + 1} 0={shape.outputs} "
                f"1={shape.kernel} 4={shape.padding} 5=1 6={weights.size} "
                f"8={102 if requantizes else 2} 9={int(layer.relu)}"
            )
            bias, weight_scales, activation_scales = ones, 1000 * ones, ones[: 1 + requantizes]
            for array in (INT8_TAG, weights, bias, weight_scales, activation_scales):
                constants.write(array.tobytes())
    (folder / "param").write_text("\n".join([*lines, ""]), encoding="ascii")


def chain_us(layer: layers.Layer, count: int) -> float:
    image = np.random.default_rng(0).uniform(-127, 127, layer.shape.source[1:]).astype(np.float32)
    with ncnn.Net() as net, tempfile.TemporaryDirectory() as folder:
        net.opt.use_vulkan_compute = True
        write_chain(layer, count, Path(folder))
        if net.load_param(f"{folder}/param") or net.load_model(f"{folder}/bin"):
            raise ValueError("ncnn does not load the layer")
        samples = []
        for _ in range(WARM_REPLAYS + TIMED_REPLAYS):
            with net.create_extractor() as extractor:
                extractor.input("x0", ncnn.Mat(image))
                start = time.perf_counter()
                status, _ = extractor.extract(f"x{count}")
                samples.append((time.perf_counter() - start) * 1e6)
            if status:
                raise ValueError(f"ncnn fails with status {status}")
    return statistics.median(samples[WARM_REPLAYS:])


def layer_us(problem: str) -> float:
    layer = layers.parse(problem)
    shape = layer.shape
    if layer.add or shape.source != shape.result or (shape.batch, shape.groups) != (1, 1):
        raise ValueError("a chain needs one image, no residual and a result of the source's shape")
    if not ncnn.get_gpu_count():
        raise ValueError("ncnn finds no Vulkan device")
    return (chain_us(layer, LONG) - chain_us(layer, SHORT)) / (LONG - SHORT)


def main() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            print(json.dumps({"us": layer_us(line.strip())}), flush=True)
        except ValueError as error:
            print(json.dumps({"refused": str(error)}), flush=True)


if __name__ == "__main__":
    main()
