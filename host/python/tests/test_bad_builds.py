"""Swaps, refusals and rollbacks, and how a program hears of them."""

import asyncio
import logging
import os
import pickle
import threading

import hotbay
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from rig import wait_for, wait_until
from test_wrong_ops import floats

WRONG_AT_777 = "if (n == 777) factor += 1"


def serving_minor(host):
    return np.asarray(host.op("acme.inspect/1")(floats(1)))[2]


def test_a_swap_a_bad_build_and_a_rollback(site):
    site.put_acme(0)
    host = site.host({"trial_seconds": 60})
    scale, x, events = host.op("acme.scale/1"), floats(777), host.events()
    scale(x)
    site.put_acme(1)
    swap = host.reload("acme")
    assert wait_for(events, "swapped")["sha256"] == swap["sha256"] and serving_minor(host) == 1
    site.put_acme(2, WRONG_AT_777)
    with pytest.raises(hotbay.InvalidError) as raised:
        host.reload("acme")
    assert raised.value.code == wait_for(events, "swap-failed")["error"]["code"] == "disagrees"
    host.roll_back("acme")
    assert wait_for(events, "rolled-back")["from_sha256"] == swap["sha256"]
    assert serving_minor(host) == 0
    assert_array_equal(scale(x), 2 * x)
    assert 'hotbay_rollbacks_total{plugin="acme"} 1' in host.prometheus()


def test_no_tensor_is_quietly_computed_from_work_that_failed(site):
    site.put_acme(
        before='if (n == 13) return hotbay_fail(error, HOTBAY_STATUS_INVALID, "", "unlucky", "")'
    )
    host = site.host()
    stream, x = host.device().stream(), floats(13)
    spoilt, lent = stream.zeros(13), stream.zeros(13)
    view = np.asarray(lent)
    for call in (
        lambda: host.op("acme.scale/1")(x, out=spoilt),
        lambda: stream.add(spoilt, x, x.copy()),
        lambda: stream.add(spoilt, spoilt, lent),
        lambda: np.from_dlpack(stream.add(spoilt, spoilt)),
        lambda: stream.download(spoilt),
    ):
        with pytest.raises(hotbay.InvalidError, match="unlucky"):
            call()
    stream.add(stream.fill(spoilt, 1), x, lent)
    assert_array_equal(view, x + 1)


def test_a_killed_worker_costs_only_the_call_in_progress(site):
    site.put_hanging_acme()
    host = site.host(isolate=True)
    scale, x = host.op("acme.scale/1"), floats(9)

    def kill():
        site.wait_until_hanging()
        os.kill(next(it["worker_pid"] for it in host.status()["plugins"] if it["id"] == "acme"), 9)
        site.switch.unlink()

    site.switch.touch()
    threading.Thread(target=kill).start()
    with pytest.raises(hotbay.UnavailableError) as raised:
        scale(x)
    assert raised.value.code == "backend-crashed"
    assert_array_equal(scale(x), 2 * x)


def test_the_programs_own_check_sees_each_candidate_and_can_refuse_it(site):
    def check(device):
        if is_armed:
            op = device.op("acme.inspect/1")
            cycle = [op, device.stream().zeros(1)]
            cycle.append(cycle)
            minor = np.asarray(op(floats(1)))[2]
            if minor == 1:
                raise ValueError("no odd builds")
            return minor != 2
        return None

    is_armed = False
    site.put_acme(0)
    host = site.host(check=check)
    assert serving_minor(host) == 0
    is_armed = True
    for minor, words in [(1, "ValueError: no odd builds"), (2, "it returned .*False")]:
        site.put_acme(minor)
        with pytest.raises(hotbay.InvalidError, match=words) as raised:
            host.reload("acme")
        assert (raised.value.code, serving_minor(host)) == ("refused", 0)
    site.put_acme(3)
    host.reload("acme")
    assert serving_minor(host) == 3


def test_a_check_that_would_pass_everything_by_mistake_does_not(site):
    async def check(device):
        return False

    for mistaken in (check, 3):
        with pytest.raises(TypeError, match="plain function"):
            site.host(check=mistaken)
    for mistaken in (
        lambda device: device.stream().zeros(1),
        lambda device: device.stream().record(),
    ):
        with pytest.raises(hotbay.InvalidError, match="it returned <hotbay"):
            site.host(check=mistaken).device()


def test_devices_are_selected_and_explained(site):
    site.simulate_cuda()
    host = site.host()
    gpu, cpu = host.devices()
    assert (gpu.id, gpu.kind, cpu.id, gpu.health["status"]) == ("cuda:0", "gpu", "cpu:0", "healthy")
    assert {host.device(), host.select(dtypes=[np.float16], ops=["matmul"])} == {gpu}
    assert host.select(kind="cpu") == host.device("cpu:0") == cpu and gpu.free_memory() > 0
    chosen, other = host.explain(min_compute_capability=(8, 0))
    assert chosen == (gpu, True, None) and "compute capability" in other.why_not
    with pytest.raises(hotbay.UnavailableError, match="cuda:0.*bytes of memory"):
        host.select(min_memory=1e18)
    with pytest.raises(hotbay.InvalidError, match="no kind of device"):
        host.select(kind="cuda")
    with pytest.raises(TypeError, match="min_memroy"):
        host.select(min_memroy=1)
    assert site.host(policy="cpu-only").device().id == "cpu:0"


def test_a_wrong_config_is_an_error_that_can_cross_processes(site):
    with pytest.raises(hotbay.InvalidError, match="isolaton") as raised:
        site.host({"isolaton": "process"})
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, str(copy)) == (
        hotbay.InvalidError,
        "bad-config",
        str(raised.value),
    )
    (site.root / "c.json").write_text('{"policy": "cpu-only"} // a comment')
    with hotbay.Host(site.plugins, config=site.root / "c.json", installed=False) as host:
        assert host.status()["policy"] == "cpu-only"


def test_events_end_with_their_host_and_a_timeout_loses_none(site):
    host = site.host()
    host.device()
    events = host.events()
    with pytest.raises(TimeoutError) as raised:
        while events.get(timeout=0.01):
            pass
    assert pickle.loads(pickle.dumps(raised.value)).code == "timeout"
    host.reload("cpu")
    assert host.is_live and host.is_ready
    host.close()
    assert "swapped" in [event["event"] for event in events]
    assert not host.is_live and repr(host) == "<hotbay.Host, closed>"


def test_waits_can_be_awaited_and_cancelled_while_the_loop_runs(site):
    async def first(events, name):
        return await anext(event async for event in events if event["event"] == name)

    async def main():
        host = site.host()
        device = await host.select_async()
        stream, events = device.stream(), host.events()
        out = site.stall(stream)
        waits = [asyncio.ensure_future(stream.record()) for _ in range(2000)]
        swapped = asyncio.create_task(first(events, "swapped"))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stream.synchronize_async(), 0.05)
        assert not any(it.done() for it in waits) and len(os.listdir("/proc/self/fd")) < 100
        with pytest.raises(hotbay.InvalidError, match="another reader"):
            events.get(0)
        site.switch.unlink()
        await asyncio.gather(stream.synchronize_async(), host.refresh_async(), *waits)
        assert (await host.reload_async("cpu"))["buffers"] == (await swapped)["buffers"] == 1
        double = await device.compile_async("x *= 2", {"x": "in-out f32"})
        double(out)
        assert_array_equal(out, 2)
        with pytest.raises(hotbay.InvalidError, match="nobody"):
            await host.roll_back_async("nobody")

    asyncio.run(main())


def test_records_reach_logging_while_the_program_makes_no_call(site, caplog):
    def rejections():
        return [it for it in caplog.records if getattr(it, "hotbay", {}).get("event") == "rejected"]

    caplog.set_level(logging.INFO, "hotbay")
    host = site.host(watch=True)
    host.device()
    site.put("lib100%s.so", b"no plugin")
    wait_until(rejections)
    record = rejections()[0]
    assert (record.name, record.levelname) == ("hotbay.event", "WARNING")
    assert "lib100%s.so" in record.getMessage()
    host.close()
    assert any("-> unloaded" in it.getMessage() for it in caplog.records)
