import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qfuse

torch = pytest.importorskip("torch")
F = torch.nn.functional

random = np.random.default_rng(0)
X = random.integers(0, 256, (2, 5, 32), np.uint8)
W = random.integers(-128, 128, (32, 16), np.int8)
SCALES = random.uniform(0.001, 0.002, 16).astype(np.float32)
BIAS = random.normal(size=16).astype(np.float32)
OTHER = random.integers(-128, 128, (2, 5, 16), np.int8)
LAYER = {"input_scale": 0.03, "input_zero_point": 120, "weight_scale": SCALES, "bias": BIAS}
PRODUCT = torch.tensor((X - 120.0) @ W * 0.03 * SCALES + BIAS)


@pytest.mark.parametrize(
    ("post_ops", "function"),
    [
        ([], lambda y: y),
        *[
            ([name], getattr(F, name))
            for name in ("relu", "relu6", "hardtanh", "leaky_relu", "hardsigmoid", "hardswish")
        ],
        *[([name], getattr(F, name)) for name in ("sigmoid", "tanh", "silu", "gelu")],
        (["gelu_tanh"], lambda y: F.gelu(y, approximate="tanh")),
        ([("clip", -1, 2), ("mul", 3)], lambda y: y.clamp(-1, 2) * 3),
        ([("sub", BIAS), ("max", 0.5)], lambda y: (y - torch.tensor(BIAS)).clamp(min=0.5)),
        ([("add", OTHER, 0.5, 3), "relu"], lambda y: (y + (torch.tensor(OTHER) - 3.0) / 2).relu()),
    ],
)
def test_linear_post_ops(device, post_ops, function):
    result = qfuse.qlinear(X, W, **LAYER, post_ops=post_ops, device=device)
    assert_allclose(result, function(PRODUCT), rtol=1e-5, atol=1e-5)


def test_weights_are_read_at_each_call(device):
    weights = W.copy()
    for _ in range(2):
        assert_array_equal(qfuse.qlinear(X, weights, device=device), X.astype(int) @ weights)
        weights //= 2


@pytest.mark.parametrize("output_type", ["s8", "bf16"])
def test_a_convolution_of_tensors(device, output_type):
    x = torch.tensor(random.integers(0, 16, (2, 8, 9, 7), np.uint8))
    w = torch.tensor(random.integers(-8, 8, (6, 4, 3, 3), np.int8))
    # With scales that are powers of two, only the last rounding is inexact.
    scales = 2.0 ** -torch.arange(6)
    geometry = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
    expected = F.conv2d(x - 7.0, w * scales.view(6, 1, 1, 1), **geometry).relu()
    options = {"input_zero_point": 7, "weight_scale": scales.to(device), "post_ops": ["relu"]}
    if output_type == "s8":
        options |= {"output_scale": 0.5, "output_zero_point": -100}
        expected = ((expected * 2).round() - 100).clamp(-128, 127).to(torch.int8)
    else:
        expected = expected.bfloat16()
    result = qfuse.qconv2d(
        x.to(device), w.to(device), **geometry, **options, output_type=output_type
    )
    torch.testing.assert_close(result, expected.to(device), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (W.astype(np.float32), {}, "int8 or uint8"),
        (W.T, {}, "32"),
        (W, {"weight_scale": SCALES[:3]}, "3"),
        (W, {"input_scale": SCALES}, "single values"),
        (W, {"input_zero_point": -1}, "does not hold"),
        (W, {"bias": np.arange(16)}, "must be floats"),
        (W, {"post_ops": ["rellu"]}, "there are relu"),
        (W, {"post_ops": [("clip", 1)]}, "low"),
        (W, {"output_scale": 2}, "s8 or u8"),
    ],
)
def test_a_bad_layer_names_its_cause(weights, options, message):
    with pytest.raises(qfuse.Error, match=message):
        qfuse.qlinear(X, weights, **options)
