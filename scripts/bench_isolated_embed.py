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

ROUNDS = 9
LINES = "".join(f"Line {number}{' of many' * (2 + number % 14)}\n" for number in range(256))


def seconds(example: str, folder: Path, isolation: str) -> float:
    """The time of one whole run, from starting the host to the last embedding."""
    config = folder / f"{isolation}.json"
    config.write_text(json.dumps({"isolation": isolation}))
    command = [example, "--json", "--device", "cpu:0", "--plugins", str(folder / "plugins")]
    environment = os.environ | {"HOTBAY_CONFIG": str(config)}
    start = time.monotonic()
    subprocess.run(
        command, input=LINES, text=True, env=environment, capture_output=True, check=True
    )
    return time.monotonic() - start


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    example, plugin = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plugins").mkdir(mode=0o755)
        shutil.copy(plugin, folder / "plugins")
        # The first run fills the caches.
        seconds(example, folder, "none")
        speeds = [
            seconds(example, folder, "none") / seconds(example, folder, "process")
            for _ in range(ROUNDS)
        ]
    low, median, high = min(speeds), statistics.median(speeds), max(speeds)
    print(f"isolated, it runs at {median:.2f} of the speed ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
