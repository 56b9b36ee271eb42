import gc

import models
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

import qfuse

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x,
        lambda x: x.mT.contiguous().mT,
        lambda x: x.double(),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x.requires_grad_(),
        lambda x: x.cpu(),
    ],
    ids=["clean", "transposed", "float64", "unaligned", "requires grad", "on the host"],
)
def test_tensors_stay_on_their_device(session, device, held_out, disguise):
    images = held_out[0][:7]
    tensor = disguise(torch.tensor(images, device=device))
    (logits,) = session.run(None, {"image": tensor})
    assert logits.device == tensor.device
    assert_array_equal(logits.cpu().numpy(), session.run(None, {"image": images})[0])


def test_bfloat16_tensors(device):
    session = qfuse.InferenceSession(models.sum_and_product(TensorProto.BFLOAT16), device)
    a = torch.tensor([[1.5, -2]], dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(session.run(None, {"a": a, "file": a}), [a + a, a * a])
    assert session.verify({"a": a, "file": a})["ok"]


def test_an_array_may_steer_the_shape_of_a_tensor(device):
    session = qfuse.InferenceSession(models.reshape(), device)
    x = torch.arange(6.0, device=device)
    for shape in ([2, 3], [3, 2]):
        (y,) = session.run(None, {"x": x, "shape": np.array(shape)})
        assert torch.equal(y, x.view(shape))


def test_a_wrong_type_or_device_is_refused(session, device):
    with pytest.raises(qfuse.Error, match="int64"):
        session.run(None, {"image": torch.zeros(1, 1, 8, 8, dtype=torch.int64, device=device)})
    with pytest.raises(qfuse.Error, match="meta"):
        session.run(None, {"image": torch.zeros(1, 1, 8, 8, device="meta")})


@pytest.mark.parametrize(
    "disguise",
    [
        lambda library, x: library.asarray(x),
        lambda library, x: library.asarray(x.repeat(2, axis=3))[..., ::2],
        lambda library, x: library.asarray(np.append(x.dtype.type(0), x))[1:].reshape(x.shape),
        lambda library, x: library.asarray(x, np.float16),
    ],
    ids=["clean", "gaps", "unaligned", "float16"],
)
@pytest.mark.parametrize("module", ["jax.numpy", "cupy"])
def test_other_libraries_get_their_own_arrays(module, disguise, digits, held_out):
    library = pytest.importorskip(module)
    session = qfuse.InferenceSession(digits)
    batches = held_out[0][:14].astype(np.float16).astype(np.float32).reshape(2, 7, 1, 8, 8)
    given = [disguise(library, images) for images in batches]
    results = [session.run(None, {"image": each})[0] for each in given]
    for images, array, logits in zip(batches, given, results, strict=True):
        assert (type(logits), logits.device) == (type(array), array.device)
        assert logits.tolist() == session.run(None, {"image": images})[0].tolist()


@needs_cuda
def test_cupy_runs_follow_the_callers_stream(digits, held_out):
    cupy = pytest.importorskip("cupy")
    session, images = qfuse.InferenceSession(digits, "cuda"), held_out[0][:7]
    source, given = cupy.asarray(images), cupy.zeros(images.shape, np.float32)
    session.run(None, {"image": given})
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # A run on any other stream would read the zeros.
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        cupy.copyto(given, source)
        logits = session.run(None, {"image": given})[0].get()
    assert_array_equal(logits, session.run(None, {"image": images})[0])


@needs_cuda
def test_cuda_runs_follow_the_callers_stream(digits, held_out):
    session, images = qfuse.InferenceSession(digits, "cuda"), held_out[0][:7]
    source = torch.tensor(images, device="cuda")
    given = torch.zeros_like(source)
    session.run(None, {"image": given})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A run on any other stream would read the zeros.
        torch.cuda._sleep(200_000_000)
        logits = session.run(None, {"image": given.copy_(source)})[0].cpu()
    assert_array_equal(logits.numpy(), session.run(None, {"image": images})[0])


@needs_cuda
def test_cuda_graphs_capture_a_run(digits, held_out):
    session, images = qfuse.InferenceSession(digits, "cuda"), held_out[0][:7]
    feed = {"image": torch.zeros(images.shape, device="cuda")}
    session.prepare(feed)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (logits,) = session.run(None, feed)
    feed["image"].copy_(torch.tensor(images))
    graph.replay()
    assert_array_equal(logits.cpu().numpy(), session.run(None, {"image": images})[0])
