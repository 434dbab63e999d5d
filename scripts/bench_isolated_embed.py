#!/usr/bin/env python3
"""Times the `embed` example with and without isolation, in turns.

Usage: scripts/bench_isolated_embed.py EXAMPLE PLUGIN
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 61
LINES = [f"Line {number}{' of many' * (2 + number % 14)}\n" for number in range(96)]


def start(example: str, folder: Path, isolation: str) -> subprocess.Popen[str]:
    config = folder / f"{isolation}.json"
    config.write_text(json.dumps({"isolation": isolation}))
    command = [example, "--json", "--device", "cpu:0", "--plugins", str(folder / "plugins")]
    environment = os.environ | {"HOTBAY_CONFIG": str(config)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)


def seconds(example: subprocess.Popen[str]) -> float:
    """How long a running example takes over the lines."""
    assert example.stdin and example.stdout
    since = time.monotonic()
    example.stdin.write("".join(LINES))
    example.stdin.flush()
    if not all(example.stdout.readline() for _ in LINES):
        sys.exit("the example ended early")
    return time.monotonic() - since


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    example, plugin = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plugins").mkdir(mode=0o755)
        shutil.copy(plugin, folder / "plugins")
        with start(example, folder, "none") as plain, start(example, folder, "process") as isolated:
            # The first round includes loading the model.
            speeds = [seconds(plain) / seconds(isolated) for _ in range(1 + ROUNDS)][1:]
    low, median, high = statistics.quantiles(speeds)
    print(f"isolated, it runs at {median:.2f} of the speed (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
