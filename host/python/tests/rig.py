"""A folder of plugins for a test, and the ways to fill it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import hotbay

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[2]
# What `cargo test --workspace` has built.
BUILDS = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).absolute() / "debug/deps"
PATIENCE = 120

# Each element waits while a file exists, so the work that is queued behind it does too.
STALL = "extern int access(const char *, int), usleep(int); while (!access({}, 0)) usleep(1000); out = 1"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)


def wait_for(events, name):
    while (event := events.get(PATIENCE))["event"] != name:
        pass
    return event


class Site:
    def __init__(self, root):
        self.root, self.plugins, self.switch = root, root / "plugins", root / "switch"
        self.plugins.mkdir(mode=0o755)
        self.config = {
            "plugin_dirs": [str(self.plugins)],
            "state_dir": str(root / "state"),
            "timeout_seconds": PATIENCE,
            "trial_seconds": 0,
        }
        self.hosts = []

    def host(self, config=None, **options):
        options = {"installed": False, **options}
        self.hosts.append(hotbay.Host(config=self.config | (config or {}), **options))
        return self.hosts[-1]

    def close(self):
        self.switch.unlink(missing_ok=True)
        for host in self.hosts:
            host.close()

    def put(self, name, content):
        (self.root / "incoming").write_bytes(content)
        (self.root / "incoming").replace(self.plugins / name)

    def put_built(self, name, build=0):
        self.put(f"lib{name}.so", (BUILDS / f"lib{name}.so").read_bytes() + bytes(build))

    def put_c(self, name, source, **defines):
        flags = [f"-D{key}={value}" for key, value in defines.items()]
        flags += ["-shared", "-fPIC", "-I", REPOSITORY / "plugin-api/include"]
        subprocess.run(["cc", *flags, source, "-o", self.root / "built", "-ldl"], check=True)
        self.put(name, (self.root / "built").read_bytes())

    def put_acme(self, minor=0, before=""):
        self.put_c("libacme.so", HERE / "acme.c", VERSION=f'"1.{minor}.0"', BEFORE=before)

    def put_hanging_acme(self):
        self.put_acme(before=f'HANG_WHILE("{self.switch}")')

    def wait_until_hanging(self):
        wait_until(self.switch.with_suffix(".reached").exists)

    def stall(self, stream):
        """Queues work that ends only when the switch is removed, and returns what it writes."""
        body = STALL.format(json.dumps(str(self.switch)))
        kernel, out = stream.device.compile(body, {"out": "output f32"}), stream.zeros(1 << 20)
        self.switch.touch()
        return stream.call(kernel, out=out)

    def simulate_cuda(self):
        """Returns the simulated driver's file. It writes any misuse to a log beside it."""
        driver = shutil.copy(BUILDS / "libhotbay_simulated_cuda.so", self.root / "libsimulated.so")
        self.put_built("hotbay_cuda")
        settings = {"driver_library": str(driver), "use_nvrtc": False, "use_cublas": False}
        self.config["plugins"] = {"cuda": {"config": settings}}
        return driver

    def environment(self):
        """For a process whose hosts find this site with no arguments."""
        (self.root / "config.json").write_text(json.dumps(self.config))
        path = f"{HERE}:{REPOSITORY / 'scripts'}"
        return os.environ | {"HOTBAY_CONFIG": str(self.root / "config.json"), "PYTHONPATH": path}

    def run_python(self, script, *arguments):
        """Runs a program that must succeed and print no error. Returns what it printed."""
        command = [
            sys.executable,
            "-X",
            "faulthandler",
            "-c",
            textwrap.dedent(script),
            *map(str, arguments),
        ]
        ran = subprocess.run(
            command,
            env=self.environment() | {"PYTHONMALLOC": "debug", "PYTHONWARNINGS": "ignore"},
            cwd=self.root,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
            check=False,
        )
        assert (ran.returncode, ran.stderr) == (0, ""), ran.stdout + ran.stderr
        return ran.stdout
