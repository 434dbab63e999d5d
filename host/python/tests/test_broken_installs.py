"""What `pip install` has brought works with no set-up, and so do the manual's snippets."""

import json
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import hotbay
import pytest
from rig import REPOSITORY

COMMAND = Path(sys.executable).with_name("hotbay")


def test_it_is_one_wheel_for_every_python_and_needs_no_other_package():
    installed = distribution("hotbay")
    assert "Tag: cp310-abi3-linux" in installed.read_text("WHEEL")
    assert installed.version == hotbay.__version__ and not installed.requires


def test_the_bundled_plugins_are_tried_and_serve():
    with hotbay.Host(isolate=True, policy="cpu-only") as host:
        assert host.op("hotbay.attention/1").providers == ["attention"]
        status = host.status()
    assert {it["id"] for it in status["files"]} == {"attention", "cpu", "cuda", "opencl"}
    attention = next(it for it in status["plugins"] if it["id"] == "attention")
    assert attention["worker_pid"] and not attention["warnings"]


def test_another_package_offers_plugins_without_being_imported(site):
    site.put_acme()
    package, info = site.root / "acme_ops", site.root / "acme_ops-1.0.dist-info"
    for folder in (package, info):
        folder.mkdir()
    (package / "__init__.py").write_text("raise SystemExit('it was imported')")
    site.plugins.rename(package / "built")
    site.plugins.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hotbay.plugins]\nacme = acme_ops.built\nx = no.such\n")
    said = site.run_python("""
        import logging, sys, hotbay
        logging.basicConfig(stream=sys.stdout)
        print(hotbay.Host(policy="cpu-only").op("acme.scale/1").providers)
    """)
    assert (
        "['acme']" in said and "x = 'no.such' of the group hotbay.plugins names no folder" in said
    )
    environment = site.environment() | {"PYTHONPATH": str(site.root)}
    listed = subprocess.check_output(
        [COMMAND, "ops", "--json", "--policy=cpu-only"], env=environment
    )
    assert {"acme.scale/1", "hotbay.attention/1"} < {it["name"] for it in json.loads(listed)}


def test_the_command_installs_into_the_users_folder_and_not_the_packages(site, monkeypatch):
    site.put_acme()
    monkeypatch.setenv("XDG_DATA_HOME", str(site.root / "data"))
    subprocess.run([COMMAND, "install", site.plugins / "libacme.so"], check=True)
    assert (site.root / "data/hotbay/plugins/libacme.so").exists()
    with hotbay.Host(installed=False) as host:
        assert host.op("acme.scale/1").providers == ["acme"]


def snippets(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE
    )


def run_snippets(site, monkeypatch, page, is_wanted):
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=":")
    site.config["policy"] = "cpu-only"
    if page == "docs/python.md":
        script = snippets(page, "sh")[0]
        subprocess.run(["sh", "-ec", script], cwd=site.root, env=site.environment(), check=True)
    chosen = list(filter(is_wanted, snippets(page, "python")))
    assert chosen
    for snippet in chosen:
        site.run_python(snippet)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_programs_run(site, monkeypatch, page):
    run_snippets(site, monkeypatch, page, lambda snippet: "torch" not in snippet)
