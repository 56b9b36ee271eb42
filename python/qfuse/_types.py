"""Element types, and the conversion of arrays to them."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from qfuse._native import Error


class ElementType(NamedTuple):
    numpy: np.dtype[Any]
    onnx_name: str


# By qfuse's own name for each.
TYPES = {
    "s8": ElementType(np.dtype(np.int8), "int8"),
    "u8": ElementType(np.dtype(np.uint8), "uint8"),
    "s32": ElementType(np.dtype(np.int32), "int32"),
    "s64": ElementType(np.dtype(np.int64), "int64"),
    "bool": ElementType(np.dtype(np.bool_), "bool"),
    "f16": ElementType(np.dtype(np.float16), "float16"),
    "bf16": ElementType(np.dtype(ml_dtypes.bfloat16), "bfloat16"),
    "f32": ElementType(np.dtype(np.float32), "float"),
}
BFLOAT16 = TYPES["bf16"].numpy


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def as_array(name: str, value: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A row-major array of `dtype`. Floats are rounded to it; integers must fit it exactly."""
    try:
        array = np.asarray(value, order="C")
    except (TypeError, ValueError) as error:
        raise Error(f"the input {name!r} is not an array: {error}") from None
    if array.dtype == dtype:
        return array
    is_integer = array.dtype.kind in "iub"
    # An array of bytes for a float input is usually an image that has not been normalized.
    is_list_of_numbers = is_integer and not isinstance(value, np.ndarray)
    if is_float(dtype) and (is_float(array.dtype) or is_list_of_numbers):
        return array.astype(dtype)
    if is_float(dtype) or not is_integer:
        raise wrong_type(name, array.dtype, dtype)
    converted = array.astype(dtype)
    if not np.array_equal(converted, array):
        raise Error(f"the input {name!r} has values that do not fit the model's type, {dtype}")
    return converted


def wrong_type(name: str, given: object, expected: object) -> Error:
    return Error(f"the input {name!r} has the type {given}, but the model expects {expected}")
