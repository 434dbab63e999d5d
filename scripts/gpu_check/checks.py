"""The steps, the most telling first."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import timings
from .machine import Machine
from .report import Failed, NotRun, quoted

KNOWN_ANSWERS = ["run", "--once", "--no-builtin", "--policy", "require-gpu"]
# These tests of `any_gpu` have steps of their own, since each needs the GPU to itself.
FAULTING_BUILD = "a_build_whose_kernel_faults"
LARGE_SWAP = "a_swap_with_much_memory"
CAPTURE = "broken_captures"
ISOLATION = "faulting_workers"


@dataclass
class Step:
    name: str
    # Its part of the time, in relation to the other steps.
    share: int
    # Returns what the report says of it, or raises `Failed` or `NotRun`.
    run: Callable[[Machine], str]


def devices(machine: Machine) -> str:
    gpus = [it for it in machine.ask_hotbay("devices") if it["plugin"] == "cuda"]
    if not gpus:
        machine.run(machine.hotbay, "doctor", "--policy", "require-gpu")
        raise Failed("The CUDA plugin offers no device.")
    gpu, details = gpus[0], gpus[0]["details"]
    text = (
        f"{gpu['name']} with {gpu['total_memory'] / 2**30:.0f} GiB, a driver for CUDA "
        f"{details['driver_version']}, and NVRTC {details['nvrtc_version']}."
    )
    if details["nvrtc_version"] is None:
        raise Failed(f"{text} Install PyTorch for CUDA in this Python, or pass `--wheels`.")
    return text


def known_answers(machine: Machine) -> str:
    lines = machine.run(machine.hotbay, *KNOWN_ANSWERS).splitlines()
    return quoted("\n".join(line for line in lines if " state " not in line))


def run_tests(machine: Machine, *filters: str) -> str:
    output = machine.run(machine.scratch / "deps/cuda-tests", "--include-ignored", *filters)
    if not re.search(r"test result: ok\. [1-9]", output):
        raise Failed(f"No test ran.\n\n{quoted(output)}")
    return output


def tests(machine: Machine) -> str:
    skipped = [FAULTING_BUILD, LARGE_SWAP, CAPTURE, ISOLATION]
    note = ""
    if "HOTBAY_TEST_PTXAS" not in machine.environment:
        skipped.append("a_cubin_loads")
        note = "\n\nThe test of cubins was not run, since there is no ptxas."
    threads = f"--test-threads={min(6, os.cpu_count() or 1)}"
    output = run_tests(machine, "any_gpu::", threads, *(f"--skip={it}" for it in skipped))
    return quoted(output, 1) + note


def conformance(machine: Machine) -> str:
    # One check that hangs must leave the others some of the step's time.
    options = ["--small", "--timeout=600"] if machine.simulated else ["--timeout=45"]
    return quoted(machine.run(machine.hotbay, "check", *options, machine.plugin))


def large_swap(machine: Machine) -> str:
    output = run_tests(machine, LARGE_SWAP, "--nocapture")
    swap = json.loads(re.findall(r"^swap: (.*)", output, re.MULTILINE)[0])
    pause = swap["pause_seconds"] * 1e3
    verdict = "" if machine.simulated else f" The target of 1 ms is {timings.verdict(pause < 1)}."
    return (
        f"With {swap['resident_bytes'] / 2**30:.2f} GiB in {swap['buffers']} buffers, calls were "
        f"held for {pause:.3f} ms, and {swap['bytes_copied']} bytes were copied.{verdict}"
    )


def isolation(machine: Machine) -> str:
    output = run_tests(machine, ISOLATION, "--nocapture", "--test-threads=1")
    recovery = json.loads(re.findall(r"^recovery: (.*)", output, re.MULTILINE)[0])
    return (
        f"With {recovery['resident_bytes'] / 2**30:.2f} GiB resident, a kernel's fault ended its "
        f"worker, and the next right answer came {recovery['seconds'] * 1e3:.0f} ms after the "
        "launch. No buffer was lost."
    )


def python_tensors(machine: Machine) -> str:
    driver = machine.settings.get("driver_library", "libcuda.so.1")
    return quoted(machine.run(sys.executable, "-B", "-m", "gpu_check.cuda_tensors", driver))


def sanitizer(machine: Machine) -> str:
    program = machine.tool("compute-sanitizer")
    if machine.simulated or not program:
        raise NotRun("It needs `compute-sanitizer` and NVIDIA's own driver.")
    # The backend handles the driver's errors, such as for an attribute that it no longer has.
    options = ["--error-exitcode=1", "--target-processes=all", "--report-api-errors=no"]
    # A pooled block may be larger than its buffer, and would hide a small overrun.
    config = ["--config", str(machine.write_config("unpooled.json", pool_bytes=0))]
    outputs = [
        machine.run(program, f"--tool={tool}", *options, machine.hotbay, *KNOWN_ANSWERS, *config)
        for tool in ("memcheck", "racecheck")
    ]
    return "\n\n".join(quoted(output, 1) for output in outputs)


def embed(machine: Machine) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    model = machine.model or cache / "hotbay/models/sentence-transformers/all-MiniLM-L6-v2"
    if not (model / "model.safetensors").exists():
        raise NotRun("The model is not here. `--model` names its folder.")
    count = 1 if machine.simulated else 200
    lines = "".join(f"Line {number}{' of many' * (number % 20)}\n" for number in range(count))
    embeddings, times = [], []
    for device in ("cuda:0", "cpu:0"):
        options: list[str | Path] = ["--model", model, "--plugins", machine.plugins, "--json"]
        start = time.monotonic()
        output = machine.run(machine.scratch / "embed", *options, "--device", device, given=lines)
        times.append(f"{time.monotonic() - start:.1f} s on {device}")
        embeddings.append([value for line in output.splitlines() for value in json.loads(line)])
    errors = [abs(got - wanted) for got, wanted in zip(*embeddings, strict=True)]
    text = (
        f"Starting, loading and embedding {count} lines took {' and '.join(times)}. The largest "
        f"difference between the two is {max(errors):.1e}."
    )
    if not all(error < 1e-4 for error in errors):
        raise Failed(text)
    return text


STEPS = [
    Step("devices", 30, devices),
    Step("known-answers", 20, known_answers),
    Step("conformance", 110, conformance),
    Step("tests", 80, tests),
    Step("faulting-build", 20, lambda machine: quoted(run_tests(machine, FAULTING_BUILD), 1)),
    Step("large-swap", 20, large_swap),
    Step("isolation", 30, isolation),
    Step("graph-capture", 15, lambda machine: quoted(run_tests(machine, CAPTURE), 1)),
    Step("python-tensors", 25, python_tensors),
    Step("timings", 100, timings.run),
    Step("sanitizer", 45, sanitizer),
    Step("embed", 25, embed),
]
