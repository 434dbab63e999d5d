"""The binaries, NVIDIA's libraries and tools, and running programs within a deadline."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import IO, Any

from .report import Failed, quoted


def own_wheels() -> Path | None:
    """The site-packages in which this Python has NVIDIA's wheels, as PyTorch brings them."""
    spec = importlib.util.find_spec("nvidia")
    folders = list(spec.submodule_search_locations or []) if spec else []
    return Path(folders[0]).parent if folders else None


def end(process: "subprocess.Popen[str]") -> None:
    """Ends a program that `Machine.start` began, with its children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in the driver cannot be killed, and must not hold up the rest.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)


class Machine:
    def __init__(
        self, scratch: Path, simulated: bool, wheels: Path | None, model: Path | None
    ) -> None:
        archive = Path(__file__).parent.parent / "binaries.tar.xz"
        shutil.unpack_archive(archive, scratch)
        self.scratch, self.simulated, self.model = scratch, simulated, model
        self.wheels = wheels.absolute() if wheels else own_wheels()
        self.deadline = 0.0
        self.hotbay, self.plugins = scratch / "hotbay", scratch / "plugins"
        self.plugins.mkdir()
        self.plugin = Path(shutil.copy(scratch / "deps/libhotbay_cuda.so", self.plugins))

        self.environment = dict(os.environ)
        self.environment.pop("HOTBAY_PLUGINS", None)
        self.environment["PYTHONPATH"] = f"{scratch}/python:{os.environ.get('PYTHONPATH', '')}"
        settings = {"cache_dir": "cache"}
        if self.wheels:
            settings["python_environment"] = str(self.wheels)
            self.environment["HOTBAY_TEST_PYTHON"] = str(self.wheels)
        if simulated:
            driver = str(scratch / "deps/libhotbay_simulated_cuda.so")
            settings |= {"driver_library": driver, "cublas_library": driver}
            self.environment["HOTBAY_TEST_DRIVER"] = driver
        else:
            self.environment["HOTBAY_TEST_GPU"] = "1"
        for variable, key in (("NVRTC", "nvrtc_library"), ("CUBLAS", "cublas_library")):
            if named := os.environ.get(f"HOTBAY_TEST_{variable}"):
                settings[key] = os.path.abspath(named)
        if ptxas := os.environ.get("HOTBAY_TEST_PTXAS") or self.tool("ptxas"):
            self.environment["HOTBAY_TEST_PTXAS"] = ptxas
        self.settings = settings
        self.config = self.write_config("config.json")
        self.environment["HOTBAY_CONFIG"] = str(self.config)

    def write_config(self, name: str, **more_settings: int) -> Path:
        host = {
            "plugin_dirs": ["plugins"],
            "cache_dir": "cache",
            "state_dir": "state",
            "timeout_seconds": 120,
            # The conformance suite runs the cases, and a health check would disturb the timings.
            "trial_seconds": 0,
            "health_seconds": 1000,
            "plugins": {"cuda": {"config": {**self.settings, **more_settings}}},
        }
        file = self.scratch / name
        file.write_text(json.dumps(host), encoding="utf-8")
        return file

    def tool(self, name: str) -> str | None:
        """One of the toolkit's programs, from PATH, a toolkit or a wheel."""
        folders = [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
        if self.wheels:
            folders += [str(it) for it in sorted(self.wheels.glob("nvidia/*/bin"))]
        return shutil.which(name, path=os.pathsep.join(folders))

    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def start(
        self, command: list[str | Path], output: IO[str] | int, errors: IO[str]
    ) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            env=self.environment,
            text=True,
            start_new_session=True,
        )

    def run(self, *command: str | Path, given: str = "") -> str:
        """The standard output of a program, which must succeed before the deadline."""
        output, errors = self.scratch / "output", self.scratch / "errors"
        with output.open("w") as out, errors.open("w") as err:
            process = self.start(list(command), out, err)
        try:
            process.communicate(given, self.seconds_left())
            ending = f"ended with status {process.returncode}" if process.returncode else ""
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
        finally:
            end(process)
        said, complaints = (file.read_text(errors="replace") for file in (output, errors))
        if ending:
            name = Path(command[0]).name
            raise Failed(f"`{name}` {ending}.\n\n{quoted(complaints, 30)}\n\n{quoted(said, 150)}")
        return said

    def ask_hotbay(self, *arguments: str) -> Any:
        return json.loads(self.run(self.hotbay, *arguments, "--json"))
