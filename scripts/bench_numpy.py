#!/usr/bin/env python3
"""Runs `hotbay bench` and NumPy in turns, and prints how many times as fast hotbay is.

Usage: scripts/bench_numpy.py [--rounds N] [--only TEXT] [DIR]

DIR holds release builds (default: target/release). It needs NumPy and threadpoolctl.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# They force a kernel on OpenBLAS, which may be half as fast as the one it would choose.
for forced in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(forced, None)

import numpy as np
from threadpoolctl import threadpool_info  # type: ignore[import-untyped]

Job = Callable[[], object]
Row = dict[str, float]
MATMULS = [f"matmul-f{bits}-{side}" for bits in (32, 64) for side in (64, 256, 1024, 2048)]
WEIGHTS = ("576x576", "576x3072", "4096x4096", "576x49152")
SHAPES = [f"{m}x{kn}{t}" for kn in WEIGHTS for m in (1, 2, 4, 8, 32, 256) for t in ("", "-t")]
SHAPES += ["9of1x64x512-t", "9of1x512x64", "9of128x64x128-t", "9of128x128x64"]
SHAPES += ["384of24x32x24-t", "384of24x24x32"]
TYPES = ("f32", "bf16", "f16", "i8")
# OpenBLAS's threads spin for a while after a call, and would take a core from hotbay.
SETTLE_SECONDS = 0.3


def numpy_job(name: str) -> Job:
    """NumPy's way to do what the benchmark of this name does."""
    generator = np.random.default_rng(1)
    if name in MATMULS:
        _, kind, side = name.split("-")
        a, b, c = generator.uniform(-2, 2, (3, int(side), int(side))).astype(f"float{kind[1:]}")
        return lambda: np.matmul(a, b, out=c)
    if name in SHAPES:
        *batch, m, k, n = map(int, re.findall(r"\d+", name))
        a, c = (generator.random((*batch, m, cols), np.float32) for cols in (k, n))
        b = generator.random((*batch, k, n), np.float32)
        b = np.ascontiguousarray(b.mT).mT if name.endswith("-t") else b
        return lambda: np.matmul(a, b, out=c)
    x, y = (generator.uniform(-2, 2, 1 << 24).astype(np.float32) for _ in range(2))
    return x.sum if name == "sum-f32-16m" else lambda: np.float32(1.5) * x + np.tanh(y)


def median_seconds(job: Job) -> float:
    """Times a job as `hotbay bench` does."""
    start = time.perf_counter()
    while time.perf_counter() - start < 0.1:
        job()
    times: list[float] = []
    start = time.perf_counter()
    while len(times) < 21 or time.perf_counter() - start < 0.4:
        before = time.perf_counter()
        job()
        times.append(time.perf_counter() - before)
    time.sleep(SETTLE_SECONDS)
    return statistics.median(times)


def bench(builds: Path, plugin: str, names: list[str]) -> dict[str, Row]:
    """Runs benchmarks on the first device of one plugin, with no other plugin about."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(builds / f"libhotbay_{plugin}.so", folder)
        command = [str(builds / "hotbay"), "bench", "--json", "--no-builtin", "--plugins", folder]
        command += ["--device", f"{plugin}:0", *(f"--only={name}" for name in names)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return {row["name"]: row for row in json.loads(output)}


def show(name: str, peer: str, pairs: list[tuple[float, float]]) -> float:
    """Prints the medians of hotbay's times, the peer's times and their ratios."""
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = [theirs / ours for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    print(
        f"{name:22} {ours * 1e6:12.3f} us  {peer:18} {theirs * 1e6:12.3f} us"
        f"  {ratio:5.2f}  ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return ratio


def against_numpy(builds: Path, plugin: str, name: str, rounds: int) -> float:
    job = numpy_job(name)
    pairs = [
        (bench(builds, plugin, [name])[name]["median_seconds"], median_seconds(job))
        for _ in range(rounds)
    ]
    return show(name, "NumPy", pairs)


def product_against_numpy(builds: Path, shape: str, rounds: int) -> None:
    """Compares a product in each type with NumPy's in f32, and one row with the read bandwidth."""
    job, names = numpy_job(shape), [f"product-{kind}-{shape}" for kind in TYPES]
    peer = ["read-bandwidth"] if re.match(r"1x(4096|576x49152)", shape) else []
    runs = [(bench(builds, "cpu", names + peer), median_seconds(job)) for _ in range(rounds)]
    line = f"{shape:18} NumPy {statistics.median(theirs for _, theirs in runs) * 1e6:9.1f} us"
    for kind, name in zip(TYPES, names, strict=True):
        ratio = statistics.median(theirs / rows[name]["median_seconds"] for rows, theirs in runs)
        line += f"  {kind} {ratio:5.2f}"
        if peer:
            share = statistics.median(rate(rows[name]) / rate(rows[peer[0]]) for rows, _ in runs)
            line += f" ({share:.2f} of the bandwidth)"
    print(line, flush=True)


def rate(row: Row) -> float:
    return row["bytes"] / row["median_seconds"]


def against_own(builds: Path, name: str, peer: str, rounds: int) -> None:
    """Compares two rows of one run. The peer's time is scaled to the same number of bytes."""
    pairs = []
    for _ in range(rounds):
        rows = bench(builds, "cpu", [name, peer])
        scale = rows[name].get("bytes", 1) / rows[peer].get("bytes", 1)
        pairs.append((rows[name]["median_seconds"], rows[peer]["median_seconds"] * scale))
    show(name, peer, pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="?", type=Path, default=Path("target/release"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the benchmarks whose name contains this")
    options = parser.parse_args()
    builds, rounds, only = options.builds, options.rounds, options.only

    for blas in threadpool_info():
        words = (blas["internal_api"], blas["version"], blas.get("architecture"))
        print(f"NumPy {np.__version__} with", *words, f"on {blas['num_threads']} threads")
    print("Each line: hotbay's time, the peer's, and how many times as fast hotbay is.")
    ratios = [against_numpy(builds, "cpu", name, rounds) for name in MATMULS if only in name]
    if ratios:
        print(f"matmul, geometric mean: {statistics.geometric_mean(ratios):.2f}")
    for shape in SHAPES:
        if only in f"product-{shape}":
            product_against_numpy(builds, shape, rounds)
    for name in ("sum-f32-16m", "map-f32-16m"):
        if only in name:
            against_numpy(builds, "cpu", name, rounds)
    for name, peer in (
        ("axpy-f32-16m", "memory-bandwidth"),
        ("copy-256mib", "memory-bandwidth"),
        ("call-host", "call-bare"),
        ("call-host-2-threads", "call-host"),
        ("call-named", "call-host"),
        ("token-beside-prompt", "token-alone"),
        ("linear-token-beside-prompt", "linear-token-alone"),
        ("swap-pause-4gib", "swap-pause-4mib"),
    ):
        if only in name:
            against_own(builds, name, peer, rounds)

    if only in "opencl":
        print("Through the OpenCL plugin:")
        try:
            rows = bench(builds, "opencl", ["call-bare", "call-host", "launch-and-wait"])
        except (OSError, subprocess.CalledProcessError):
            print("left out: the plugin is not built, or has no device")
            return
        for name, row in rows.items():
            print(f"{name:22} {row['median_seconds'] * 1e6:12.3f} us")
        against_numpy(builds, "opencl", "map-f32-16m", rounds)


if __name__ == "__main__":
    main()
