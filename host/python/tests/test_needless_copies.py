"""DLPack and the buffer protocol, in and out, by their specifications and with no copy."""

import ctypes
import gc
import hashlib
import io
import os
import threading

import hotbay
import numpy as np
import pytest
from gpu_check.producer import BF16, Plain, Producer, Versioned, open_capsule
from numpy.testing import assert_array_equal
from rig import REPOSITORY, wait_for
from test_wrong_ops import floats


def address(array):
    return np.asarray(array).ctypes.data


def exported(array, **keywords):
    capsule = array.__dlpack__(max_version=(1, 3), **keywords)
    managed = Versioned.from_address(open_capsule(capsule, b"dltensor_versioned"))
    managed.capsule = capsule
    return managed


@pytest.fixture
def plain_host(site):
    site.put_acme()
    return site.host()


@pytest.mark.parametrize("version", [None, (1, 0), (1, 9)])
def test_either_kind_of_capsule_is_used_in_place_and_deleted_once(plain_host, version):
    x, y = floats(9), np.zeros(4, np.float32)
    source = Producer(address(x), [4], strides=[2], byte_offset=4, version=version)
    target = Producer(address(y), [4], version=version)
    seen = np.asarray(plain_host.op("acme.inspect/1")(source))
    assert seen[:2].tolist() == [address(x) + 4, 2]
    plain_host.op("acme.scale/1")(source, out=target)
    assert_array_equal(y, 2 * x[1::2])
    plain_host.device().stream().fill(target, 7)
    assert_array_equal(y, 7)
    assert isinstance(source.given[0], Versioned if version else Plain)
    assert source.deleted_on == target.deleted_on == [threading.get_ident()] * 2


def test_numpys_memory_reaches_ops_and_kernels_in_place(plain_host):
    x = floats(8)
    assert np.asarray(plain_host.op("acme.inspect/1")(x[2::3]))[:2].tolist() == [address(x) + 8, 3]
    where = plain_host.device().compile("out = (u64)&t[0]", {"t": "table f32", "out": "output u64"})
    assert where(x, out=np.zeros(1, np.uint64))[0] == address(x)


@pytest.mark.parametrize(
    ("differences", "words"),
    [
        ({"flags": 1}, "read-only"),
        ({"flags": 2}, "only lent as a copy"),
        ({"version": (2, 0)}, "version 2 of DLPack"),
        ({"dtype": (2, 32, 4)}, "no type for"),
        ({"strides": [0]}, "one element twice"),
        ({"strides": [1 << 62]}, "no memory can hold"),
        ({"shape": [-1]}, "no memory can hold"),
        ({"address": 0}, "has no memory"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_and_deleted(plain_host, differences, words):
    y = np.zeros(4, np.float32)
    target = Producer(**{"address": address(y), "shape": [4]} | differences)
    with pytest.raises(hotbay.Error, match=words):
        plain_host.op("acme.scale/1")(floats(4), out=target)
    assert (len(target.deleted_on), y.any()) == (1, False)


def test_a_capsule_is_taken_only_once(plain_host):
    class Stale:
        capsule = floats(4).__dlpack__()

        def __dlpack_device__(self):
            return (1, 0)

        def __dlpack__(self):
            return self.capsule

    assert_array_equal(plain_host.op("acme.scale/1")(Stale()), 2 * floats(4))
    with pytest.raises(hotbay.InvalidError, match="one that was used"):
        plain_host.op("acme.scale/1")(Stale())


def test_bf16_goes_in_and_out(host):
    halves = (floats(2, 4).view(np.uint32) >> 16).astype(np.uint16)
    weights = Producer(address(halves), [2, 4], dtype=BF16, flags=1)
    assert_array_equal(
        host.op("hotbay.linear/1")(floats(1, 4), weights), floats(1, 4) @ floats(2, 4).T
    )
    array = host.device().stream().upload(weights)
    managed = exported(array)
    assert (managed.tensor.code, managed.tensor.bits, managed.tensor.lanes) == BF16
    assert ctypes.string_at(managed.tensor.data, 16) == halves.tobytes()
    with pytest.raises(BufferError, match="bf16"):
        memoryview(array)


def test_an_export_shares_its_memory_and_later_calls_have_finished_on_return(host):
    stream = host.device().stream()
    array = stream.zeros((4, 1 << 18))
    whole, part = np.from_dlpack(array), np.asarray(array[1:, ::2].transpose())
    assert address(part) == address(whole[1]) and part.strides == (8, 1 << 20)
    for value in range(1, 20):
        stream.fill(array, value)
        assert part[-1, -1] == value
    whole[0] = -1
    assert_array_equal(stream.max(array), [-1, 19, 19, 19])


def test_the_keywords_of_an_export(host):
    array = host.device().stream().upload(floats(2, 3))
    assert array.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(array.__dlpack__()) + repr(array.__dlpack__(max_version=(0, 8)))
    shared, copied = exported(array, copy=False, dl_device=(1, 0)), exported(array, copy=True)
    assert (list(shared.version), shared.flags, copied.flags) == ([1, 0], 0, 2)
    assert shared.tensor.data == address(array) != copied.tensor.data
    assert (shared.tensor.shape[:2], shared.tensor.strides[:2]) == ([2, 3], [3, 1])
    assert exported(array[:0]).tensor.data is None
    with pytest.raises(BufferError, match="cannot go to the device"):
        array.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="no stream"):
        array.__dlpack__(stream=1)


def test_a_frozen_array_is_exported_read_only(host):
    array = host.device().stream().upload(floats(3))
    view = memoryview(array)
    with pytest.raises(hotbay.InvalidError, match="another library can write"):
        array.freeze()
    view.release()
    array.freeze()
    assert memoryview(array).readonly and not np.from_dlpack(array).flags.writeable
    assert (exported(array).flags, exported(array, copy=True).flags) == (1, 2)
    with pytest.raises(BufferError, match="frozen"):
        array.__dlpack__()
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"1234").readinto(array)


def test_the_buffer_protocol_gives_only_what_was_asked_for(host):
    array = host.device().stream().upload(floats(2, 3))
    view = memoryview(array.transpose())
    assert (view.format, view.shape, view.strides, view.nbytes) == ("f", (3, 2), (4, 12), 24)
    assert memoryview(array[1, 1]).tolist() == 1
    assert hashlib.sha256(array).digest() == hashlib.sha256(floats(6)).digest()
    with pytest.raises(BufferError, match="side by side"):
        hashlib.sha256(array.transpose())


@pytest.mark.parametrize("isolate", [False, True])
def test_an_export_outlives_swaps_its_host_and_the_plugins(site, isolate):
    def mapped_plugins():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return {line.split()[5] for line in maps if str(site.root / "staging") in line}

    site.put_acme()
    site.put_built("hotbay_cpu")
    host = site.host({"staging_dir": str(site.root / "staging")}, isolate=isolate)
    stream, sizes = host.device().stream(), (5, 1 << 20)
    own = [np.from_dlpack(host.op("acme.scale/1")(floats(size))) for size in sizes]
    lent = [
        np.from_dlpack(stream.axpy(1, floats(size), stream.upload(floats(size)))) for size in sizes
    ]
    for build in (1, 2):
        site.put_built("hotbay_cpu", build)
        assert host.reload("cpu")["bytes_copied"] == 0
        host.reload("acme")
    assert bool(mapped_plugins()) != isolate
    host.close()
    del stream
    for size, array in zip(sizes, lent, strict=True):
        array += 1
        assert_array_equal(array, 2 * floats(size) + 1)
    del lent, array
    assert not mapped_plugins()
    for size, array in zip(sizes, own, strict=True):
        assert_array_equal(array, 2 * floats(size))


def test_an_export_keeps_its_memory_when_its_worker_is_killed(site):
    host = site.host(isolate=True)
    stream, events = host.device().stream(), host.events()
    array = stream.upload(floats(100))
    view = np.asarray(array)
    os.kill(host.status()["plugins"][0]["worker_pid"], 9)
    wait_for(events, "recovered")
    stream.axpy(1, floats(100), array)
    assert_array_equal(view, 2 * floats(100))


def test_a_backend_of_release_1_0_gets_copies(site):
    site.put_c("libold.so", REPOSITORY / "tests/frozen/1.0/c/backend.c")
    stream = site.host().device("acme:0").stream()
    total = stream.add(stream.upload(floats(5)), floats(5))
    assert total.__dlpack_device__()[0] == 12
    assert_array_equal(total, 2 * floats(5))
    assert_array_equal(np.from_dlpack(total, device="cpu"), 2 * floats(5))
    with pytest.raises(BufferError, match="`copy` is False"):
        total.__dlpack__(dl_device=(1, 0), copy=False)
