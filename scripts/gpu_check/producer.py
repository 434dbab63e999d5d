"""A DLPack producer over any address, written from the specification and with no library."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

Deleter = ctypes.CFUNCTYPE(None, c_void_p)
F32, BF16 = (2, 32, 1), (4, 16, 1)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Plain(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def python_function(name: str, result: Any, *params: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


new_capsule = python_function(
    "PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p
)
open_capsule = python_function("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)


class Producer:
    """Without a `version`, it is from before DLPack 1.0."""

    def __init__(
        self,
        address: int,
        shape: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        device: tuple[int, int] = (1, 0),
        dtype: tuple[int, int, int] = F32,
        byte_offset: int = 0,
        version: tuple[int, int] | None = (1, 0),
        flags: int = 0,
    ) -> None:
        sizes = c_int64 * len(shape)
        steps = None if strides is None else sizes(*strides)
        self.tensor = Tensor(address, device, len(shape), *dtype, sizes(*shape), steps, byte_offset)
        self.device, self.version, self.flags = device, version, flags
        self.given: list[ctypes.Structure] = []
        # The thread of each call of the deleter.
        self.deleted_on: list[int] = []
        self.deleter = Deleter(lambda _: self.deleted_on.append(threading.get_ident()))

    def order_before(self, stream: int | None) -> None:
        """Makes the consumer's stream wait for the work that has been queued on the tensor."""

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, *, stream: int | None = None, **newer: Any) -> Any:
        if newer and self.version is None:
            raise TypeError(f"__dlpack__ has no keywords {list(newer)}")
        self.order_before(stream)
        if self.version is None or newer.get("max_version") is None:
            self.given.append(Plain(self.tensor, None, self.deleter))
            return new_capsule(ctypes.addressof(self.given[-1]), b"dltensor", None)
        self.given.append(Versioned(self.version, None, self.deleter, self.flags, self.tensor))
        return new_capsule(ctypes.addressof(self.given[-1]), b"dltensor_versioned", None)
