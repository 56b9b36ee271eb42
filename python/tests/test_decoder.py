"""A cache that stays on the device."""

import models
import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper

import qfuse

SIZE = 8


@pytest.fixture(scope="module")
def decoder(device):
    """One head, whose queries of 0 make each result the mean of the values so far."""
    names = ["past_key_values.0.key", "past_key_values.0.value"]
    presents = ["present.0.key", "present.0.value"]
    node = helper.make_node(
        "GroupQueryAttention",
        ["x", "", "", *names, "seqlens_k", "total_sequence_length"],
        ["y", *presents],
        domain="com.microsoft",
        num_heads=1,
        kv_num_heads=1,
    )
    inputs = [
        ("x", TensorProto.FLOAT, [1, "sequence", 3 * SIZE]),
        ("seqlens_k", TensorProto.INT32, [1]),
        ("total_sequence_length", TensorProto.INT32, []),
        *[(name, TensorProto.FLOAT, [1, 1, "past", SIZE]) for name in names],
    ]
    outputs = [(name, TensorProto.FLOAT, None) for name in ("y", *presents)]
    return qfuse.InferenceSession(models.model([node], inputs, outputs), device)


def feed(values, start, stop):
    x = np.pad(values[None, start:stop], ((0, 0), (0, 0), (2 * SIZE, 0)))
    lengths = {"seqlens_k": [stop - 1], "total_sequence_length": stop}
    return {"x": x} | {name: np.array(value, np.int32) for name, value in lengths.items()}


def test_a_prompt_and_then_tokens_fill_the_cache(decoder):
    values = np.random.default_rng(0).standard_normal((8, SIZE), np.float32)
    means = values.cumsum(0) / np.arange(1, 9)[:, None]
    cache = decoder.kv_cache(batch=1, capacity=7)
    for _ in range(2):
        for start, stop in ((0, 3), (3, 4), (4, 5), (5, 6), (6, 7)):
            (y,) = decoder.run_cached(cache, feed(values, start, stop))
            assert_allclose(y[0], means[start:stop], atol=1e-5)
        with pytest.raises(qfuse.Error, match="the cache is full"):
            decoder.run_cached(cache, feed(values, 7, 8))
        assert len(cache) == 7
        cache.clear()


def test_a_model_without_a_cache_is_refused(session):
    with pytest.raises(qfuse.Error, match="the model has no cache"):
        session.kv_cache(1, 8)
