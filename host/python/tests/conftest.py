import os

import pytest
from rig import Site


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads the user's config or plugins. They share one cache of trials and kernels."""
    for name in ("HOTBAY_CONFIG", "HOTBAY_PLUGINS", "HOTBAY_STATE_DIR"):
        os.environ.pop(name, None)
    for name in ("CACHE", "CONFIG", "DATA", "STATE"):
        os.environ[f"XDG_{name}_HOME"] = str(tmp_path_factory.mktemp(name))


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="module", params=["in-process", "isolated"])
def host(request, tmp_path_factory):
    """For the tests that leave it as it is."""
    site = Site(tmp_path_factory.mktemp("site"))
    site.put_acme()
    site.put_built("hotbay_top_k")
    yield site.host(isolate=request.param == "isolated")
    site.close()


@pytest.fixture(scope="module", params=["in-process", "isolated", "simulated-gpu", "opencl"])
def stream(request, tmp_path_factory):
    """A stream on each sort of device: one imports the host's memory, and the others need copies."""
    site = Site(tmp_path_factory.mktemp("site"))
    if request.param == "simulated-gpu":
        site.simulate_cuda()
    if request.param == "opencl":
        site.put_built("hotbay_opencl")
    host = site.host(isolate=request.param == "isolated")
    device = host.device("opencl:0" if request.param == "opencl" else None)
    assert (device.kind == "gpu") == (request.param == "simulated-gpu")
    yield device.stream()
    site.close()
    assert not list(site.root.glob("*.log"))
