"""Call compute code that can be replaced while the program runs.

A `Host` finds plugins, tries each new build, and swaps it in. Its named ops take the tensors of
NumPy, PyTorch and any other library that has DLPack:

    with hotbay.Host(plugins=["plugins"], watch=True) as host:
        scale = host.op("acme.scale/1", factor=3)
        scale(x, out=y)

Importing this package starts nothing.
"""

from hotbay import _core
from hotbay._array import Array
from hotbay._device import Device
from hotbay._errors import (
    DeviceLostError,
    Error,
    FaultError,
    InvalidError,
    OutOfMemoryError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
)
from hotbay._events import Subscription
from hotbay._host import Host, Verdict
from hotbay._kernel import Kernel
from hotbay._op import Op
from hotbay._stream import Stream, StreamEvent

__version__: str = _core.VERSION

__all__ = [
    "Array",
    "Device",
    "DeviceLostError",
    "Error",
    "FaultError",
    "Host",
    "InvalidError",
    "Kernel",
    "Op",
    "OutOfMemoryError",
    "Stream",
    "StreamEvent",
    "Subscription",
    "TimedOutError",
    "UnavailableError",
    "UnsupportedError",
    "Verdict",
]

# Tracebacks and pickled errors then name each class as programs do.
for _name in __all__:
    globals()[_name].__module__ = __name__
