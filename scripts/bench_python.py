#!/usr/bin/env python3
"""Times a named op on NumPy arrays of 16 elements in turns with `numpy.add`, and prints the ratios.

Usage: scripts/bench_python.py

It needs NumPy, the installed hotbay package, and `make` with a C compiler for the op.
"""

import statistics
import subprocess
import sys
import tempfile
import timeit

import hotbay
import numpy as np

ROUNDS, CALLS = 101, 5000
PAIRS = [("scale(x, out=y)", "add(x, x, out=y)"), ("scale(x)", "add(x, x)")]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/acme"
        new = ["new", folder, "--id=acme", "--kind=op", "--lang=c"]
        subprocess.run([sys.executable, "-m", "hotbay", *new], check=True, capture_output=True)
        subprocess.run(["make", "-sC", folder], check=True)
        with hotbay.Host(folder, installed=False) as host:
            x, y = np.arange(16, dtype=np.float32), np.zeros(16, np.float32)
            scale = host.op("acme.scale/1", factor=2)
            if not np.array_equal(scale(x, out=y), x + x) or not np.array_equal(scale(x), x + x):
                raise SystemExit("the op's answer is wrong")
            names = {"scale": scale, "add": np.add, "x": x, "y": y}
            print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}")
            for pair in PAIRS:
                timers = [timeit.Timer(call, globals=names) for call in pair]
                rounds = [[it.timeit(CALLS) / CALLS * 1e9 for it in timers] for _ in range(ROUNDS)]
                ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
                low, ratio, high = statistics.quantiles(ours / theirs for ours, theirs in rounds)
                print(
                    f"{pair[0]:16} {ours:5.0f} ns  {pair[1]:17} {theirs:5.0f} ns"
                    f"  {ratio:.2f} times as long (quartiles {low:.2f} and {high:.2f})"
                )


if __name__ == "__main__":
    main()
