"""Has Cargo build the native module, the command and the bundled plugins, and puts them in a wheel.

Set HOTBAY_PROFILE=dev for a quick, unoptimized build.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each package, with the file that it makes and where that goes. The CPU backend is compiled in.
PLACES = {
    "hotbay-python": ("libhotbay_python.so", "_core.abi3.so"),
    "hotbay": ("hotbay", "_bundled/hotbay"),
    **{
        f"hotbay-{name}": (f"libhotbay_{name}.so", f"_bundled/plugins/libhotbay_{name}.so")
        for name in ("attention", "cuda", "opencl")
    },
}


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_")
        if not platform.startswith("linux"):
            raise SystemExit("hotbay's Python package needs Linux")
        if shutil.which("cargo") is None:
            raise SystemExit("building hotbay needs Rust; install it, or install a wheel")
        if version == "editable":
            raise SystemExit("hotbay has no editable install; run `pip install .` after a change")
        command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
        command += ["--profile", os.environ.get("HOTBAY_PROFILE", "release")]
        command += [f"--package={package}" for package in PLACES]
        # The module works with every Python from 3.10 on, so its build asks none.
        environment = os.environ | {"PYO3_NO_PYTHON": "1"}
        lines = subprocess.check_output(command, cwd=self.root, env=environment).splitlines()
        built = {
            Path(it).name: it for line in lines for it in json.loads(line).get("filenames", [])
        }
        for name, place in PLACES.values():
            build_data["force_include"][built[name]] = f"hotbay/{place}"
        build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")
