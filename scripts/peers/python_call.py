"""Times a session's call from Python beside the same call through the C interface.

    scripts/install.sh /tmp/qfuse
    python scripts/peers/python_call.py /tmp/qfuse/lib/libqfuse.so --device cuda

Arrays are compared with `qfuse_session_run`, and PyTorch's tensors with `qfuse_session_run_on`,
which on a GPU only queues the work. C is called through ctypes, whose own time is subtracted, and
reuses its output, while Python allocates a new one.
"""

import argparse
import ctypes
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import torch

import qfuse

MODEL = Path(__file__).parents[2] / "assets" / "digits.onnx"
ROUNDS, CALLS = 200, 20

# The numbers that qfuse.h gives them.
DEVICE_KINDS = {"cuda": 1, "cpu": 3}
F32, MAX_RANK = 8, 8


class DeviceOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("kind", c_int), ("defaults", c_size_t * 2))


class Model(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("path", c_char_p), ("defaults", c_size_t * 5))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("dtype", c_int),
        ("layout", c_int),
        ("rank", c_size_t),
        ("dims", c_size_t * MAX_RANK),
        ("defaults", c_size_t * (MAX_RANK + 1)),
    )


def as_list_of_one(tensor: torch.Tensor) -> tuple[object, c_size_t]:
    described = Tensor(tensor.data_ptr(), tensor.nbytes, F32, 0, tensor.dim(), tuple(tensor.shape))
    return byref(described), c_size_t(1)


def microseconds(calls: Sequence[Callable[[], object]], device: str) -> list[float]:
    """The host's time for each call, in its fastest round. The calls take turns."""

    def mean(call: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    rounds = [[mean(call) for call in calls] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="libqfuse.so")
    parser.add_argument("--device", choices=DEVICE_KINDS, default="cuda")
    options = parser.parse_args()

    session = qfuse.InferenceSession(MODEL, options.device)
    c = ctypes.CDLL(options.library.absolute())
    c.qfuse_last_error.restype = c_char_p

    def check(status: int) -> None:
        if status:
            raise SystemExit(c.qfuse_last_error().decode())

    device, stream, c_session = c_void_p(), c_void_p(), c_void_p()
    kind = DeviceOptions(ctypes.sizeof(DeviceOptions), DEVICE_KINDS[options.device])
    model = Model(ctypes.sizeof(Model), bytes(MODEL))
    check(c.qfuse_device_create(byref(kind), byref(device)))
    check(c.qfuse_session_create(device, byref(model), None, byref(c_session)))
    if options.device == "cuda":
        current = c_void_p(torch.cuda.current_stream().cuda_stream)
        check(c.qfuse_stream_borrow_cuda(device, current, byref(stream)))
    else:
        check(c.qfuse_stream_create(device, byref(stream)))

    on_host = [torch.rand(1, 1, 8, 8), torch.empty(1, 10)]
    on_device = [each.to(options.device, copy=True) for each in on_host]
    session.prepare({"image": on_host[0]})
    check(c.qfuse_session_prepare(c_session, None, None, *as_list_of_one(on_host[0])))
    for name, given, (image, logits), c_run, handles in [
        ("arrays", on_host[0].numpy(), on_host, c.qfuse_session_run, [c_session]),
        ("tensors", on_device[0], on_device, c.qfuse_session_run_on, [c_session, stream]),
    ]:
        arguments = (*handles, None, *as_list_of_one(image), *as_list_of_one(logits))
        from_python = partial(session.run, None, {"image": given})
        check(c_run(*arguments))
        if from_python()[0].tolist() != logits.tolist():
            raise SystemExit("the two calls give different results")
        # `qfuse_version` ignores the arguments, so it takes only the time of ctypes.
        calls = [from_python, partial(c_run, *arguments), partial(c.qfuse_version, *arguments)]
        python, through_ctypes, empty = microseconds(calls, options.device)
        in_c = through_ctypes - empty
        print(f"{name}: Python {python:.1f} us, C {in_c:.1f} us, {python - in_c:.1f} us more")
    c.qfuse_session_destroy(c_session)


if __name__ == "__main__":
    main()
