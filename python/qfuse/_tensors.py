"""Runs on the tensors of other array libraries, in their own memory and on their own streams."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qfuse import _native
from qfuse._devices import split_name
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


class Library(ABC):
    """One array library on one device."""

    # `cpu` or `cuda:N`.
    device: str
    # The CUDA stream to queue work on.
    stream: int | None = None
    # Whether the library orders its work and its reuse of memory on that stream. If it does not, a
    # run must be waited for.
    is_stream_ordered = False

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
    def locate(self, tensor: Tensor) -> tuple[int, bool]:
        """The first element's address, and whether the tensor is row-major."""

    @abstractmethod
    def to_numpy(self, value: Tensor) -> NDArray[Any]: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Tensor: ...

    def run(
        self,
        session: _native.Session,
        device: str,
        types: Mapping[str, np.dtype[Any]],
        values: Sequence[Tensor],
    ) -> list[Tensor]:
        """Runs a session on `device`, whose inputs have these names and types."""
        if self.device != "cpu" and split_name(self.device) != split_name(device):
            raise Error(f"the inputs are on {self.device}, but the session is on {device}")
        ports = zip(types.items(), values, strict=True)
        borrowed = [self._borrow(name, value, dtype) for (name, dtype), value in ports]
        inputs = [(address, tuple(tensor.shape)) for address, tensor in borrowed]
        results, outputs = [], []
        for dtype, shape in session.describe(self.stream, inputs):
            results.append(self.empty(shape, TYPES[dtype].numpy))
            outputs.append((self.locate(results[-1])[0], dtype, shape))
        session.run_on(self.stream, inputs, outputs, not self.is_stream_ordered)
        return results

    def _borrow(self, name: str, value: Tensor, dtype: np.dtype[Any]) -> tuple[int, Tensor]:
        """The address of an input that kernels can read, and the tensor that holds that memory."""
        if not self.owns(value):
            value = self.from_numpy(as_array(name, value, dtype))
        given = self.dtype(value)
        if given == dtype:
            address, is_row_major = self.locate(value)
            if is_row_major and address % _ALIGNMENT == 0:
                return address, value
        # Narrowing an integer would need its value, which may still be in the making on a GPU.
        elif is_float(given) != is_float(dtype) or not (
            is_float(given) or np.can_cast(given, dtype)
        ):
            raise wrong_type(name, given, dtype)
        copy = self.copy(value, dtype)
        address, is_row_major = self.locate(copy)
        if not is_row_major or self.dtype(copy) != dtype:
            raise Error(f"the input {name!r} could not be copied to a row-major tensor of {dtype}")
        return address, copy


class Torch(Library):
    is_stream_ordered = True

    def __init__(self, first: Tensor) -> None:
        self._torch, self._place = sys.modules["torch"], first.device
        self.device = str(first.device)
        if first.is_cuda:
            self.stream = self._torch.cuda.current_stream(first.device).cuda_stream
        elif not first.is_cpu:
            raise Error(f"tensors on the device {first.device} are not supported")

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
        return self._torch.empty(shape, dtype=self._torch_type(dtype), device=self._place)

    def copy(self, tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return self.empty(tensor.shape, dtype).copy_(tensor.detach())

    def locate(self, tensor: Tensor) -> tuple[int, bool]:
        return tensor.data_ptr(), tensor.is_contiguous() and not tensor.is_neg()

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

    def _torch_type(self, dtype: np.dtype[Any]) -> object:
        # `dtype.name` is computed in Python, and takes microseconds.
        return getattr(self._torch, _NAMES[dtype])


_NAMES = {each.numpy: each.numpy.name for each in TYPES.values()}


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
        if kind in _DLPACK_CUDA:
            self.stream = _LEGACY_STREAM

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

    def locate(self, tensor: Tensor) -> tuple[int, bool]:
        # Exporting makes the stream wait for whatever is still writing the tensor.
        return _native.read_dlpack(tensor.__dlpack__(stream=self.stream))

    def to_numpy(self, value: Tensor) -> NDArray[Any]:
        return np.asarray(value)

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return self._namespace.asarray(array, **self._placement)


class CuPy(ArrayApi):
    """CuPy allocates on its current device, and has a current stream."""

    is_stream_ordered = True

    def __init__(self, first: Tensor) -> None:
        self._first, self._namespace, self._placement = first, sys.modules["cupy"], {}
        self.device = f"cuda:{first.device.id}"
        if self._namespace.cuda.Device().id != first.device.id:
            raise Error(f"the inputs are on {self.device}, which is not CuPy's current device")
        self.stream = self._namespace.cuda.get_current_stream().ptr or _LEGACY_STREAM

    def to_numpy(self, value: Tensor) -> NDArray[Any]:
        return np.asarray(self._namespace.asnumpy(value))


def library_of(values: Sequence[object]) -> Library | None:
    """The library of the first value that is a tensor, or None if all are for NumPy to read."""
    for value in values:
        if isinstance(value, np.ndarray | np.generic):
            continue
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return Torch(value)
        if "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray):
            return CuPy(value)
        if hasattr(value, "__dlpack__") and hasattr(value, "__array_namespace__"):
            return ArrayApi(value)
    return None
