import copy
import gc

import pytest
import torch
from quantizing import pt2e
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn import functional as F
from torchao.kernel import intmm
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Int4WeightOnlyConfig,
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    quantize_,
)

from qfuse._torch.region import Region

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    # The uncompiled model is the reference, so it must multiply in f32.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def sessions(monkeypatch):
    """The sessions that the back end makes during a test."""
    made, freeze = [], Region._freeze

    def record(region, arguments):
        made.append(freeze(region, arguments))
        assert made[-1] is not None
        return made[-1]

    monkeypatch.setattr(Region, "_freeze", record)
    return made


def assert_agrees(result, expected, tolerance=0.01):
    """A value that lies on a rounding tie may move by a step, so this bounds the mean error."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    error = (result.float() - expected.float()).abs().mean()
    assert error <= tolerance * expected.float().abs().mean()


def left_to_pytorch(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "qfuse"]


class Layer(nn.Module):
    """A quantized product and its post-ops, as PT2E writes them."""

    def __init__(self, product, weight_shape, post_op, result):
        super().__init__()
        self.product, self.post_op, self.result = product, post_op, result
        self.weights = nn.Buffer(torch.randint(-128, 128, weight_shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(32) / 2000 + 0.0005)
        self.zero_points = nn.Buffer(torch.zeros(32, dtype=torch.int64))
        self.bias = nn.Parameter(torch.randn(32))

    def forward(self, x, other):
        x, other = (
            quantized.dequantize_per_tensor(each, 0.02, 3, -128, 127, torch.int8)
            for each in (x, other)
        )
        weights = quantized.dequantize_per_channel(
            self.weights, self.scales, self.zero_points, 0, -128, 127, torch.int8
        )
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.result == torch.bfloat16):
            y = self.product(x, weights, self.bias)
            y = self.post_op(y, other.to(y.dtype))
        if self.result == torch.int8:
            return quantized.quantize_per_tensor(y, 0.05, -7, -128, 127, torch.int8)
        return y


POST_OPS = {
    "relu": lambda y, _: F.relu(y),
    "hardtanh": lambda y, _: F.hardtanh(y),
    "hardswish": lambda y, _: F.hardswish(y),
    "silu": lambda y, _: F.silu(y),
    "add": lambda y, other: y + other,
    "add relu": lambda y, other: F.relu(y + other),
}
RESULTS = {torch.int8: "s8", torch.float32: "f32", torch.bfloat16: "bf16"}


@pytest.mark.parametrize("result", RESULTS, ids=RESULTS.get)
@pytest.mark.parametrize("post_op", POST_OPS)
@pytest.mark.parametrize("product", ["conv", "linear"])
def test_a_layer_is_one_kernel(device, sessions, caplog, product, post_op, result):
    inputs = torch.randint(-128, 128, (2, 2, 6, 6, 32), dtype=torch.int8, device=device).unbind()
    if product == "conv":
        inputs = [each.permute(0, 3, 1, 2) for each in inputs]
        layer = Layer(F.conv2d, (32, 32, 1, 1), POST_OPS[post_op], result)
    else:
        layer = Layer(F.linear, (32, 32), POST_OPS[post_op], result)
    layer.to(device)
    actual, expected = torch.compile(layer, backend="qfuse")(*inputs), layer(*inputs)
    assert_agrees(actual, expected, 0.01 if result == torch.bfloat16 else 1e-4)
    assert actual.stride() == expected.stride()
    assert not left_to_pytorch(caplog)
    (session,) = sessions
    (step,) = session.explain()["steps"]
    assert step["op"] == product
    assert f" s8:{RESULTS[result]} " in step["problem"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.branch = nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.relu(self.branch(x) + x))


@pytest.mark.parametrize(
    "options",
    [{}, {"quantizer": "xpu"}, {"is_qat": True}, {"reduce_range": True}],
    ids=["x86", "xpu", "qat", "7 bits"],
)
def test_pt2e_networks(device, sessions, caplog, options):
    x = torch.randn(4, 3, 16, 16, device=device).to(memory_format=torch.channels_last)
    model = pt2e(Network(), (x,), **options)
    compiled = torch.compile(model, backend="qfuse")
    assert_agrees(compiled(2 * x), model(2 * x))
    assert not left_to_pytorch(caplog)
    assert len(sessions) == 1


@pytest.mark.parametrize("affine", [True, False])
def test_a_batch_norm_that_was_not_folded(device, sessions, caplog, affine):
    norm = nn.BatchNorm2d(32, affine=affine).eval()
    for values in [*norm.parameters(), norm.running_mean, norm.running_var]:
        nn.init.uniform_(values, 0.5, 2)
    layer = Layer(F.conv2d, (32, 32, 1, 1), lambda y, _: norm(y.relu()), torch.float32)
    layer.norm = norm
    x = torch.randint(-128, 128, (2, 32, 5, 5), dtype=torch.int8, device=device)
    assert_agrees(torch.compile(layer.to(device), backend="qfuse")(x, -x), layer(x, -x), 1e-4)
    assert not left_to_pytorch(caplog)
    assert len(sessions) == 1


def test_autocast(device, sessions):
    x = torch.randn(4, 3, 16, 16, device=device)
    model = pt2e(Network(), (x,))
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(torch.compile(model, backend="qfuse")(x), model(x), 0.03)
    assert len(sessions) == 1


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32)).eval()


@pytest.mark.parametrize("magnitude", [1, 0.001], ids=["usual", "below the least scale"])
def test_dynamic_quantization(device, sessions, caplog, magnitude):
    x = torch.randn(2, 20, 32, device=device) * magnitude
    model = pt2e(perceptron(), (x,), is_dynamic=True)
    assert_agrees(torch.compile(model, backend="qfuse")(x), model(x), 0.001)
    assert not left_to_pytorch(caplog)
    assert len(sessions) == 1


def int8_dynamic(model, device):
    quantize_(model.to(device), Int8DynamicActivationInt8WeightConfig())
    return model


def test_one_session_serves_every_shape(device, sessions, caplog):
    # Each row's largest value lies on a tie. On CUDA, PyTorch divides by multiplying with a
    # reciprocal, which moves that tie, so the processor gives the expected values.
    model = int8_dynamic(perceptron(), "cpu")
    compiled = torch.compile(copy.deepcopy(model).to(device), backend="qfuse", dynamic=True)
    for shape in [(2, 20, 32), (3, 17, 32), (5, 40, 32)]:
        x = torch.randn(shape)
        assert_agrees(compiled(x.to(device)).cpu(), model(x), 0.001)
    assert not left_to_pytorch(caplog)
    assert len(sessions) == 1


@pytest.mark.parametrize("hardware", ["gpu", "vnni", "amx"])
def test_each_spelling_of_torchaos_integer_product(monkeypatch, sessions, caplog, hardware):
    monkeypatch.setattr(intmm, "_is_device", lambda *_: hardware != "gpu")
    monkeypatch.setattr(
        intmm, "safe_int_mm", lambda a, b: out_dtype(aten.mm.default, torch.int32, a, b)
    )
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: hardware == "amx")
    model, x = int8_dynamic(nn.Sequential(nn.Linear(32, 64)), "cpu"), torch.randn(20, 32)
    assert_agrees(torch.compile(model, backend="qfuse")(x), model(x), 0.001)
    assert not left_to_pytorch(caplog)
    (session,) = sessions
    last = session.explain()["steps"][-1]
    assert last["op"] == "linear"
    assert " s8:f32 " in last["problem"]


@pytest.mark.parametrize("flow", ["pt2e", "quantize_"])
def test_new_weights_are_noticed(device, sessions, flow):
    x = torch.randn(20, 32, device=device)
    model, other = (
        pt2e(perceptron(), (x,)) if flow == "pt2e" else int8_dynamic(perceptron(), device)
        for _ in range(2)
    )
    compiled = torch.compile(model, backend="qfuse")
    assert_agrees(compiled(x), compiled(x))
    assert len(sessions) == 1
    weights = {name: value for name, value in other.state_dict().items() if value.dim() == 2}
    model.load_state_dict(weights, strict=False)
    assert_agrees(compiled(x), model(x))
    assert len(sessions) == 2


def test_modules_that_share_a_graph_keep_their_weights(device, sessions):
    first = Layer(F.linear, (32, 32), POST_OPS["add"], torch.float32).to(device)
    second = copy.deepcopy(first)
    second.weights //= 2
    x = torch.randint(-128, 128, (4, 32), dtype=torch.int8, device=device)
    for layer in [first, second] * 2:
        assert_agrees(torch.compile(layer, backend="qfuse")(x, -x), layer(x, -x), 1e-4)
    assert len(sessions) == 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        y = self.first(x)
        return self.second(y.cumsum(1)) + y


def test_what_is_missing_stays_in_pytorch(device, sessions, caplog):
    x = torch.randn(4, 9, 32, device=device)
    model = pt2e(Mixed(), (x,), shapes=[{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}])
    compiled = torch.compile(model, backend="qfuse", dynamic=True)
    for given in (x, x[:3, :5].contiguous()):
        assert_agrees(compiled(given), model(given))
    assert left_to_pytorch(caplog) == [
        "qfuse leaves to PyTorch: 1 x aten.cumsum.default (not supported)"
    ]
    assert len(sessions) == 2


def test_a_buffer_that_the_model_writes_is_not_frozen(device, sessions):
    class Accumulating(Layer):
        def forward(self, x):
            y = super().forward(x, x) + self.total
            self.total += 1
            return y

    layer = Accumulating(F.linear, (32, 32), POST_OPS["relu"], torch.float32)
    layer.total = nn.Buffer(torch.zeros(32))
    reference = copy.deepcopy(layer.to(device))
    compiled = torch.compile(layer, backend="qfuse")
    x = torch.randint(-128, 128, (4, 32), dtype=torch.int8, device=device)
    for _ in range(3):
        assert_agrees(compiled(x), reference(x), 1e-4)
    assert len(sessions) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.avg_pool2d(y, 3, 2, 1, count_include_pad=False) + F.avg_pool2d(y, 3, 2, 1),
        lambda y: F.max_pool2d(y, 3, 2, ceil_mode=True),
        lambda y: F.avg_pool2d(y, 3, 2, 1, True, False) + F.avg_pool2d(y, 3, 2, 1, True, True),
        lambda y: torch.cat([y[:, 1::2, -3:], y[:, :3, :3]], 1).transpose(0, -1),
        lambda y: y[:, -1].softmax(-1) * y.unbind(1)[1] - y.split(4, 1)[1].mean(1),
        lambda y: y.amax((1, 2), True).expand(-1, 5, -1, -1).unsqueeze(0).squeeze(3).clamp(max=2),
        lambda y: F.leaky_relu(y, 0.2).tanh() + F.hardsigmoid(y) / y.abs().exp().sqrt() - y.erf(),
        lambda y: F.layer_norm(F.gelu(y, approximate="tanh").sigmoid(), (6, 32)).half(),
        lambda y: F.mish(y) * (y.pow(2).sum(-1, True) + 1).rsqrt(),
        lambda y: F.pad(y.split([1, 5], 2)[1], (1, 2, 0, 3), value=0.5),
        lambda y: (
            F.elu(y, 0.5).sin() + (2 - F.prelu(y, torch.arange(6.0, device=y.device)).cos()).log()
        ),
        lambda y: torch.stack([F.glu(y, 1), y[:, :3].log_softmax(2)], -2),
        lambda y: (
            F.group_norm(y, 3) + F.group_norm(y, 2, *torch.arange(12.0, device=y.device).split(6))
        ),
        lambda y: F.adaptive_avg_pool2d(y.roll((-2, 39, 6), (1, -1, 2)), (3, 8)),
        lambda y: F.interpolate(y, (9, 64)) + F.interpolate(y, (9, 64), mode="bilinear"),
    ],
    ids=[
        "average",
        "max",
        "ceil",
        "slices",
        "parts",
        "broadcast",
        "pointwise",
        "norm",
        "rms",
        "pad",
        "activations",
        "stack",
        "groups",
        "roll",
        "upsample",
    ],
)
def test_other_operators(device, sessions, caplog, function):
    layer = Layer(F.linear, (32, 32), lambda y, _: function(y), torch.float32).to(device)
    x = torch.randint(-128, 128, (2, 6, 6, 32), dtype=torch.int8, device=device)
    assert_agrees(torch.compile(layer, backend="qfuse")(x, -x), layer(x, -x), 1e-4)
    assert not left_to_pytorch(caplog)
    assert len(sessions) == 1


def test_an_exported_cast_does_not_divide_a_kernel(device, sessions, caplog):
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x).float().relu()

    x = torch.randn(4, 32, device=device)
    model = pt2e(nn.Sequential(Casting(32, 32), nn.Linear(32, 8)), (x,))
    assert_agrees(torch.compile(model, backend="qfuse")(x), model(x))
    assert not left_to_pytorch(caplog)
    (session,) = sessions
    assert len(session.get_outputs()) == 1


def test_a_float_model_is_left_alone(sessions, caplog):
    model, x = perceptron(), torch.randn(4, 32)
    torch.testing.assert_close(torch.compile(model, backend="qfuse")(x), model(x))
    assert "2 x aten.addmm.default (not quantized)" in left_to_pytorch(caplog)[0]
    assert not sessions


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_cuda_graphs_capture_a_compiled_model(sessions):
    x = torch.randn(4, 3, 16, 16, device="cuda")
    model = pt2e(Network(), (x,))
    compiled = torch.compile(model, backend="qfuse")
    compiled(x)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.normal_()
    graph.replay()
    assert_agrees(result, model(x))
    assert len(sessions) == 1


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(96, 64, bias=False), nn.Linear(96, 64, bias=False)
        self.down = nn.Linear(64, 96)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


WEIGHT_ONLY = {
    "int8": (Int8WeightOnlyConfig(), "u8"),
    "int8 groups": (Int8WeightOnlyConfig(granularity=PerGroup(32)), "u8"),
    "int4 groups": (IntxWeightOnlyConfig(torch.int4, PerGroup(32)), "u4"),
    "int4 channels": (IntxWeightOnlyConfig(torch.int4, PerAxis(0)), "u4"),
    "int3 asymmetric": (
        IntxWeightOnlyConfig(torch.int3, PerGroup(16), MappingType.ASYMMETRIC),
        "u4",
    ),
    "int6 asymmetric": (
        IntxWeightOnlyConfig(torch.int6, PerGroup(32), MappingType.ASYMMETRIC),
        "u8",
    ),
}


def assert_stays_quantized(model, x, sessions, caplog, weights):
    compiled = torch.compile(model, backend="qfuse", dynamic=True)
    for each in (x, x[:, :2].contiguous()):
        assert_agrees(compiled(each), model(each), 1e-5 if x.dtype == torch.float32 else 0.01)
    assert not left_to_pytorch(caplog)
    steps = sessions[0].explain()["steps"]
    products = [step["problem"] for step in steps if step["op"] == "linear"]
    assert products
    assert all(f":{weights}:" in problem for problem in products)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=RESULTS.get)
@pytest.mark.parametrize("kind", WEIGHT_ONLY)
def test_weight_only(device, sessions, caplog, kind, dtype):
    model, (config, weights) = Gated().to(device, dtype).eval(), WEIGHT_ONLY[kind]
    quantize_(model, config)
    x = torch.randn(3, 5, 96, device=device, dtype=dtype)
    assert_stays_quantized(model, x, sessions, caplog, weights)


def test_int4_weights_in_the_layout_of_pytorchs_kernel(device, sessions, caplog):
    model = Gated().to(device, torch.bfloat16).eval()
    if device == "cuda":
        quantize_(model, Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"))
    else:
        quantize_(model, PrototypeInt4WeightOnlyConfig(32))
    x = torch.randn(3, 5, 96, device=device, dtype=torch.bfloat16)
    assert_stays_quantized(model, x, sessions, caplog, "u4")
