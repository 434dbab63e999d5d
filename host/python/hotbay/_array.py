"""Arrays, their views, and handing them to other libraries."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from math import prod
from operator import index as as_index
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from hotbay import _core
from hotbay._errors import invalid
from hotbay._handle import Handle
from hotbay._types import LONG_NAMES, Shape, checked_shape, lengths

if TYPE_CHECKING:
    from hotbay._device import Device

_Index: TypeAlias = SupportsIndex | slice | EllipsisType
_CPU, _CUDA = (1, 0), 2


def _flat(arguments: tuple[Shape, ...]) -> tuple[int, ...]:
    """As in NumPy, the numbers may come one by one or in one sequence."""
    return tuple(number for argument in arguments for number in lengths(argument))


class Array(Handle, _core.Array, _core.Exporter):
    """Elements with a type and a shape, on a device or in the process's own memory.

    Streams and ops make arrays. `numpy.from_dlpack`, `torch.from_dlpack` and `memoryview` use the
    elements in place, once the work queued on them has ended.
    """

    __slots__ = ("__weakref__",)

    @property
    def dtype(self) -> str:
        """The type of its elements, such as `float32`."""
        return LONG_NAMES[self._layout()[0]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self._layout()[1])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def device(self) -> Device | None:
        """Its device, or `None` if it is in the process's own memory and belongs to no host."""
        from hotbay._device import Device

        device = self._device()
        return device and Device(device)

    @property
    def is_frozen(self) -> bool:
        """Whether it can only be read."""
        return self._is_read_only()

    def freeze(self) -> Array:
        """Make an array on a device read-only for good, with all its views, and return it.

        An isolated backend's worker cannot damage it then, even as it crashes.
        """
        self._freeze()
        return self

    def reshape(self, *shape: Shape) -> Array:
        """A view with another shape, in which one length may be -1."""
        sizes = wanted = _flat(shape)
        others = prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and others:
            sizes = tuple(self.size // others if size == -1 else size for size in sizes)
        if prod(checked_shape(sizes)) != self.size:
            message = f"{self.size} elements do not fill the shape {wanted}"
            raise invalid(message, "correct the shape")
        if not self._is_dense():
            raise invalid("the view's elements do not lie side by side", "reshape its whole array")
        return Array(self._view(0, sizes, None))

    def transpose(self, *axes: Shape) -> Array:
        """A view with its axes in this order, or else reversed."""
        _, shape, steps = self._layout()
        order = [at + len(shape) if at < 0 else at for at in _flat(axes)]
        order = order or list(reversed(range(len(shape))))
        if sorted(order) != list(range(len(shape))):
            raise invalid(f"{order} is no order of {len(shape)} axes", "name each axis once")
        return Array(self._view(0, [shape[at] for at in order], [steps[at] for at in order]))

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Array:
        """A view, by whole numbers and by slices that go forwards."""
        _, shape, steps = self._layout()
        parts = list(index) if isinstance(index, tuple) else [index]
        gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        del parts[gap : gap + 1]
        if len(parts) > len(shape):
            raise IndexError(f"the array has {len(shape)} axes, not {len(parts)}")
        parts[gap:gap] = [slice(None)] * (len(shape) - len(parts))
        offset, kept = 0, []
        for part, length, step in zip(parts, shape, steps, strict=True):
            if isinstance(part, slice):
                places = range(length)[part]
                if places.step < 0:
                    raise invalid("a view cannot go backwards", "use a positive step")
                offset += places.start * step
                kept.append((len(places), step * min(places.step, length)))
            elif part is ... or isinstance(part, bool) or not -length <= as_index(part) < length:
                raise IndexError(f"{part} is no index of an axis of {length}")
            else:
                offset += as_index(part) % length * step
        return Array(self._view(offset, [size for size, _ in kept], [step for _, step in kept]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[at] for at in range(len(self)))

    def item(self) -> int | float:
        """Wait for the array's only element, and return it."""
        return self._item()

    # Without these, Python would read the array's bytes as text, or go by its length.
    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __contains__(self, value: object) -> bool:
        raise TypeError("a hotbay.Array cannot be searched; use numpy.asarray")

    def __repr__(self) -> str:
        device = self._device()
        place = f"on {device.id()}" if device else "in the process's memory"
        frozen = ", frozen" if self.is_frozen else ""
        return f"<hotbay.Array {self.dtype}{list(self.shape)} {place}{frozen}>"

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        """Let `numpy.asarray` download an array that it cannot use in place."""
        if self.dtype == "bfloat16":
            raise TypeError("NumPy has no bfloat16; use torch.from_dlpack")
        if copy is False:
            raise ValueError("the array cannot be used in place, and `copy` is False")
        return import_module("numpy").asarray(memoryview(Array(self._download())), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. The array's queued work has ended, so any `stream` may use it."""
        own = self._dlpack_device()
        target = own if dl_device is None else tuple(dl_device)
        is_versioned = max_version is not None and max_version[0] >= 1
        if target not in (own, _CPU) or target != _CPU and target[0] != _CUDA:
            raise BufferError(f"{self!r} cannot go to the device {target}; ask for the CPU")
        if stream is not None and (target == _CPU or stream == 0 or stream < -1):
            raise ValueError(f"{stream} is no stream of the device {target}")
        # The older kind of capsule cannot say that its tensor is read-only.
        if not copy and target == own and self.is_frozen and not is_versioned:
            raise BufferError("a frozen array needs a consumer of DLPack 1.0, or `copy=True`")
        capsule = None if copy or target != own else self._capsule(is_versioned, False)
        if capsule is not None:
            return capsule
        if copy is False:
            raise BufferError(f"{self!r} cannot be lent in place, and `copy` is False")
        copied = self._download() if target == _CPU else self._copy_on_device()
        capsule = copied._capsule(is_versioned, True)
        if capsule is None:
            raise BufferError(f"the backend of {self!r} lends no addresses; ask for the CPU")
        return capsule

    def _copy_on_device(self) -> _core.Array:
        device = self._device()
        assert device is not None
        stream = _core.Stream.for_call(device, False)
        copied = stream.allocate(self._layout()[0], self.shape, False)
        stream.copy(self if self._is_dense() else self._download(), copied)
        return copied
