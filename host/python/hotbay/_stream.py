"""Streams: memory, transfers and the built-in ops."""

from __future__ import annotations

from collections.abc import Generator
from time import monotonic
from typing import TYPE_CHECKING, Any

from hotbay import _core
from hotbay._array import Array
from hotbay._awaiting import result_of
from hotbay._errors import invalid
from hotbay._handle import Handle
from hotbay._kernel import Kernel
from hotbay._op import Op
from hotbay._operands import result, shape_of, take, type_of
from hotbay._types import DType, Shape, Tensor, checked_shape, plain_number, type_name

if TYPE_CHECKING:
    from typing_extensions import Self

    from hotbay._device import Device


class StreamEvent(Handle):
    """A point in a stream, from `Stream.record`. It can be awaited."""

    def __init__(self, core: _core.Event, device: Device) -> None:
        self._core, self._device = core, device

    @property
    def is_done(self) -> bool:
        """Whether the work before it has ended. If that work failed, this raises its error."""
        return self._core.is_done()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it has happened, for at most `timeout` seconds."""
        self._core.wait().wait(timeout)

    def seconds_since(self, earlier: StreamEvent) -> float:
        """Wait for two events of one device, and return the time between them."""
        earlier.wait()
        self.wait()
        return self._core.seconds_since(earlier._core)

    def __await__(self) -> Generator[Any, None, None]:
        return result_of(self._core.wait()).__await__()

    def __repr__(self) -> str:
        return f"<hotbay.StreamEvent on {self._device.id}>"


class Stream(Handle):
    """A queue of work on one device, from `Device.stream`. Leaving a `with` block waits for it.

    Work on the device's own arrays is queued. A call that uses another library's tensor, or an
    array that another library has, is finished when it returns. Each op returns its `out`, which
    it allocates if none is given.
    """

    def __init__(self, device: Device) -> None:
        self._core, self._device = _core.Stream(device._core), device

    @property
    def device(self) -> Device:
        """Its device."""
        return self._device

    def empty(self, shape: Shape, dtype: DType = "float32") -> Array:
        """Allocate an array on the device, with arbitrary values."""
        return Array(self._core.allocate(type_name(dtype), checked_shape(shape), False))

    def zeros(self, shape: Shape, dtype: DType = "float32") -> Array:
        """Allocate zeros on the device."""
        return Array(self._core.allocate(type_name(dtype), checked_shape(shape), True))

    def upload(self, source: Tensor) -> Array:
        """Copy a tensor to a new array on the device."""
        taken = take(self._core, "source", source)
        array = Array(self._core.allocate(type_of(taken), shape_of(taken), False))
        self._core.copy(taken, array)
        return array

    def download(self, source: Array) -> Array:
        """Wait for the stream, and copy an array to a new one in the process's memory."""
        return Array(self._core.download(source))

    def copy(self, source: Tensor, out: Tensor) -> Tensor:
        """Copy between two tensors of one type and shape. One may be on another device."""
        self._core.copy(
            take(self._core, "source", source), take(self._core, "out", out, writes=True)
        )
        return out

    def fill(self, out: Tensor, value: float) -> Tensor:
        """Set every element."""
        value = plain_number(value)
        self._core.fill(take(self._core, "out", out, writes=True), value)
        return out

    def add(self, a: Tensor, b: Tensor, out: Tensor = None) -> Tensor:
        """`out = a + b`. To add in place, use `axpy`."""
        return self._combine(False, a, b, out)

    def mul(self, a: Tensor, b: Tensor, out: Tensor = None) -> Tensor:
        """`out = a * b`, element by element."""
        return self._combine(True, a, b, out)

    def _combine(self, is_product: bool, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        left = take(self._core, "a", a)
        right = take(self._core, "b", b, shape_of(left))
        out, target = self._output(out, [left, right], None, shape_of(left))
        self._core.combine(is_product, left, right, target)
        return out

    def axpy(self, alpha: float, x: Tensor, y: Tensor) -> Tensor:
        """`y = alpha * x + y`. It returns `y`."""
        alpha = plain_number(alpha)
        source = take(self._core, "x", x)
        self._core.axpy(alpha, source, take(self._core, "y", y, shape_of(source), writes=True))
        return y

    def sum(self, x: Tensor, out: Tensor = None, *, dtype: DType = None) -> Tensor:
        """The sums along the last axis. They may be stored as float32 for half types, or in 64 bits."""
        return self._reduce(False, x, out, dtype)

    def max(self, x: Tensor, out: Tensor = None) -> Tensor:
        """The greatest elements along the last axis. NaN wins."""
        return self._reduce(True, x, out, None)

    def _reduce(self, is_max: bool, x: Tensor, out: Tensor, dtype: DType) -> Tensor:
        source = take(self._core, "x", x)
        out, target = self._output(out, [source], dtype, shape_of(source)[:-1])
        self._core.reduce(is_max, source, target)
        return out

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor = None,
        *,
        alpha: float = 1,
        beta: float = 0,
        dtype: DType = None,
    ) -> Tensor:
        """`out = alpha * a @ b + beta * out`, for matrices or batches of them.

        A transposed view costs no copy. `dtype` is as for `sum`.
        """
        alpha, beta = plain_number(alpha, True), plain_number(beta, True)
        factors = [take(self._core, "a", a), take(self._core, "b", b)]
        left, right = map(shape_of, factors)
        batches = {shape[0] for shape in (left, right) if len(shape) == 3}
        if {len(left), len(right)} - {2, 3} or left[-1] != right[-2] or len(batches) > 1:
            help = "pass [m, k] and [k, n]; either may have a batch's axis first"
            raise invalid(f"the shapes {left} and {right} have no product", help)
        if beta and out is None:
            raise invalid("`beta` scales an `out` that was not given", "pass `out`")
        (m, k), n = left[-2:], right[-1]
        out, target = self._output(out, factors, dtype, (*batches, m, n))
        self._core.matmul((*factors, target), (*(batches or [1]), m, k, n), (alpha, beta))
        return out

    def _output(
        self, out: Tensor, inputs: list[_core.Array], dtype: DType, shape: tuple[int, ...]
    ) -> tuple[Tensor, _core.Array]:
        name = type_of(inputs[0]) if dtype is None else type_name(dtype)
        if out is None:
            out = result(self._core, inputs, name, shape)
        target = take(self._core, "out", out, shape, writes=True)
        if dtype is not None and type_of(target) != name:
            raise invalid(f"`out` holds {type_of(target)}, not {name}", "leave `dtype` out")
        return out, target

    def call(self, op: Op | Kernel, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a named op or a kernel on this stream."""
        if not isinstance(op, (Op, Kernel)):
            raise TypeError(f"{op!r} is no hotbay.Op or hotbay.Kernel")
        return op._call_on(self._core, arguments, keywords)

    @property
    def is_idle(self) -> bool:
        """Whether all queued work has ended. A failure is kept for the next wait."""
        return self._core.is_idle()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the queued work, and raise its first failure since the last wait.

        After `timeout` seconds it raises `TimedOutError`, and the work goes on.
        """
        start = monotonic()
        if not self._core.synchronize_briefly(timeout):
            self._core.synchronize().wait(timeout and timeout - (monotonic() - start))

    async def synchronize_async(self) -> None:
        """`synchronize`, without holding up the event loop."""
        await result_of(self._core.synchronize())

    def record(self) -> StreamEvent:
        """Make an event that happens when the work queued so far has ended."""
        return StreamEvent(self._core.record(), self._device)

    def wait_for(self, event: StreamEvent) -> None:
        """Hold back later work until `event` has happened. For another device's, the call waits."""
        if event._device != self._device:
            event.wait()
        self._core.wait_for(event._core)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.synchronize()

    def __repr__(self) -> str:
        return f"<hotbay.Stream on {self._device.id}>"
