"""CUDA tensors, on the simulated driver. It runs queued work as late as CUDA's rules allow."""

import shutil
from pathlib import Path

import hotbay
import numpy as np
import pytest
from gpu_check.cuda_tensors import CudaTensor, Library
from gpu_check.producer import Producer
from numpy.testing import assert_array_equal
from rig import BUILDS, HERE, REPOSITORY
from test_needless_copies import exported


@pytest.fixture
def driver(site):
    driver = site.simulate_cuda()
    yield driver
    site.close()
    assert not list(site.root.glob("*.log")), "the driver was misused"


def test_the_step_of_gpu_check(site, driver):
    said = site.run_python("from gpu_check.cuda_tensors import main; main()", driver)
    assert said.count(": right\n") == 4


def test_a_producer_that_ignored_the_stream_would_be_overtaken(site, driver):
    stream, x = site.host().device().stream(), CudaTensor(Library(driver), 4, 5)
    x.order_before = lambda stream: None
    assert 10 not in np.asarray(stream.add(x, x))
    del x.order_before
    assert_array_equal(stream.add(x, x), [10] * 4)


def test_an_op_follows_its_operands_to_their_device(site, driver):
    source = REPOSITORY / "tests/cuda/rig/scale.c"
    site.put_c("libscale.so", source, DRIVER=f'"{driver}"', VERSION='"1.0.0"')
    site.put_c("libtwin.so", HERE / "twin.c")
    host, library = site.host(), Library(driver)
    scale, x, out = host.op("test.scale/1"), CudaTensor(library, 4, 5), CudaTensor(library, 4, 0)
    assert scale.providers == ["twin"]
    scale(x, 3, out=out)
    assert out.values() == [15] * 4
    result = scale(scale(x, 2), 2)
    assert result.device.id == "cuda:0"
    assert_array_equal(result, [20] * 4)
    ones = np.ones(6, np.float32)
    assert_array_equal(host.device("cuda:0").op("test.scale/1")(ones[::2], 7), [7] * 3)
    with pytest.raises(hotbay.InvalidError, match="the call is on cpu:0"):
        host.device("cpu:0").op("test.scale/1")(x, 2)
    with pytest.raises(hotbay.UnavailableError, match="no device for CUDA's device 3"):
        scale(Producer(4096, [4], device=(2, 3)), 2)


def test_an_export_stays_on_the_gpu_unless_the_cpu_is_asked_for(site, driver):
    array = site.host().device().stream().upload(np.arange(6.0).reshape(2, 3))
    shared, copied = exported(array, stream=-1), exported(array.transpose(), copy=True, stream=1)
    assert (
        array.__dlpack_device__() == (*shared.tensor.device,) == (*copied.tensor.device,) == (2, 0)
    )
    assert (shared.flags, copied.flags) == (0, 2) and shared.tensor.data != copied.tensor.data
    assert_array_equal(np.from_dlpack(array[1], device="cpu"), [3, 4, 5])
    with pytest.raises(BufferError, match="download"):
        memoryview(array)
    with pytest.raises(ValueError, match="no stream"):
        array.__dlpack__(stream=0)


def test_nvidias_wheels_beside_the_package_compile_kernels_for_cuda_tensors(
    site, driver, monkeypatch
):
    packages = site.root / "site-packages"
    shutil.copytree(Path(hotbay.__file__).parent, packages / "hotbay")
    (packages / "nvidia").symlink_to(BUILDS / "../../nvidia/wheels/nvidia")
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    site.config["plugins"]["cuda"]["config"]["use_nvrtc"] = True
    site.run_python(f"""
        import sys; sys.path.insert(0, "{packages}")
        import hotbay
        from gpu_check.cuda_tensors import CudaTensor, Library
        assert hotbay.Host(installed=False, isolate=True).device().facts["details"]["nvrtc_version"]
        device, x = hotbay.Host(installed=False).device("cuda:0"), CudaTensor(Library("{driver}"), 3, 5)
        device.compile("x += i", {{"x": "in-out f32"}})(x)
        assert x.values() == [5, 6, 7]
    """)


def test_a_producer_that_calls_back_gets_an_error_and_no_deadlock(site, driver):
    stream, x = site.host().device().stream(), CudaTensor(Library(driver), 4, 5)
    x.order_before = lambda _: stream.synchronize()
    with pytest.raises(hotbay.InvalidError, match="from the `__dlpack__`"):
        stream.sum(x)
