"""The execution provider, against ONNX Runtime's own provider with its optimizers off."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
import qdq
from numpy.testing import assert_array_equal
from onnx import TensorProto

import qfuse
import qfuse.provider

NAME = "QfuseExecutionProvider"
TESTS = Path(__file__).parent


def start(model, device="cpu", options=None):
    options = options or qfuse.provider.session_options(device)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return ort.InferenceSession(model, options, enable_fallback=False)


def plain_options(*devices, **settings):
    """As a C++ program makes them, with every optimizer on."""
    qfuse.provider.session_options("cpu")
    listed = {each.ep_metadata.get("device"): each for each in ort.get_ep_devices()}
    options = ort.SessionOptions()
    options.add_provider_for_devices([listed[name] for name in devices], settings)
    return options


def operators(session, provider=NAME):
    """The operators in each of a provider's partitions. The runtime's own have one node each."""
    parts = (
        each for each in session.get_provider_graph_assignment_info() if each.ep_name == provider
    )
    return [Counter(node.op_type for node in part.get_nodes()) for part in parts]


def left_to_runtime(session):
    return sum(operators(session, "CPUExecutionProvider"), Counter())


def expected(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)


def assert_agrees(session, model, feed):
    for actual, wanted in zip(session.run(None, feed), expected(model, feed), strict=True):
        assert np.any(wanted)
        assert_array_equal(actual, wanted, strict=True)


def in_own_process(code, **environment):
    """Runs code that can use this file's names, and gives what it wrote to stderr."""
    command = [sys.executable, "-c", f"from test_provider import *\n{code}"]
    ran = subprocess.run(
        command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


def test_a_quantized_model_is_one_partition_and_agrees_with_a_session(
    digits, held_out, session, device
):
    through = start(digits, device)
    assert (len(operators(through)), left_to_runtime(through)) == (1, {})
    for batch in (1, 7, 64):
        feed = {"image": held_out[0][:batch]}
        assert_array_equal(through.run(None, feed)[0], session.run(None, feed)[0])


@pytest.mark.parametrize("optimizes", [False, True])
def test_a_partition_takes_any_shape(device, optimizes):
    model = qdq.two_convolutions()
    options = plain_options({"cuda": "cuda:0"}.get(device, device)) if optimizes else None
    session = start(model, device, options)
    for shape in [(1, 8, 8), (3, 5, 11), (1, 8, 8)]:
        assert_agrees(session, model, {"x": qdq.image(*shape)})
    assert session.run(None, {"x": qdq.image(0)})[0].shape == (0, 16, 8, 8)


def test_two_partitions_keep_each_product_with_its_quantization(device):
    model = qdq.two_partitions()
    session = start(model, device)
    assert [part["Conv"] for part in operators(session)] == [2, 1]
    assert left_to_runtime(session).keys() == {"Cast", "Neg"}
    for seed in range(5):
        assert_agrees(session, model, {"x": qdq.image(seed=seed)})


def test_a_detector_that_ends_in_non_maximum_suppression(device):
    model = qdq.detector()
    session = start(model, device)
    assert [part["Conv"] for part in operators(session)] == [3]
    assert left_to_runtime(session)["NonMaxSuppression"] == 1
    for shape in [(1, 8, 8), (2, 6, 10)]:
        assert_agrees(session, model, {"x": qdq.image(*shape)})


def test_both_branches_of_an_if(device):
    model = qdq.branching()
    session = start(model, device)
    assert sum(part["Conv"] for part in operators(session)) == 5
    for flag in (True, False):
        assert_agrees(session, model, {"x": qdq.image(), "flag": np.array(flag)})


def test_the_verbose_log_has_each_convolution():
    code = """
start(qdq.detector()).run(None, {"x": qdq.image()})
for flag in (True, False):
    print("next", file=sys.stderr, flush=True)
    start(qdq.branching()).run(None, {"x": qdq.image(), "flag": np.array(flag)})
"""
    logs = in_own_process(code, QFUSE_VERBOSE="1").split("next\n")
    assert [log.count("qfuse_verbose,exec,cpu,conv") for log in logs] == [3, 4, 3]


def test_the_log_says_what_was_declined_and_why(capfd):
    options = qfuse.provider.session_options("cpu")
    options.log_severity_level = 1
    start(qdq.detector(), options=options)
    log = capfd.readouterr().err
    assert "(NonMaxSuppression): the operator NonMaxSuppression is not supported" in log
    assert "(GatherND): its partition would have no quantized product" in log
    assert "nodes for cpu, in 1 partition(s)" in log


@pytest.mark.parametrize("form", ["DequantizeLinear", "MatMulNBits"])
def test_4_bit_weights_with_float_activations(device, form):
    net = qdq.Net()
    stored, scales = net.random.integers(0, 16, (64, 8)), np.full((2, 8), 1 / 8, np.float32)
    if form == "MatMulNBits":
        packed = (stored[::2] | stored[1::2] << 4).T.reshape(8, 2, 16)
        operands = net.constant(packed, np.uint8), net.constant(scales.T.flatten())
        sizes = {"K": 64, "N": 8, "bits": 4, "block_size": 32}
        y = net.node(form, "x", *operands, domain="com.microsoft", **sizes)
    else:
        operands = net.constant(stored - 8, ml_dtypes.int4), net.constant(scales)
        y = net.node("MatMul", "x", net.node(form, *operands, axis=0, block_size=32))
    session = start(net.model(y, shape=("rows", 64)), device)
    assert (len(operators(session)), left_to_runtime(session)) == (1, {})
    x = net.random.integers(-8, 8, (3, 64)).astype(np.float32)
    assert_array_equal(session.run(None, {"x": x})[0], x @ (stored - 8) / 8)


def test_a_float_model_is_left_alone():
    net = qdq.Net()
    sums = net.node("Conv", "x", net.constant(np.ones((4, 16, 1, 1)), np.float32))
    assert operators(start(net.model(net.rounded(sums)))) == []


def test_a_declined_operator_keeps_its_quantization():
    net = qdq.Net()
    grid = net.constant(np.full((2, 4, 4, 2), -1), np.float32)
    sampled = net.node("GridSample", net.conv(net.rounded("x")), grid, align_corners=1)
    model = net.model(net.conv(net.rounded(sampled)))
    session = start(model)
    assert left_to_runtime(session) == {"DequantizeLinear": 1, "GridSample": 1, "QuantizeLinear": 1}
    assert_agrees(session, model, {"x": qdq.image()})


def test_a_shape_that_depends_on_data_is_left_to_the_runtime():
    net = qdq.Net()
    model = net.model(net.node("NonZero", net.conv(net.rounded("x"))))
    session = start(model)
    assert left_to_runtime(session)["NonZero"] == 1
    assert_agrees(session, model, {"x": qdq.image()})


def test_16_bit_integers_never_cross_a_boundary():
    net = qdq.Net()
    wide = net.rounded(
        net.node("Conv", net.rounded("x"), net.weights(16, 16, 1, 1)), 1 / 256, np.int16
    )
    model = net.model(net.conv(net.rounded(net.in_doubles(wide))))
    session = start(model)
    assert [part["Conv"] for part in operators(session)] == [1, 1]
    assert_agrees(session, model, {"x": qdq.image()})


@pytest.mark.parametrize("shape", [None, ("n", "c", "h", "w")])
def test_an_input_whose_channels_are_not_declared(shape):
    net = qdq.Net()
    model = net.model(net.conv(net.rounded("x")), shape=shape)
    session = start(model)
    assert left_to_runtime(session) == {}
    assert_agrees(session, model, {"x": qdq.image()})
    with pytest.raises(Exception, match=r"qfuse: .*Conv"):
        session.run(None, {"x": qdq.image()[:, :5]})
    assert_agrees(session, model, {"x": qdq.image(3)})


def test_lengths_that_share_a_name_may_differ():
    net = qdq.Net()
    model = net.model(net.conv(net.rounded("x")), shape=("n", 16, "n", "n"))
    session = start(model)
    for shape in [(4, 4, 4), (1, 5, 6)]:
        assert_agrees(session, model, {"x": qdq.image(*shape)})


def test_a_loop_with_a_convolution_in_its_body():
    net, body = qdq.Net(), qdq.Net()
    ports = [
        ("i", TensorProto.INT64, []),
        ("go", TensorProto.BOOL, []),
        ("y", TensorProto.FLOAT, None),
    ]
    graph = body.graph(ports, [body.node("Identity", "go"), body.conv(body.rounded("y"))])
    model = net.model(net.node("Loop", net.constant(3), "", "x", body=graph))
    session = start(model)
    assert [part["Conv"] for part in operators(session)] == [1]
    assert_agrees(session, model, {"x": qdq.image()})


def test_concurrent_runs(device):
    model = qdq.two_partitions()
    session = start(model, device)
    feeds = [{"x": qdq.image(1 + seed % 3, seed=seed)} for seed in range(8)]
    wanted = [expected(model, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda feed: session.run(None, feed)[0], feeds * 20)
        for actual, each in zip(results, wanted * 20, strict=True):
            assert_array_equal(actual, each)


@pytest.mark.parametrize(
    "offsets", [(0, 4096), (1, 4099), (0, 0)], ids=["apart", "misaligned", "in place"]
)
def test_io_binding(device, offsets):
    torch = pytest.importorskip("torch")
    if device == "cuda" and tuple(map(int, ort.__version__.split(".")[:2])) < (1, 30):
        pytest.skip("this ONNX Runtime binds an address without its GPU's vendor")
    model = qdq.two_convolutions()
    session, memory = start(model, device), torch.zeros(8192, device=device)
    x, y = (memory[offset : offset + qdq.image().size] for offset in offsets)
    binding, shape = session.io_binding(), qdq.image().shape
    binding.bind_input("x", device, 0, np.float32, shape, x.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, device, 0, np.float32, shape, y.data_ptr())
    for seed in range(6):
        x.copy_(torch.from_numpy(qdq.image(seed=seed)).flatten())
        torch.get_device_module(device).synchronize()
        session.run_with_iobinding(binding)
        assert_array_equal(y.cpu(), expected(model, {"x": qdq.image(seed=seed)})[0].flatten())


def test_an_output_that_stays_on_the_device_feeds_the_next_run(device):
    # The first value borrows the image's memory, and a binding does not keep that alive.
    model, image = qdq.two_convolutions(), qdq.image()
    session, value = start(model, device), ort.OrtValue.ortvalue_from_numpy(image)
    place = ("gpu", 0, 0x10DE) if device == "cuda" else ("cpu",)
    for _ in range(2):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        value = ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), np.float32, *place)
        binding.bind_ortvalue_output(session.get_outputs()[0].name, value)
        session.run_with_iobinding(binding)
    assert (value.device_name() == "cpu") == (device == "cpu")
    wanted = expected(model, {"x": expected(model, {"x": image})[0]})[0]
    assert_array_equal(binding.copy_outputs_to_cpu()[0], wanted)


def test_a_device_with_its_tensors_on_the_host(device):
    model = qdq.two_partitions()
    options = plain_options("cpu", device={"cpu": "reference"}.get(device, device))
    assert_agrees(start(model, options=options), model, {"x": qdq.image()})


def test_float_and_threads_reach_the_session():
    code = """
net = qdq.Net()
sums = net.node("Conv", net.rounded("x"), net.weights(16, 16, 1, 1))
options = qfuse.provider.session_options("cpu", "f16", threads=1)
session = start(net.model(net.node("Softmax", sums)), options=options)
threads = len(os.listdir("/proc/self/task"))
session.run(None, {"x": qdq.image(8, 32, 32)})
print(len(os.listdir("/proc/self/task")) - threads, "more threads", file=sys.stderr)
"""
    log = in_own_process(code, QFUSE_VERBOSE="1", OMP_NUM_THREADS="9", RAYON_NUM_THREADS="1")
    assert "dst_f16" in log
    assert int(log.splitlines()[-1].split()[0]) <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "tpu"}, "unknown device"),
        ({"float": "s8"}, "it must be f32, f16 or bf16"),
        ({"threads": 0}, "at least 1"),
    ],
)
def test_a_bad_option_is_refused(settings, message):
    with pytest.raises(qfuse.Error, match=message):
        qfuse.provider.session_options(**settings)
    options = plain_options("cpu", **{name: str(value) for name, value in settings.items()})
    with pytest.raises(Exception, match=message):
        start(qdq.two_convolutions(), options=options)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match='there is no option "thread"'):
        start(qdq.two_convolutions(), options=plain_options("cpu", thread="2"))


def test_the_library_can_be_unregistered_and_registered_again():
    in_own_process("""
for _ in range(3):
    ort.register_execution_provider_library("mine", qfuse.provider.get_library_path())
    assert_agrees(start(qdq.detector()), qdq.detector(), {"x": qdq.image()})
    ort.unregister_execution_provider_library("mine")
    assert not {each.ep_name for each in ort.get_ep_devices()} & {*qfuse.provider.get_ep_names()}
alive_at_exit = start(qdq.detector())
alive_at_exit.run(None, {"x": qdq.image()})
""")


def test_a_thousand_sessions_leave_memory_flat():
    in_own_process("""
net = qdq.Net()
model = net.model(net.conv(net.rounded("x"), 4), shape=(1, 16, 4, 4))
feed = {"x": qdq.image(1, 4, 4)}
def resident_after(sessions):
    for _ in range(sessions):
        start(model, options=qfuse.provider.session_options("cpu", threads=1)).run(None, feed)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
# A leak shows in every window, where the allocator's rare steps of a megabyte show in one.
growth = np.diff([resident_after(200) for _ in range(6)])
assert np.median(growth) < 100_000, growth
""")


def test_on_a_mock_gpu_values_stay_on_the_device_and_come_from_a_pool(tmp_path):
    driver, source = tmp_path / "libcuda.so.1", TESTS.parents[1] / "tests/engine/mock_cuda.c"
    flags = ["-shared", "-fPIC", "-DTRACKS_MEMORY", "-DNVRTC=13000"]
    subprocess.run(["cc", *flags, source, "-o", driver], check=True)
    code = """
log = Path(os.environ["MOCK_LOG"])
log.touch()
def memory_calls(run):
    for _ in range(5):
        start_of_run = len(log.read_text())
        run()
    calls = log.read_text()[start_of_run:].splitlines()
    return Counter(call for call in calls if call.startswith(("copy", "allocate", "free")))

def fixed(model):
    options = qfuse.provider.session_options("cuda")
    for name, length in zip(qdq.IMAGE, qdq.image().shape):
        options.add_free_dimension_override_by_name(str(name), length)
    return start(model, options=options)

session = fixed(qdq.two_partitions())
calls = memory_calls(lambda: session.run(None, {"x": qdq.image()}))
assert calls == {"copy host to device": 2, "copy device to host": 2}, calls

session = fixed(qdq.two_convolutions())
x, y = (ort.OrtValue.ortvalue_from_numpy(qdq.image(), "gpu", 0, 0x10DE) for _ in range(2))
assert_array_equal(x.numpy(), qdq.image())
binding = session.io_binding()
binding.bind_ortvalue_input("x", x)
binding.bind_ortvalue_output(session.get_outputs()[0].name, y)
assert not memory_calls(lambda: session.run_with_iobinding(binding))

for flag in (True, False):
    start(qdq.branching(), "cuda").run(None, {"x": qdq.image(), "flag": np.array(flag)})

with pytest.raises(Exception, match="one of the provider's devices, not cuda:0 and cpu"):
    start(qdq.detector(), options=plain_options("cuda:0", "cpu"))
del session, binding
assert "violation" not in log.read_text()
"""
    machine = {"MOCK_DRIVER": "13000", "MOCK_ARCHITECTURE": "90", "MOCK_LOG": str(tmp_path / "log")}
    paths = {"LD_LIBRARY_PATH": tmp_path, "QFUSE_NVRTC": driver, "QFUSE_CACHE_DIR": tmp_path}
    in_own_process(code, **machine, **{name: str(path) for name, path in paths.items()})
