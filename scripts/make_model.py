"""Makes a quantized ONNX model to test and time qfuse on.

Beside NAME.onnx go NAME.inputs.npz, a few real images, and NAME.expected.npz, their logits from
ONNX Runtime with its graph optimisations off. NAME is the network, then the spelling and the
options that were asked for: resnet50, resnet18-pt2e, digits-qdq-u8.

The encoders get seeded inputs, and their last hidden states are expected: bert-base-static, or
vit-2-dynamic for two layers.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from modelling import digits, encoders, imagenet, ort
from modelling.network import Network, logits_as_written, output_as_written

Writer = Callable[[Network, Path], None]


def write_pt2e(network: Network, path: Path, *, for_xpu: bool) -> None:
    from modelling import pt2e  # Only these spellings need torchao.

    (pt2e.write_xpu if for_xpu else pt2e.write_x86)(network, path)


SPELLINGS: dict[str, Writer] = {
    "qdq": ort.write_qdq,
    "operator": ort.write_operators,
    "pt2e": partial(write_pt2e, for_xpu=False),
    "pt2e-xpu": partial(write_pt2e, for_xpu=True),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=[*imagenet.CHECKPOINTS, *encoders.CHECKPOINTS, "digits"])
    parser.add_argument("--out", type=Path, default=Path("models"), help="default: %(default)s")
    parser.add_argument(
        "--random-weights", action="store_true", help="seeded weights in place of a download"
    )
    parser.add_argument("--layers", type=int, help="keep only so many of an encoder's layers")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--spelling",
        choices=[*SPELLINGS, *encoders.SPELLINGS],
        nargs="+",
        help="default: qdq, or static for an encoder, whose other spelling is dynamic",
    )
    choice.add_argument("--all", action="store_true", help="each spelling, and each option alone")
    options = parser.add_argument_group("options of the qdq spelling")
    for option in ort.Option:
        options.add_argument(
            f"--{option.flag}",
            dest="options",
            action="append_const",
            const=option,
            help=option.value,
        )
    arguments = parser.parse_args()
    is_encoder = arguments.network in encoders.CHECKPOINTS
    for spelling in arguments.spelling or []:
        if (spelling in encoders.SPELLINGS) != is_encoder:
            parser.error(f"{arguments.network} has no {spelling} spelling")
    if arguments.layers is not None and not (is_encoder and 1 <= arguments.layers <= 12):
        parser.error("--layers: an encoder has 1 to 12")
    is_qdq = not (is_encoder or arguments.all) and arguments.spelling in (None, ["qdq"])
    if arguments.options and not is_qdq:
        parser.error(f"--{arguments.options[0].flag} goes with the qdq spelling alone")
    if arguments.random_weights and arguments.network == "digits":
        parser.error("--random-weights: digits is trained here and needs no download")
    return arguments


def qdq_variant(options: list[ort.Option]) -> dict[str, Writer]:
    suffix = "".join(f"-{option.flag}" for option in ort.Option if option in options)
    return {f"-qdq{suffix}": partial(ort.write_qdq, options=options)}


def variants(arguments: argparse.Namespace) -> dict[str, Writer]:
    """The writer of each file to make, by the suffix of its name."""
    if arguments.options:
        return qdq_variant(arguments.options)
    if not (arguments.all or arguments.spelling):
        return {"": ort.write_qdq}
    writers = {f"-{spelling}": SPELLINGS[spelling] for spelling in arguments.spelling or SPELLINGS}
    if arguments.all:
        for option in ort.Option:
            writers |= qdq_variant([option])
    return writers


def make(network: Network, write: Writer, model: Path) -> None:
    write(network, model)
    logits = logits_as_written(model, network.samples)
    np.savez(model.with_suffix(".inputs.npz"), image=network.samples)
    np.savez(model.with_suffix(".expected.npz"), logits=logits)
    unquantized = network.module(torch.from_numpy(network.samples)).detach().numpy()
    error = np.linalg.norm(logits - unquantized) / np.linalg.norm(unquantized)
    print(f"{model}: classes {logits.argmax(axis=1)}, {error:.1%} from the float network's logits")


def make_encoders(arguments: argparse.Namespace) -> None:
    name, layers = arguments.network, arguments.layers
    encoder = encoders.load(name, pretrained=not arguments.random_weights, layers=layers)
    spellings = list(encoders.SPELLINGS) if arguments.all else arguments.spelling or ["static"]
    stem = arguments.out / (name.replace("base", str(layers)) if layers else name)
    for model in encoders.write(encoder, spellings, stem):
        states = output_as_written(model, encoder.samples)
        np.savez(model.with_suffix(".inputs.npz"), allow_pickle=False, **encoder.samples)
        np.savez(model.with_suffix(".expected.npz"), last_hidden_state=states)
        print(f"{model}: hidden states {states.shape}")


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.network in encoders.CHECKPOINTS:
        make_encoders(arguments)
        return
    if arguments.network == "digits":
        network = digits.train()
    else:
        network = imagenet.load(arguments.network, pretrained=not arguments.random_weights)
    for suffix, write in variants(arguments).items():
        make(network, write, arguments.out / f"{arguments.network}{suffix}.onnx")


if __name__ == "__main__":
    main()
