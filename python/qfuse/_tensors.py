"""Runs on the tensors of other array libraries, in their own memory and on their own streams."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qfuse import _native
from qfuse._native import Error
from qfuse._types import BFLOAT16, TYPES, as_array, is_float, wrong_type

# A tensor of a library that is not imported here.
Tensor: TypeAlias = Any

# The devices that work on the host's own memory.
HOST_DEVICES = ("cpu", "reference")

# Kernels expect each tensor to start at a multiple of this many bytes.
_ALIGNMENT = 16

# DLPack's device types for host memory, pinned or not, and for CUDA memory, managed or not.
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)

# DLPack's name for CUDA's legacy default stream, which is also a valid handle for it.
_LEGACY_STREAM = 1

_NUMPY_VALUES = (np.ndarray, np.generic)


class Library(ABC):
    """One array library on one device."""

    # `cpu` or `cuda:N`.
    device: str
    # Whether the library orders its work and its reuse of memory on `stream`. If it does not, a run
    # must be waited for.
    is_stream_ordered = False

    @abstractmethod
    def stream(self) -> int | None:
        """The CUDA stream to queue work on."""

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Tensor) -> np.dtype[Any]: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor: ...

    @abstractmethod
    def copy(self, tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """A new row-major tensor of this type."""

    @abstractmethod
    def address(self, value: Tensor, dtype: np.dtype[Any]) -> int | None:
        """Where the value starts, if it is a row-major tensor of this library, device and type."""

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[int | None, Tensor]:
        """A new tensor, after its address."""
        tensor = self.empty(shape, dtype)
        return self.address(tensor, dtype), tensor

    @abstractmethod
    def to_numpy(self, value: Tensor) -> NDArray[Any]: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Tensor: ...

    def run(
        self, session: _native.Session, types: Mapping[str, np.dtype[Any]], feed: Mapping[str, Any]
    ) -> list[Tensor]:
        """Runs a session on this device, whose inputs have these names and types."""
        stream, inputs, copies = self.stream(), [], []
        for name, dtype in types.items():
            value = feed[name]
            address = self.address(value, dtype)
            if address is None or address % _ALIGNMENT:
                address, value = self._converted(name, value, dtype)
                copies.append(value)
            inputs.append((address, value.shape))
        results, outputs = [], []
        for type_name, shape in session.describe(stream, inputs):
            address, result = self.allocate(shape, TYPES[type_name].numpy)
            results.append(result)
            outputs.append((address or 0, type_name, shape))
        session.run_on(stream, inputs, outputs, not self.is_stream_ordered)
        return results

    def _converted(self, name: str, value: Tensor, dtype: np.dtype[Any]) -> tuple[int, Tensor]:
        """A copy of an input that kernels can read, after its address."""
        if not self.owns(value):
            value = self.from_numpy(as_array(name, value, dtype))
        given = self.dtype(value)
        # Narrowing an integer would need its value, which may still be in the making on a GPU.
        if is_float(given) != is_float(dtype) or not (is_float(given) or np.can_cast(given, dtype)):
            raise wrong_type(name, given, dtype)
        copy = self.copy(value, dtype)
        address = self.address(copy, dtype)
        if address is None:
            raise Error(f"the input {name!r} could not be copied to a row-major tensor of {dtype}")
        return address, copy


class Torch(Library):
    is_stream_ordered = True

    def __init__(self, place: Any) -> None:  # noqa: ANN401
        if place.type not in ("cpu", "cuda"):
            raise Error(f"tensors on the device {place} are not supported")
        self._torch, self._place, self.device = sys.modules["torch"], place, str(place)
        self._ordinal = place.index if place.type == "cuda" else None
        self._types = {each.numpy: getattr(self._torch, each.numpy.name) for each in TYPES.values()}

    def stream(self) -> int | None:
        # The public call builds a `Stream`, which takes as long as a kernel's launch.
        if self._ordinal is None:
            return None
        stream: int = self._torch._C._cuda_getCurrentRawStream(self._ordinal)
        return stream

    def owns(self, value: object) -> bool:
        if not isinstance(value, self._torch.Tensor):
            return False
        if value.device != self._place:
            raise Error(f"the inputs are on both {self._place} and {value.device}")
        return True

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        try:
            return np.dtype(str(tensor.dtype).removeprefix("torch."))
        except TypeError:
            raise Error(f"tensors of {tensor.dtype} are not supported") from None

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
        # PyTorch parses separate lengths microseconds faster than a list of them.
        lengths: Sequence[object] = shape or [()]
        return self._torch.empty(*lengths, dtype=self._types[dtype], device=self._place)

    def copy(self, tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return self.empty(tensor.shape, dtype).copy_(tensor.detach())

    def address(self, value: Tensor, dtype: np.dtype[Any]) -> int | None:
        is_readable = (
            isinstance(value, self._torch.Tensor)
            and value.dtype is self._types[dtype]
            and value.device == self._place
            and value.is_contiguous()
            and not value.is_neg()
        )
        return value.data_ptr() if is_readable else None

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[int | None, Tensor]:
        tensor = self.empty(shape, dtype)
        return tensor.data_ptr(), tensor

    def to_numpy(self, value: Tensor) -> NDArray[Any]:
        if not isinstance(value, self._torch.Tensor):
            return np.asarray(value)
        if value.dtype == self._torch.bfloat16:
            return self.to_numpy(value.view(self._torch.int16)).view(BFLOAT16)
        return np.asarray(value.numpy(force=True))

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        if array.dtype == BFLOAT16:
            return self.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(np.require(array, requirements="W")).to(self._place)


class ArrayApi(Library):
    """A library that speaks DLPack and allocates through the array API, as CuPy and JAX do."""

    def __init__(self, first: Tensor) -> None:
        kind, ordinal = first.__dlpack_device__()
        if kind not in _DLPACK_HOST + _DLPACK_CUDA:
            raise Error(f"DLPack's device type {int(kind)} is not supported")
        self._first = first
        self.device = "cpu" if kind in _DLPACK_HOST else f"cuda:{ordinal}"
        self._namespace = first.__array_namespace__()
        self._placement = {"device": first.device}

    def stream(self) -> int | None:
        return None if self.device == "cpu" else _LEGACY_STREAM

    def owns(self, value: object) -> bool:
        if not isinstance(value, type(self._first)):
            return False
        if value.__dlpack_device__() != self._first.__dlpack_device__():
            raise Error(f"the inputs are on both {self._first.device} and {value.device}")
        return True

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(tensor.dtype)
        return dtype

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
        tensor = self._namespace.empty(tuple(shape), dtype=dtype, **self._placement)
        # JAX narrows 64-bit types unless it has been told otherwise.
        if self.dtype(tensor) != dtype:
            raise Error(f"{self._namespace.__name__} cannot allocate an output of {dtype}")
        return tensor

    def copy(self, tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
        flat = self._namespace.reshape(tensor, (-1,)).astype(dtype, copy=True)
        return self._namespace.reshape(flat, tensor.shape)

    def address(self, value: Tensor, dtype: np.dtype[Any]) -> int | None:
        if not self.owns(value) or self.dtype(value) != dtype:
            return None
        # Exporting makes the stream wait for whatever is still writing the tensor.
        address, is_row_major = _native.read_dlpack(value.__dlpack__(stream=self.stream()))
        return address if is_row_major else None

    def to_numpy(self, value: Tensor) -> NDArray[Any]:
        return np.asarray(value)

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return self._namespace.asarray(array, **self._placement)


class CuPy(ArrayApi):
    """CuPy allocates on its current device, and has a current stream."""

    is_stream_ordered = True

    def __init__(self) -> None:
        self._namespace, self._placement = sys.modules["cupy"], {}
        self._ordinal = self._namespace.cuda.runtime.getDevice()
        self.device = f"cuda:{self._ordinal}"

    def stream(self) -> int | None:
        return int(self._namespace.cuda.get_current_stream().ptr)

    def owns(self, value: object) -> bool:
        if not isinstance(value, self._namespace.ndarray):
            return False
        if value.device.id != self._ordinal:
            raise Error(
                f"an input is on cuda:{value.device.id}, but CuPy's current device is {self.device}"
            )
        return True

    def address(self, value: Tensor, dtype: np.dtype[Any]) -> int | None:
        is_readable = self.owns(value) and value.dtype == dtype and value.flags.c_contiguous
        return value.data.ptr if is_readable else None

    def to_numpy(self, value: Tensor) -> NDArray[Any]:
        return np.asarray(self._namespace.asnumpy(value))


torch_on = functools.cache(Torch)


def library_of(values: Iterable[Tensor]) -> Library | None:
    """The library of the first value that is a tensor, or None if all are for NumPy to read."""
    for value in values:
        if isinstance(value, _NUMPY_VALUES):
            continue
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return torch_on(value.device)
        if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
            return CuPy()
        if hasattr(value, "__dlpack__") and hasattr(value, "__array_namespace__"):
            return ArrayApi(value)
    return None
