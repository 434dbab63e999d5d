"""Checks that the Python package takes other libraries' CUDA tensors in place and in order.

Run it as a module, with the driver's file. The host's config must offer `cuda:0` on that driver.
"""

import ctypes
import importlib
import struct
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from .producer import Producer, Versioned, open_capsule

# Setting this much takes a real GPU long enough for a call that does not wait to overtake it.
BUSY_BYTES = 1 << 28


class Library:
    """Stands for another library on the first GPU, with a stream and memory of its own."""

    def __init__(self, driver: str) -> None:
        self.driver = ctypes.CDLL(driver)
        self.context, self.stream, self.event = c_void_p(), c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuStreamCreateWithPriority", byref(self.stream), 1, 0)
        self.call("cuEventCreate", byref(self.event), 2)

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with {code}")

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address.value

    def queue_fill(self, address: int, value: float, count: int) -> None:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        self.call("cuMemsetD32Async", c_uint64(address), bits, c_size_t(count), self.stream)

    def read(self, address: int, count: int) -> list[float]:
        """It waits for no stream but its own."""
        values = (ctypes.c_float * count)()
        self.call("cuMemcpyAsync", values, c_uint64(address), c_size_t(4 * count), self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return list(values)


class CudaTensor(Producer):
    def __init__(self, library: Library, count: int, value: float) -> None:
        self.library, self.address, self.count = library, library.allocate(4 * count), count
        super().__init__(self.address, [count], device=(2, 0))
        library.queue_fill(self.address, value, count)

    def order_before(self, stream: int | None) -> None:
        self.library.call("cuEventRecord", self.library.event, self.library.stream)
        self.library.call("cuStreamWaitEvent", c_void_p(stream), self.library.event, 0)

    def values(self) -> list[float]:
        return self.library.read(self.address, self.count)


def expect(got: object, wanted: object, what: str) -> None:
    if got != wanted:
        raise SystemExit(f"{what}: {str(got)[:200]} is not {str(wanted)[:200]}")
    print(f"{what}: right")


def with_the_driver(host: Any, library: Library, busy_bytes: int) -> None:
    stream, busy = host.device("cuda:0").stream(), library.allocate(busy_bytes)
    a, b, out = (CudaTensor(library, 100, 0) for _ in range(3))
    for turn in (1, 2):
        library.queue_fill(busy, 0, busy_bytes // 4)
        library.queue_fill(a.address, turn, 100)
        library.queue_fill(b.address, 10, 100)
        stream.add(a, b, out)
        expect(out.values(), [10 + turn] * 100, "a sum in place, after the producer's queued work")
        host.reload("cuda")
    expect([len(it.deleted_on) for it in (a, b, out)], [2] * 3, "one deletion for each capsule")
    capsule = stream.add(a, a).__dlpack__(stream=library.stream.value, max_version=(1, 0))
    tensor = Versioned.from_address(open_capsule(capsule, b"dltensor_versioned")).tensor
    host.reload("cuda")
    expect(library.read(tensor.data, 100), [4] * 100, "a result lent in place, after a swap")


def with_pytorch(host: Any, torch: Any) -> None:
    stream = host.device("cuda:0").stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        large = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
        a = (large @ large)[:64, :32]
        product = torch.from_dlpack(stream.matmul(a, a.T, dtype="float32"))
        expect(product.unique().tolist(), [32.0 * 4096**2], "a product of PyTorch's strided bf16")


def main() -> None:
    driver = sys.argv[1]
    is_real = driver == "libcuda.so.1"
    with importlib.import_module("hotbay").Host(installed=False) as host:
        with_the_driver(host, Library(driver), BUSY_BYTES if is_real else 4096)
        if is_real:
            with_pytorch(host, importlib.import_module("torch"))


if __name__ == "__main__":
    main()
