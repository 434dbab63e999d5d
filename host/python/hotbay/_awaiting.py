"""Awaiting the host's tasks on asyncio's loop.

The host's threads never enter Python. They ring a bell, whose descriptor the loop watches.
"""

from itertools import count
from typing import TYPE_CHECKING, TypeVar

from hotbay import _core

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

T = TypeVar("T")

_tokens = count()


class _Listener:
    """One bell for all the waits on one loop. It lasts while there is any."""

    def __init__(self) -> None:
        self.bell = _core.Bell()
        self.waits: dict[int, Future[None]] = {}

    def wake(self) -> None:
        for token in self.bell.answer():
            if (future := self.waits.get(token)) is not None and not future.done():
                future.set_result(None)


_listeners: "dict[AbstractEventLoop, _Listener]" = {}


async def result_of(task: "_core.Task[T]") -> T:
    """Cancelling this cancels the task, and loses no result."""
    import asyncio

    loop, token = asyncio.get_running_loop(), next(_tokens)
    if loop not in _listeners:
        _listeners[loop] = _Listener()
        loop.add_reader(_listeners[loop].bell.fileno(), _listeners[loop].wake)
    listener = _listeners[loop]
    try:
        while True:
            listener.waits[token] = loop.create_future()
            if (answer := task.poll(listener.bell, token)) is not None:
                return answer[0]
            await listener.waits[token]
    finally:
        task.cancel()
        listener.waits.pop(token, None)
        if not listener.waits:
            loop.remove_reader(_listeners.pop(loop).bell.fileno())
