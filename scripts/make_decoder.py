"""Writes a Llama-shaped decoder with 4-bit weights, which are seeded unless --trained is given."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelling.decoders import SHAPES, Array, Writer

FLOATS = {"f32": np.float32, "f16": np.float16}


def trained_weights(source: str) -> dict[str, Array]:
    import transformers  # Seeded weights do without it.

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("name", choices=SHAPES)
    add("out", type=Path, metavar="OUT.onnx")
    add("--float", choices=FLOATS, default="f32", help="the type of activations, scales and cache")
    add("--layers", type=int, help="keep only the first so many")
    add("--trained", metavar="MODEL", help="a folder or a Hugging Face name, with plain RoPE")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.name]
    shape = replace(shape, layers=arguments.layers or shape.layers)
    trained = trained_weights(arguments.trained) if arguments.trained else None
    model = Writer(shape, FLOATS[arguments.float], trained).write()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    partial = arguments.out.with_suffix(".partial")
    partial.write_bytes(model.SerializeToString())
    partial.replace(arguments.out)


if __name__ == "__main__":
    main()
