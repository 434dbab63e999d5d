"""The package leaves the interpreter as the program expects: imports, the GIL, Ctrl-C, forks, exit."""

import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import hotbay
import numpy as np
import pytest
from gpu_check.producer import Producer
from numpy.testing import assert_array_equal
from rig import PATIENCE, STALL, wait_until
from test_wrong_ops import floats


def test_importing_starts_nothing_and_closing_ends_everything(site):
    site.run_python("""
        import os, sys
        from pathlib import Path
        def state():
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
            return len(os.listdir("/proc/self/task")), os.listdir("/proc/self/fd"), children
        before = state()
        import hotbay
        assert state() == before
        assert not {"numpy", "torch", "asyncio"} & sys.modules.keys()
        with hotbay.Host(installed=False) as host:
            host.device()
            assert state()[0] > before[0]
        from rig import wait_until
        wait_until(lambda: state()[0] == before[0])
    """)


def handles(host):
    stream = host.device().stream()
    kernel = stream.device.compile("x += 1", {"x": "in-out f32"})
    op = host.op("acme.scale/1")
    return [
        host,
        host.events(),
        stream.device,
        stream,
        stream.record(),
        stream.zeros(1),
        kernel,
        op,
    ]


def test_handles_refuse_to_be_pickled(host):
    for handle in handles(host):
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            with pytest.raises(TypeError, match="start a host in each process"):
                pickle.dumps(handle, protocol)
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copy.deepcopy(handle)


def test_an_array_cannot_be_made_from_nothing_or_from_what_a_call_left(host):
    ones = np.ones((1, 1), np.float32)
    assert host.op("hotbay.linear/1")(ones, ones).shape == (1, 1)
    with pytest.raises(TypeError, match="only streams and ops make arrays"):
        hotbay.Array()


def test_threads_do_not_wait_for_each_others_ops(site):
    site.put_acme(before=f'if (n == 7) HANG_WHILE("{site.switch}")')
    scale, x = site.host().op("acme.scale/1"), floats(7)
    site.switch.touch()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(scale, x)
        site.wait_until_hanging()
        assert_array_equal(scale(x[:3]), 2 * x[:3])
        assert not held.done()
        site.switch.unlink()
        assert_array_equal(held.result(), 2 * x)


WAITS = {
    "synchronize": lambda host, stream, busy: stream.synchronize(),
    "event": lambda host, stream, busy: stream.record().wait(),
    "download": lambda host, stream, busy: stream.device.stream().download(busy),
    "upload": lambda host, stream, busy: stream.upload(floats(3)),
    "export": lambda host, stream, busy: np.from_dlpack(busy),
    "buffer": lambda host, stream, busy: memoryview(busy),
    "freeze": lambda host, stream, busy: busy.freeze(),
    "named op": lambda host, stream, busy: host.op("acme.scale/1")(busy),
    "built-in op": lambda host, stream, busy: stream.sum(floats(3)),
    "events": lambda host, stream, busy: list(host.events()),
    "reload": lambda host, stream, busy: host.reload("cpu"),
    "close": lambda host, stream, busy: host.close(),
}


def interrupted(wait):
    """Only a thread that gets the GIL can send the signal, and only Ctrl-C can end the wait."""
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        wait()
    timer.join()


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_and_loses_nothing(site, wait):
    site.put_acme()
    host = site.host({"drain_seconds": PATIENCE})
    stream = host.device().stream()
    busy = site.stall(stream)
    interrupted(lambda: wait(host, stream, busy))
    site.switch.unlink()
    if host.is_live:
        assert_array_equal(stream.sum(busy), 1 << 20)


def test_ctrl_c_ends_the_wait_for_a_backend_to_start(site):
    started = threading.Event()
    host = site.host(check=lambda device: started.wait())
    interrupted(host.device)
    started.set()
    assert host.device().id == "cpu:0"


def test_an_interrupted_call_keeps_its_tensor_and_only_the_program_deletes_it(site):
    stream, out = site.host().device().stream(), np.zeros(1 << 20, np.float32)
    stall = stream.device.compile(STALL.format(f'"{site.switch}"'), {"out": "output f32"})
    tensor = Producer(out.ctypes.data, out.shape)
    site.switch.touch()
    interrupted(lambda: stream.call(stall, out=tensor))
    assert tensor.deleted_on == []
    site.switch.unlink()
    # The host lets go of the tensor on a thread of its own, while the program makes no call on it.
    wait_until(lambda: site.hosts[0].status()["plugins"][0]["metrics"]["memory_bytes"] == 0)
    assert tensor.deleted_on == [] and out.all()
    wait_until(lambda: stream.sum(floats(1)) is not None and tensor.deleted_on)
    assert tensor.deleted_on == [threading.get_ident()]


def test_later_calls_come_after_an_interrupted_one(site):
    device, out = site.host().device(), np.zeros(1 << 20, np.float32)
    stall = device.compile(STALL.format(f'"{site.switch}"'), {"out": "output f32"})
    site.switch.touch()
    interrupted(lambda: stall(out=out))
    interrupted(lambda: device.stream().copy(out + 9, out))
    site.switch.unlink()
    assert_array_equal(device.stream().fill(out, 9), 9)


def test_a_call_with_no_stream_waits_for_no_unrelated_work(site):
    site.put_acme()
    host = site.host()
    stall = host.device().compile(STALL.format(f'"{site.switch}"'), {"out": "output f32"})
    busy = host.device().stream().zeros(1 << 20)
    site.switch.touch()
    stall(out=busy)
    assert_array_equal(host.op("acme.scale/1")(floats(3)), 2 * floats(3))


def test_a_finalizer_releases_the_gil(site):
    host = hotbay.Host(config=site.config | {"drain_seconds": PATIENCE}, installed=False)
    events = host.events()
    site.stall(host.device().stream())
    threading.Timer(0.3, site.switch.unlink).start()
    # Dropping the last handle waits for the queued work, which only another thread can let go.
    del host
    assert not site.switch.exists()
    assert list(events)[-1]["to"] == "unloaded"


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)"])
def test_exiting_with_live_handles_and_busy_threads_is_clean(site, isolate, ending):
    site.put_acme()
    site.config["staging_dir"] = str(site.root / "staging")
    site.run_python(f"""
        import contextlib, sys, threading, time, hotbay, numpy as np
        from test_rude_guest import handles
        host = hotbay.Host(installed=False, watch=True, isolate={isolate}, check=lambda device: True)
        _, events, device, stream, event, array, kernel, op = kept = handles(host)
        kept += [kept, np.from_dlpack(array), memoryview(array), array.__dlpack__()]
        x, begun = np.ones(99, np.float32), threading.Barrier(7)
        def repeat(work):
            begun.wait()
            while True:
                with contextlib.suppress(hotbay.Error):
                    work()
        tally = host.op("acme.tally/1")
        class Slow:
            __dlpack_device__ = lambda _: time.sleep(0.001) or (1, 0)
            __dlpack__ = lambda _, **keywords: time.sleep(0.001) or x.__dlpack__()
            __float__ = lambda _: time.sleep(0.001) or 1.0
        class Late:
            def __del__(self, array=op(x), view=memoryview, sleep=time.sleep):
                assert view(array)[0] == 2
                sleep(0.05)
        sys.late = Late()
        works = [lambda: op(x), lambda: tally(x, x.copy(), Slow()), lambda: op(Slow()), lambda: kernel(x.copy()), events.get]
        for work in [*works, lambda: host.reload("cpu")]:
            threading.Thread(target=repeat, args=[work], daemon=True).start()
        begun.wait()
        host.reload("acme")
        {ending}
    """)
    assert not list((site.root / "staging").rglob("*.so"))


@pytest.mark.parametrize("isolate", [False, True])
def test_after_a_fork_old_handles_raise_and_a_new_host_works(site, isolate):
    site.put_acme()
    site.run_python(f"""
        import gc, logging, multiprocessing, os, sys, threading, hotbay, numpy as np, pytest
        from test_rude_guest import handles
        start = lambda: hotbay.Host(installed=False, isolate={isolate})
        host, events, device, stream, event, array, kernel, op = handles(start())
        x, y, stop = np.ones(9, np.float32), np.ones(9, np.float32), threading.Event()
        exported = np.from_dlpack(stream.upload(x))

        def child(_):
            calls = [host.status, host.device, device.stream, stream.synchronize, event.wait]
            calls += [lambda: op(x), lambda: kernel(x), lambda: memoryview(array), array.freeze, events.get]
            for call in calls:
                with pytest.raises(hotbay.UnavailableError, match="before a fork"):
                    call()
            assert not host.is_live and exported.sum() == 9
            host.close()
            records = []
            logging.getLogger("hotbay.event").setLevel("INFO")
            logging.getLogger("hotbay.event").addFilter(records.append)
            with start() as own:
                # The parent's other thread may have been writing to y as it forked.
                total = own.op("acme.scale/1", factor=5)(x, out=y).sum()
            return total, bool(records)

        def keep_busy():
            while not stop.is_set():
                op(x, out=y)

        busy = threading.Thread(target=keep_busy)
        busy.start()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            assert pool.map(child, range(4), chunksize=1) == [(45, True)] * 4
        if (pid := os.fork()) == 0:
            del stream, array, kernel, exported
            gc.collect()
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        busy.join()
        host.reload("acme")
        assert np.asarray(op(x)).sum() == 18
    """)
