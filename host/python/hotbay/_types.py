"""The types of arguments, and the names of element types."""

from collections.abc import Sequence
from numbers import Integral
from operator import index
from typing import Any, SupportsIndex, TypeAlias

from hotbay._errors import invalid

# Anything that has DLPack or the buffer protocol. Before Python 3.12 no type says the latter.
Tensor: TypeAlias = Any
# A name such as "float32", or a type of NumPy's or PyTorch's.
DType: TypeAlias = object
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

LONG_NAMES = {
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


def type_name(dtype: DType) -> str:
    """The host's name for a type. Python takes only long names, since NumPy's `i8` has 64 bits."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in _SHORT_NAMES:
        raise invalid(f"{dtype!r} is no type of element", f"use one of {', '.join(_SHORT_NAMES)}")
    return _SHORT_NAMES[name]


def plain_number(number: Any, is_real: bool | None = None) -> float:
    """Python's own `int` or `float`. Without `is_real`, it is an `int` if the number is one."""
    if is_real is None:
        is_real = not isinstance(number, Integral)
    if is_real and not hasattr(number, "__float__"):
        raise TypeError(f"{number!r} is no number")
    return float(number) if is_real else index(number)


def lengths(shape: Shape) -> tuple[int, ...]:
    return tuple(map(index, shape)) if isinstance(shape, Sequence) else (index(shape),)


def checked_shape(shape: Shape) -> tuple[int, ...]:
    sizes = lengths(shape)
    if not all(0 <= size < 1 << 63 for size in sizes):
        raise invalid(f"no array has the shape {sizes}", "correct the shape")
    return sizes
