"""Taking the tensors of one call of a built-in op or a kernel, and making its results."""

from collections.abc import Iterable

from hotbay import _core
from hotbay._array import Array
from hotbay._errors import invalid
from hotbay._types import Tensor


def shape_of(operand: _core.Array) -> tuple[int, ...]:
    return tuple(operand._layout()[1])


def type_of(operand: _core.Array) -> str:
    return operand._layout()[0]


def take(
    stream: _core.Stream,
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...] | None = None,
    *,
    writes: bool = False,
) -> _core.Array:
    """The tensor's elements, for this call alone."""
    operand = stream.take(name, tensor, writes)
    if shape is not None and shape_of(operand) != shape:
        message = f"`{name}` has the shape {shape_of(operand)}, not {shape}"
        raise invalid(message, "reshape it; hotbay does not broadcast")
    return operand


def result(
    stream: _core.Stream, inputs: Iterable[_core.Array], dtype: str, shape: tuple[int, ...]
) -> Array:
    """A new array: on the device if any of the inputs is, and else in the process's memory."""
    if all(it._device() is None and it._dlpack_device()[0] == 1 for it in inputs):
        return Array(_core.Array._in_host(dtype, shape))
    return Array(stream.allocate(dtype, shape, False))
