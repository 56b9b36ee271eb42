import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ml_dtypes
import models
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

import qfuse
from qfuse import NodeArg


def test_any_batch_agrees_with_onnx_runtime(session, held_out):
    images, expected = held_out
    for batch in (1, 7, len(images)):
        (logits,) = session.run(None, {"image": images[:batch]})
        assert logits.dtype == np.float32
        assert logits.flags.writeable
        assert_array_equal(logits.argmax(1), expected[:batch].argmax(1))
        assert np.abs(logits - expected[:batch]).mean() < 0.01


def test_declarations_are_in_onnx_runtimes_terms():
    session = qfuse.InferenceSession(models.sum_and_product(), providers=["CPUExecutionProvider"])
    ports = [NodeArg(name, ["rows", None], "tensor(float)") for name in ("a", "file")]
    assert session.get_inputs() == ports
    assert session.get_outputs()[1] == NodeArg("product", ["rows", None], "tensor(float)")
    assert session.device == "cpu"


def test_outputs_come_in_the_order_asked_for(device):
    session = qfuse.InferenceSession(models.sum_and_product(), device)
    outputs = session.run(["product", "sum"], {"file": [[2, 3]], "a": [[4.0, 5.0]]})
    assert_array_equal(outputs, [[[8, 15]], [[6, 8]]])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (TensorProto.FLOAT16, np.float16),
        (TensorProto.BFLOAT16, ml_dtypes.bfloat16),
        (TensorProto.INT64, np.int64),
    ],
)
def test_types_and_shapes(device, code, dtype, shape):
    session = qfuse.InferenceSession(models.sum_and_product(code, None), device)
    a = np.full(shape, 3, dtype)
    (product,) = session.run(["product"], {"a": a, "file": a})
    assert (product.dtype, product.shape) == (dtype, shape)
    assert (product == 9).all()


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, axis=3)[..., ::2],
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["column-major", "reversed", "gaps", "float64", "big-endian", "read-only and unaligned"],
)
def test_any_array_gives_the_clean_ones_result(session, held_out, disguise):
    images = held_out[0][:7]
    assert_array_equal(
        session.run(None, {"image": disguise(images)}), session.run(None, {"image": images})
    )


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "'image' is missing"),
        (None, {"img": 0}, "no input 'img'"),
        (["scores"], {}, "no output 'scores'"),
        (None, {"image": np.zeros((1, 1, 8, 9), np.float32)}, "image"),
        (None, {"image": np.zeros((1, 1, 8, 8), np.uint8)}, "uint8"),
        (None, {"image": [[1.0], []]}, "not an array"),
        (None, {"image": None}, "object"),
    ],
)
def test_a_bad_run_names_its_cause(session, names, feed, message):
    with pytest.raises(qfuse.Error, match=message):
        session.run(names, feed)


def test_integers_are_never_wrapped():
    session = qfuse.InferenceSession(models.sum_and_product(TensorProto.INT32), "cpu")
    assert_array_equal(session.run(["sum"], {"a": [[1]], "file": [[2]]}), [[[3]]])
    with pytest.raises(qfuse.Error, match="do not fit"):
        session.run(None, {"a": [[1 << 40]], "file": [[2]]})


def test_a_bad_model_or_option_names_its_cause(digits):
    for arguments, message in [
        (["absent.onnx"], "absent.onnx"),
        ([digits.read_bytes()[:999]], "damaged"),
        ([digits, "tpu"], "unknown device"),
        ([digits, "cpu", "s8"], "f32, f16 or bf16"),
        ([digits, "cpu", "f32", 0], "at least 1"),
    ]:
        with pytest.raises(qfuse.Error, match=message) as caught:
            qfuse.InferenceSession(*arguments)
        assert type(pickle.loads(pickle.dumps(caught.value))) is qfuse.Error


def test_threads_share_a_session(session, held_out):
    feeds = [{"image": held_out[0][size : 2 * size]} for size in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert_array_equal(result, session.run(None, feed))


def test_a_run_releases_the_gil(digits, held_out):
    session = qfuse.InferenceSession(digits, "reference")
    finished = []
    worker = threading.Thread(
        target=lambda: finished.append(session.run(None, {"image": held_out[0][:8]}))
    )
    interval = sys.getswitchinterval()
    # With no forced switches, this thread resumes only when the worker gives up the GIL.
    sys.setswitchinterval(1000)
    try:
        worker.start()
        assert not finished
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert finished


def test_a_worker_process_opens_its_own(digits, held_out):
    session = qfuse.InferenceSession(digits.read_bytes(), "cpu", "bf16", threads=1)
    feed = {"image": held_out[0][:3]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(pool.submit(session.run, None, feed).result(), session.run(None, feed))
