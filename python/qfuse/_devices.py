"""Listing devices, and opening them by name."""

import functools
import re
from dataclasses import dataclass

from qfuse import _libraries, _native
from qfuse._native import Error


@dataclass(frozen=True)
class DeviceInfo:
    """A kind of device: its hardware and libraries if it is available, or else what is missing."""

    name: str
    available: bool
    description: str


def devices() -> list[DeviceInfo]:
    """Every kind of device, the usually fastest first."""
    return [_describe(kind) for kind in _native.DEVICE_KINDS]


def _describe(kind: str) -> DeviceInfo:
    try:
        return DeviceInfo(kind, True, open_device(kind).description)
    except Error as error:
        return DeviceInfo(kind, False, str(error).removeprefix(f"device {kind}: "))


def split_name(name: str) -> tuple[str, int]:
    """The kind and the ordinal in a name such as `cpu` or `cuda:1`."""
    numbered = re.fullmatch(r"(cuda|vulkan):(\d{1,4})", name)
    return (numbered[1], int(numbered[2])) if numbered else (name, 0)


@functools.cache
def open_device(name: str, threads: int | None = None) -> _native.Device:
    _libraries.load()
    return _native.Device(*split_name(name), threads)
