#!/usr/bin/env python3
"""Times how the real command reacts to files: a scan, and a rename until new code serves.

Usage: scripts/bench_files.py [DIR], where DIR holds release builds (default: target/release).
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

RUNS = 11
MANIFEST = {
    "abi": 1,
    "id": "many",
    "version": "1.0.0",
    "config_schema": {"type": "object", "properties": {"n": {"type": "integer", "default": 1}}},
}


def variant(library: bytes, number: int) -> bytes:
    """A loader ignores bytes after a library's end, and they give it a new hash."""
    return library + str(number).encode()


def scan_seconds(hotbay: Path, work: Path) -> dict[int, float]:
    """The time that each number of plugin files adds to a scan that finds only one."""
    literal = json.dumps(json.dumps(MANIFEST))
    source = f'__attribute__((used, section(".hotbay"))) const char manifest[] = {literal};'
    compiler = ["cc", "-shared", "-xc", "-", "-o", str(work / "many.so")]
    subprocess.run(compiler, input=source.encode(), check=True)
    library = (work / "many.so").read_bytes()
    times: dict[int, list[float]] = {0: [], 100: [], 1000: []}
    for count in times:
        (work / str(count)).mkdir()
        for number in range(count + 1):
            (work / str(count) / f"{number}.so").write_bytes(variant(library, number))
    for _ in range(RUNS):
        for count, runs in times.items():
            start = time.perf_counter()
            command = [str(hotbay), "schema", "many", "--plugins", str(work / str(count))]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            runs.append(time.perf_counter() - start)
    alone = statistics.median(times.pop(0))
    return {count: statistics.median(runs) - alone for count, runs in times.items()}


def wait_for(lines: Iterable[str], key: str, value: str) -> None:
    for event in map(json.loads, lines):
        # A warning would mean that the trial was not whole.
        if event["event"] in ("warning", "swap-failed"):
            sys.exit(event["error"]["message"])
        if event.get(key) == value:
            return
    sys.exit(f"hotbay ended before an event with {key} {value}")


def rename_seconds(hotbay: Path, plugin: Path, work: Path) -> float:
    """From renaming a file that was never tried into place until `swapped`, under traffic."""
    library, folder = plugin.read_bytes(), work / "plugins"
    folder.mkdir()
    (folder / plugin.name).write_bytes(library)
    command = [str(hotbay), "run", "--json", "--exercise", "--plugins", str(folder)]
    times = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        assert host.stdout is not None
        wait_for(host.stdout, "event", "exercising")
        for number in range(RUNS):
            (work / "incoming").write_bytes(variant(library, number))
            start = time.perf_counter()
            (work / "incoming").rename(folder / plugin.name)
            wait_for(host.stdout, "event", "swapped")
            times.append(time.perf_counter() - start)
            wait_for(host.stdout, "to", "unloaded")
        host.terminate()
        host.communicate()
    if host.returncode != 0:
        sys.exit("a call failed or was wrong during the swaps")
    return statistics.median(times)


def main() -> None:
    built = Path(sys.argv[1] if len(sys.argv) > 1 else "target/release").resolve()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "config.json").touch()
        os.environ.update(HOTBAY_CONFIG=f"{work}/config.json", HOTBAY_CACHE_DIR=f"{work}/cache")
        os.environ.update(HOTBAY_STATE_DIR=f"{work}/state")
        scans = scan_seconds(built / "hotbay", work)
        for count, seconds in scans.items():
            print(f"scan of {count:4} files  {seconds * 1e3:7.1f} ms")
        print(f"ratio               {scans[1000] / scans[100]:7.1f}")
        seconds = rename_seconds(built / "hotbay", built / "libhotbay_cpu.so", work)
        print(f"rename to serving   {seconds * 1e3:7.1f} ms")


if __name__ == "__main__":
    main()
