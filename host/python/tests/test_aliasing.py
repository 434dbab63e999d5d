"""No order of aliasing, resizing, collecting and closing crashes the program or spoils an answer."""

import gc
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import hotbay
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_wrong_ops import floats


def test_a_written_operand_may_overlap_no_other(host):
    stream, scale, x = host.device().stream(), host.op("acme.scale/1"), floats(8)
    array = stream.upload(x)
    for a, out in [(x, x), (x[:4], x[3:7]), (x, x[::-1]), (array, array), (array[:4], array[4:])]:
        for call in (stream.add, lambda a, _, out: scale(a, out=out)):
            with pytest.raises(hotbay.InvalidError, match="and `out` share memory"):
                call(a, a, out)
    with pytest.raises(hotbay.InvalidError, match="share memory"):
        scale(np.asarray(array), out=array)
    assert_array_equal(array, floats(8))
    assert_array_equal(scale(x[:4], out=x[4:]), 2 * floats(4))


@pytest.mark.parametrize("is_on_device", [False, True])
def test_threads_that_update_one_array_take_turns(host, is_on_device):
    tally, ones = host.op("acme.tally/1"), np.ones(20_000, np.float32)
    total = np.zeros_like(ones)
    total = host.device().stream().upload(total) if is_on_device else total

    def update(_):
        stream = host.device().stream()
        for _ in range(50):
            tally(ones, total, 1)
            stream.axpy(1, ones, total)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, range(4)))
    assert_array_equal(total, 400)


def test_memory_in_use_cannot_be_resized_and_a_handler_cannot_wait_for_its_own_call(site):
    site.put_hanging_acme()
    scale, data = site.host().op("acme.scale/1"), bytearray(floats(4).tobytes())
    site.switch.touch()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(lambda: scale(floats(4), out=memoryview(data).cast("f")).tolist())
        site.wait_until_hanging()
        with pytest.raises(BufferError):
            data.clear()

        def read(*_):
            scale(memoryview(data).cast("f"))

        signal.signal(signal.SIGUSR1, read)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(hotbay.InvalidError, match="this thread has not finished"):
            read()
        site.switch.unlink()
        assert held.result() == (2 * floats(4)).tolist()


class Walk:
    """One thread's random calls. Each tensor is a window on some memory, which has a model."""

    def __init__(self, seed, shared):
        self.choose, self.shared, self.seen = random.Random(seed), shared, Counter()
        self.windows, self.resizable = [], [bytearray(64)]

    def add_memory(self):
        model = np.array([self.choose.randint(-9, 9) for _ in range(16)], np.float32)
        stream = self.shared.stream
        make = self.choose.choice([np.copy, stream.upload, lambda x: stream.add(x, 0 * x)])
        self.windows.append((make(model), model))

    def add_view(self):
        tensor, model = self.choose.choice(self.windows)
        start = self.choose.randint(0, len(model) - 4)
        part = slice(start, self.choose.choice([start + 4, None]))
        view = self.choose.choice([lambda it: it, np.from_dlpack, np.asarray, memoryview])
        tensor = np.asarray(tensor) if isinstance(tensor, memoryview) else tensor
        self.windows.append((view(tensor)[part], model[part]))

    def compute(self):
        (a, left), (out, result) = (self.choose.choice(self.windows) for _ in range(2))
        a, out = a[:4], out[-4:]
        if self.choose.random() < 0.5:
            self.shared.negate(a, out=out)
            result[-4:] = -left[:4]
        else:
            self.shared.stream.copy(a, out)
            result[-4:] = left[:4]
        assert not np.shares_memory(left[:4], result[-4:])

    def resize(self):
        data = self.resizable[0]
        data[:] = floats(self.choose.randint(1, 5000)).tobytes()
        with memoryview(data) as raw, raw.cast("f") as x:
            assert_array_equal(self.shared.negate(x), -floats(len(x)))

    def compare(self):
        tensor, model = self.choose.choice(self.windows)
        assert_array_equal(np.asarray(tensor), model)

    def forget(self):
        index = self.choose.randrange(len(self.windows))
        cycle = [self.windows.pop(index)]
        cycle.append(cycle)

    def collect(self):
        gc.collect(0)

    def swap(self):
        self.shared.host.reload(self.choose.choice(["cpu", "acme"]))

    def close(self):
        self.shared.restart(self.choose.random() < 0.5)

    def run(self, steps):
        actions = [self.add_memory, self.add_view, self.compute, self.resize, self.compare]
        actions += [self.forget, self.collect, self.swap, self.close]
        for _ in range(steps):
            (action,) = self.choose.choices(actions, [30, 40, 120, 20, 80, 50, 10, 1, 1])
            action = action if len(self.windows) > 1 else self.add_memory
            try:
                action()
                self.seen[action.__name__] += 1
            except hotbay.Error as error:
                self.seen[error.code] += 1
                # A call that its host's end has cut short may or may not have written.
                if action == self.compute and "share memory" not in error.message:
                    self.windows = [
                        it for it in self.windows if not isinstance(it[0], hotbay.Array)
                    ]
                    for tensor, model in self.windows:
                        model[:] = tensor
        return self.seen


class Shared:
    """The handles that all threads use, and that any of them may close or drop."""

    def __init__(self, config):
        self.config, self.host = config, None
        self.restart(False)

    def restart(self, closes):
        old, host = self.host, hotbay.Host(config=self.config, installed=False)
        self.host, self.stream = host, host.device().stream()
        self.negate = host.op("acme.scale/1", factor=-1)
        if closes:
            old.close()


def walk(config, seed, threads):
    shared = Shared(config)
    with ThreadPoolExecutor(threads) as pool:
        walks = pool.map(lambda thread: Walk(seed * 10 + thread, shared).run(1500), range(threads))
        return sum(walks, Counter())


@pytest.mark.parametrize(
    ("seed", "threads", "isolation"), [(1, 1, "none"), (2, 3, "none"), (3, 2, "process")]
)
def test_random_programs(site, seed, threads, isolation):
    site.put_acme()
    site.config["isolation"] = isolation
    site.run_python(f"""
        import logging, os
        from test_aliasing import walk
        logging.disable()
        seen = walk(os.environ["HOTBAY_CONFIG"], {seed}, {threads})
        wanted = ["compute", "compare", "resize", "swap", "close", "invalid-argument"]
        assert all(seen[it] for it in wanted) and seen["compute"] > 100, seen
        assert seen.keys() <= {{*wanted, "add_memory", "add_view", "forget", "collect", "unavailable", "cancelled"}}, seen
    """)
