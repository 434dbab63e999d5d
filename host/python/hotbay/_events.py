"""A host's events."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from hotbay import _core
from hotbay._awaiting import result_of
from hotbay._errors import invalid
from hotbay._handle import Handle


class Subscription(Handle):
    """A host's events, from `Host.events`, for one `for` or `async for` at a time.

    Each is a dictionary with the keys of a line of `hotbay run --json`. They end when the host is
    closed. A reader that is 1,024 behind loses the oldest, and gets a `missed` event.
    """

    def __init__(self, core: _core.Events) -> None:
        self._core, self._reading = core, Lock()

    @contextmanager
    def _read(self) -> Iterator[_core.Task[str | None]]:
        if not self._reading.acquire(blocking=False):
            help = "give each reader its own `Host.events()`"
            raise invalid("another reader is waiting for these events", help)
        try:
            yield self._core.next()
        finally:
            self._reading.release()

    def get(self, timeout: float | None = None) -> dict[str, Any] | None:
        """The next event, or `None` at their end. After `timeout` seconds, `TimedOutError`."""
        with self._read() as task:
            text = task.wait(timeout)
        return None if text is None else dict(json.loads(text))

    def __iter__(self) -> Subscription:
        return self

    def __next__(self) -> dict[str, Any]:
        if (event := self.get()) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Subscription:
        return self

    async def __anext__(self) -> dict[str, Any]:
        with self._read() as task:
            text = await result_of(task)
        if text is None:
            raise StopAsyncIteration
        return dict(json.loads(text))

    def __repr__(self) -> str:
        return "<hotbay.Subscription>"
