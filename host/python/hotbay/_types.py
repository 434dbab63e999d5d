"""The types of arguments, and the names of element types."""

from collections.abc import Sequence
from operator import index
from typing import Any, SupportsIndex, TypeAlias

from hotbay._errors import invalid

# Anything that has DLPack or the buffer protocol. Before Python 3.12 no type says the latter.
Tensor: TypeAlias = Any
# A name such as "f32" or "float32", or a type of NumPy's or PyTorch's.
DType: TypeAlias = object
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

LONG_NAMES = {
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {name: short for short, long in LONG_NAMES.items() for name in (short, long)}


def type_name(dtype: DType) -> str:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in _NAMES:
        raise invalid(f"{dtype!r} is no type of element", f"use one of {', '.join(LONG_NAMES)}")
    return _NAMES[name]


def lengths(shape: Shape) -> tuple[int, ...]:
    return tuple(map(index, shape)) if isinstance(shape, Sequence) else (index(shape),)


def checked_shape(shape: Shape) -> tuple[int, ...]:
    sizes = lengths(shape)
    if not all(0 <= size < 1 << 63 for size in sizes):
        raise invalid(f"no array has the shape {sizes}", "correct the shape")
    return sizes
