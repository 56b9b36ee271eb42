import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import qfuse

ASSETS = Path(__file__).parents[2] / "assets"

# The tests leave the user's kernels and tuning results alone.
_cache = tempfile.TemporaryDirectory()
os.environ["QFUSE_CACHE_DIR"] = _cache.name
# JAX would take three quarters of a GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    found = next(each for each in qfuse.devices() if each.name == request.param)
    if found.name == "cuda" and not found.available:
        pytest.skip(found.description)
    return found.name


@pytest.fixture(scope="session")
def digits():
    return ASSETS / "digits.onnx"


@pytest.fixture(scope="session")
def held_out():
    """Images, and ONNX Runtime's logits for them."""
    with np.load(ASSETS / "digits_held_out.npz") as arrays:
        return arrays["image"], arrays["logits"]


@pytest.fixture(scope="session")
def session(digits, device):
    return qfuse.InferenceSession(digits, device)
