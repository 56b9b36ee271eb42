"""Loads oneDNN and NVRTC from their wheels.

Wheels put them outside the loader's path. The native module asks for them by name, and the loader
answers with the copy that the process already holds.
"""

import contextlib
import ctypes
import functools
import os
from importlib import metadata


@functools.cache
def load() -> None:
    """Loads each library that is installed, unless the environment names another copy."""
    if not os.environ.get("QFUSE_ONEDNN"):
        _load_from("onednn-cpu-gomp", "libdnnl.so.3")
    if not os.environ.get("QFUSE_NVRTC"):
        for wheel in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"):
            _load_from(wheel, "libnvrtc-builtins.so.*", "libnvrtc.so.*")


def _load_from(wheel: str, *patterns: str) -> None:
    # A missing library only makes its device unavailable, and opening that device says why.
    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files(wheel) or []:
            if any(file.match(pattern) for pattern in patterns):
                ctypes.CDLL(str(file.locate()))
