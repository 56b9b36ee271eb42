"""Trains and quantizes the network that `qfuse demo` carries, and rewrites it in assets/."""

from pathlib import Path

import numpy as np

from modelling import digits, ort
from modelling.network import logits_as_written

ASSETS = Path(__file__).resolve().parent.parent / "assets"


def main() -> None:
    model = ASSETS / "digits.onnx"
    ort.write_qdq(digits.train(), model)
    _, held_out = digits.split()
    logits = logits_as_written(model, held_out.images)
    np.savez_compressed(
        ASSETS / "digits_held_out.npz", image=held_out.images, label=held_out.labels, logits=logits
    )
    right = np.count_nonzero(logits.argmax(axis=1) == held_out.labels)
    print(f"{model}: {model.stat().st_size} bytes, {right} of {len(logits)} held-out digits right")


if __name__ == "__main__":
    main()
