"""What the package does once for a process: carrying logs to `logging`, forks, and exiting.

The host's threads never enter Python. They queue their records, and a Python thread emits those
while any host is open.
"""

import atexit
import logging
import os
import select
from collections.abc import Callable
from contextlib import suppress
from threading import RLock, Thread, current_thread

from hotbay import _core

_lock = RLock()
_thread: Thread | None = None
_has_hooks = False


def _emit_logs() -> None:
    records, dropped = _core.take_logs()
    if dropped:
        logging.getLogger("hotbay").warning("logging fell behind, and lost %d records", dropped)
    for time, level, target, pairs in records:
        name = target.replace("::", ".") if target in ("hotbay::event", "hotbay::plugin") else ""
        logger, fields = logging.getLogger(name or "hotbay"), dict(pairs)
        if logger.isEnabledFor(level):
            message = fields.pop("message", "")
            text = " ".join([message, *(f"{key}={value!r}" for key, value in fields.items())])
            record = logger.makeRecord(logger.name, level, target, 0, text, (), None)
            record.created, record.msecs, record.hotbay = time, time % 1 * 1000, fields
            # A filter that raises must not end the logging of all later records.
            with suppress(Exception):
                logger.handle(record)


def _carry_logs(bell: _core.Bell) -> None:
    global _thread
    poller = select.poll()
    poller.register(bell.fileno(), select.POLLIN)
    while True:
        bell.answer()
        with _lock:
            is_last = _core.count_hosts() == 0
            if is_last:
                _thread = None
        _emit_logs()
        if is_last:
            return
        poller.poll()


def _after_fork() -> None:
    global _lock, _thread
    _lock, _thread = RLock(), None
    _core.after_fork()


def _add_hooks() -> None:
    global _has_hooks
    with _lock:
        if not _has_hooks:
            os.register_at_fork(after_in_child=_after_fork)
            atexit.register(close, _core.close_hosts)
        _has_hooks = True


def start(make: Callable[[], _core.Host]) -> _core.Host:
    """Make a host, and carry its logs."""
    global _thread
    _add_hooks()
    bell = _core.log_bell()
    try:
        return make()
    finally:
        with _lock:
            if _thread is None:
                _thread = Thread(target=_carry_logs, args=[bell], name="hotbay-log", daemon=True)
                _thread.start()


def close(end: Callable[[], None]) -> None:
    """End hosts. After the last, wait until every record has been emitted."""
    thread = _thread
    end()
    if thread is not None and thread is not current_thread() and _core.count_hosts() == 0:
        # Another thread may start a host meanwhile, which keeps the logging thread going.
        thread.join(timeout=5)
