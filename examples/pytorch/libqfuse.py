"""As much of qfuse.h as the client needs, for ctypes."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any, ClassVar

CUDA, CPU = 1, 3
LINEAR = 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("dtype", c_int),
        ("layout", c_int),
        ("rank", c_size_t),
        ("dims", c_size_t * 8),
        ("strides", c_size_t * 8),
        ("alignment", c_size_t),
    )


class Growable(ctypes.Structure):
    """A struct that starts with its own size."""

    _fields_: ClassVar[tuple[tuple[str, Any], ...]] = (("struct_size", c_size_t),)

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class DeviceOptions(Growable):
    _fields_ = (("kind", c_int), ("ordinal", c_size_t), ("threads", c_size_t))


class Operand(Growable):
    pass


class Quantization(Growable):
    _fields_ = (
        ("scale", c_float),
        ("zero_point", c_int32),
        ("scales", POINTER(Operand)),
        ("zero_points", POINTER(Operand)),
    )


Operand._fields_ = (
    ("tensor", Tensor),
    ("is_constant", c_uint32),
    ("value", c_uint32),
    ("quantization", POINTER(Quantization)),
)


class Operation(Growable):
    _fields_ = (
        ("op", c_int),
        ("operands", POINTER(Operand)),
        ("operand_count", c_size_t),
        ("post_ops", c_char_p),
        ("arguments", POINTER(Operand)),
        ("argument_count", c_size_t),
        ("result", POINTER(Operand)),
        ("old_quantization", POINTER(Quantization)),
        ("kernel", c_size_t * 2),
        ("stride", c_size_t * 2),
        ("dilation", c_size_t * 2),
        ("pad_before", c_size_t * 2),
        ("pad_after", c_size_t * 2),
        ("groups", c_size_t),
        ("axis", c_size_t),
        ("gate", c_char_p),
        ("scores", c_char_p),
        ("probabilities", c_char_p),
        ("epsilon", c_float),
        ("fill", c_float),
    )


class ProgramInfo(Growable):
    _fields_ = (
        ("inputs", POINTER(Tensor)),
        ("input_names", POINTER(c_char_p)),
        ("input_count", c_size_t),
        ("outputs", POINTER(Tensor)),
        ("output_names", POINTER(c_char_p)),
        ("output_count", c_size_t),
        ("workspace_bytes", c_size_t),
        ("steps", c_char_p),
        ("step_count", c_size_t),
    )


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.qfuse_last_error.restype = c_char_p

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function that returns a status, and raises its failure."""
        if self._library[f"qfuse_{name}"](*arguments) != 0:
            raise RuntimeError(self._library.qfuse_last_error().decode())

    def create(self, name: str, *arguments: object) -> c_void_p:
        """Calls a function whose last argument receives a handle."""
        handle = c_void_p()
        self.call(name, *arguments, byref(handle))
        return handle

    def destroy(self, **handles: c_void_p) -> None:
        """Destroys handles, each named by its kind."""
        for kind, handle in handles.items():
            self._library[f"qfuse_{kind}_destroy"](handle)

    def tensor(self, device: c_void_p | None, capsule: object) -> Tensor:
        """Borrows the memory of a DLPack capsule. Its DLManagedTensor starts with a DLTensor."""
        signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
        managed = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        tensor = Tensor()
        self.call("tensor_from_dlpack", device, c_void_p(managed), byref(tensor))
        return tensor
