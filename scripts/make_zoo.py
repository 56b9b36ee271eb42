"""Exports and quantizes networks of the zoo, side by side. A model that is there already is kept.

Beside NAME.onnx go NAME.inputs.npz, a seeded batch, and NAME.expected.npz, the result from ONNX
Runtime with its graph optimisations off (`output`) and on (`optimised`).
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quant_pre_process, quantize_dynamic, quantize_static

from modelling import zoo
from modelling.encoders import Feed, OneBatch
from modelling.network import BATCH, output_as_written
from modelling.ort import OPSET


def quantize(exported: Path, path: Path, scheme: zoo.Scheme, sample: Feed) -> None:
    if scheme is zoo.Scheme.DYNAMIC:
        quantize_dynamic(exported, path, per_channel=True, op_types_to_quantize=["MatMul"])
        return
    products = ["Conv", "MatMul", "Gemm"]
    quantize_static(
        exported,
        path,
        OneBatch(sample),
        per_channel=True,
        op_types_to_quantize=products if scheme is zoo.Scheme.STATIC_PRODUCTS else None,
        extra_options={"MatMulConstBOnly": True},
    )


@torch.no_grad()
def make(name: str, layers: int | None, model: Path) -> None:
    module, inputs = zoo.load(name, layers)
    sample = {key: value.numpy() for key, value in inputs.items()}
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        exported, prepared, quantized = (Path(folder) / f"{stage}.onnx" for stage in range(3))
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            exported,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={key: {0: BATCH} for key in inputs},
            opset_version=OPSET,
            dynamo=False,
        )
        quant_pre_process(exported, prepared, skip_symbolic_shape=True)
        quantize(prepared, quantized, zoo.member(name).scheme, sample)
        np.savez(model.with_suffix(".inputs.npz"), allow_pickle=False, **sample)
        np.savez(
            model.with_suffix(".expected.npz"),
            output=output_as_written(quantized, sample),
            optimised=onnxruntime.InferenceSession(quantized).run(None, sample)[0],
        )
        quantized.rename(model)  # Last, so that a model that exists is complete.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = f"{', '.join(zoo.MEMBERS)}, or one of timm's or torchvision's"
    parser.add_argument("names", nargs="+", metavar="NAME", help=known)
    parser.add_argument("--out", type=Path, default=Path("models/zoo"), help="default: %(default)s")
    parser.add_argument("--layers", type=int, help="of a transformer, or of each of its stages")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    models = {name: arguments.out / f"{name}.onnx" for name in arguments.names}
    missing = [name for name, model in models.items() if not model.exists()]
    if len(missing) < 2:
        for name in missing:
            make(name, arguments.layers, models[name])
        return 0

    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(missing))))
    with ProcessPoolExecutor(
        min(cores, len(missing)), multiprocessing.get_context("spawn")
    ) as pool:
        jobs = {name: pool.submit(make, name, arguments.layers, models[name]) for name in missing}
        for name, job in jobs.items():
            print(f"{name}: {job.exception() or models[name]}", file=sys.stderr)
    return int(any(job.exception() for job in jobs.values()))


if __name__ == "__main__":
    sys.exit(main())
