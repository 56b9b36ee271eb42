"""Checks the example `generate` against ONNX Runtime on the processor, and times both.

ONNX Runtime appends in place too: each past and its present share one buffer. The two take turns,
and each figure is the best of its rounds' medians. The exit status is 1 unless the tokens are the
same, or first differ at a near tie.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

import numpy as np
import onnxruntime
from numpy.typing import NDArray

ROUNDS = 3
NEAR_TIE = 1e-3
FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def greedy(
    session: onnxruntime.InferenceSession, prompt: list[int], count: int
) -> tuple[list[NDArray[np.float32]], float]:
    """The logits from which each token was chosen, and the tokens a second."""
    binding, tokens, logits, times = session.io_binding(), list(prompt), [], []
    buffers = []  # The binding does not keep them alive.
    binding.bind_output("logits")
    for past in session.get_inputs():
        if past.name.startswith("past_key_values."):
            _, heads, _, size = past.shape
            zeros = np.zeros((1, heads, len(prompt) + count, size), FLOATS[past.type])
            buffer = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
            binding.bind_ortvalue_input(past.name, buffer)
            binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), buffer)
            buffers.append(buffer)
    for index in range(count):
        ids, mask = (
            np.array([tokens[-1:] if index else prompt]),
            np.ones((1, len(tokens)), np.int64),
        )
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        binding.bind_output("logits")
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times.append(time.perf_counter() - start)
        logits.append(binding.get_outputs()[0].numpy()[0, -1].astype(np.float32))
        tokens.append(int(logits[-1].argmax()))
    return logits, 1 / median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("program", help="the built example")
    add("model", help="a model from make_decoder.py")
    add("prompt", type=int, nargs="+", metavar="TOKEN_ID")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
    command = [arguments.program, arguments.model, *map(str, arguments.prompt)]
    environment = os.environ | {"OMP_NUM_THREADS": str(arguments.threads)}

    ours = theirs = 0.0
    for _ in range(ROUNDS):
        ids, speed = subprocess.check_output(command, env=environment, text=True).splitlines()
        tokens = [int(token) for token in ids.split()]
        logits, rate = greedy(session, arguments.prompt, len(tokens))
        ours, theirs = max(ours, float(speed.split()[0])), max(theirs, rate)
    device = speed.split()[3].rstrip(",")
    print(
        f"tokens/s: qfuse on {device} {ours:.1f}, ONNX Runtime {theirs:.1f}, {ours / theirs:.2f}x"
    )
    for index, (token, scores) in enumerate(zip(tokens, logits, strict=True)):
        if token != scores.argmax():
            gap = float((scores.max() - scores[token]) / np.abs(scores).max())
            print(f"token {index} differs; the two logits are {gap:.1e} of the largest apart")
            return int(gap > NEAR_TIE)
    print(f"all {len(tokens)} tokens are ONNX Runtime's")
    return 0


if __name__ == "__main__":
    sys.exit(main())
