"""Times hotbay, PyTorch and a yardstick in turns, each in a process of its own."""

import importlib.metadata
import importlib.util
import json
import select
import statistics
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from .jobs import Job, Row, rows
from .machine import Machine, end
from .report import Failed, quoted, table

TURNS = 5
TURN_SECONDS = 0.03
# More launches than the driver queues at once would time the GPU, and not the call.
MOST_CALLS = 500

HEADS = ["job", "hotbay, us", "speed over PyTorch's", "over the yardstick's", "target"]
METHOD = (
    f"Each figure is the median of {TURNS} turns, with the range in brackets. The yardstick is a "
    "bare `cuLaunchKernel` for a launch, and otherwise the bandwidth of a copy on the device."
)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


class Peer:
    """A process that times jobs. After a failure, the next job starts it again."""

    def __init__(self, machine: Machine, name: str, command: list[str | Path]) -> None:
        self.machine, self.name, self.command = machine, name, command
        self.errors = machine.scratch / f"{name}.errors"
        self.process: subprocess.Popen[str] | None = None

    def seconds(self, job: Job, calls: int) -> float:
        """The time of one call, among so many."""
        if self.process is None:
            with self.errors.open("w") as errors:
                self.process = self.machine.start(self.command, subprocess.PIPE, errors)
        asked, answers = self.process.stdin, self.process.stdout
        assert asked and answers
        try:
            print(json.dumps({"job": asdict(job), "calls": calls}), file=asked, flush=True)
            is_ready = select.select([answers], [], [], self.machine.seconds_left())[0]
            answer = json.loads(answers.readline()) if is_ready else {"error": "ran out of time"}
        except (BrokenPipeError, json.JSONDecodeError):
            answer = {"error": f"ended\n\n{quoted(self.errors.read_text(errors='replace'), 8)}"}
        if "error" in answer:
            self.close()
            raise Failed(f"{self.name}: {answer['error']}")
        return float(answer["seconds"])

    def close(self) -> None:
        if self.process:
            end(self.process)
        self.process = None


def in_turns(entrants: list[tuple[Peer, Job]], most_calls: int) -> list[list[float]]:
    """The times of each entrant. Two first calls warm it up, and tell how many fill a turn."""
    first = [[peer.seconds(job, 1) for _ in range(2)][1] for peer, job in entrants]
    calls = max(1, min(most_calls, int(TURN_SECONDS / first[0])))
    turns = [[peer.seconds(job, calls) for peer, job in entrants] for _ in range(TURNS)]
    return [list(times) for times in zip(*turns, strict=True)]


def label(job: Job) -> str:
    return f"{job.kind} {job.data_type} {job.rows} x {job.cols}"


def measure(row: Row, own: Peer, yardstick: Peer, torch: Peer | None) -> list[str]:
    """One line of the table."""
    # A rival's time is divided by its scale, to be for as many bytes as hotbay's job moves.
    rivals: dict[str, tuple[Peer, Job, float]] = {}
    if torch:
        rivals["torch"] = (torch, row.job, 1)
    if row.yardstick:
        rivals["yardstick"] = (yardstick, *row.yardstick)
    entrants = [(own, row.job), *((peer, job) for peer, job, _ in rivals.values())]
    ours, *theirs = in_turns(entrants, 2 if own.machine.simulated else MOST_CALLS)
    medians, cells = {}, {"torch": "", "yardstick": ""}
    for (name, (_, _, scale)), times in zip(rivals.items(), theirs, strict=True):
        speeds = [time / scale / our for our, time in zip(ours, times, strict=True)]
        medians[name] = statistics.median(speeds)
        cells[name] = f"{medians[name]:.2f} ({min(speeds):.2f} to {max(speeds):.2f})"
    judged, target = medians.get("yardstick" if row.yardstick else "torch"), ""
    if row.target and judged is not None and not own.machine.simulated:
        target = f"{row.target:.2f} {verdict(judged >= row.target)}"
    return [label(row.job), f"{statistics.median(ours) * 1e6:.1f}", *cells.values(), target]


def run(machine: Machine) -> str:
    """A missed target is marked in the table. Only a job that cannot be timed fails the step."""
    timer: list[str | Path] = [machine.scratch / "gpu-timer", machine.config]
    own, yardstick = Peer(machine, "hotbay", timer), Peer(machine, "yardstick", timer)
    torch, heading = None, "This Python has no PyTorch, so nothing is compared with it."
    if importlib.util.find_spec("torch"):
        device = "cpu" if machine.simulated else "cuda"
        command: list[str | Path] = [sys.executable, "-B", "-m", "gpu_check.torch_peer", device]
        torch = Peer(machine, "PyTorch", command)
        heading = f"Beside PyTorch {importlib.metadata.version('torch')}, on `{device}`."
    lines, failures = [], []
    try:
        for row in rows(machine.simulated):
            if machine.seconds_left() == 0:
                failures.append(f"The time ran out before {label(row.job)}.")
                break
            try:
                lines.append(measure(row, own, yardstick, torch))
            except Failed as failure:
                failures.append(f"{label(row.job)}: {failure}")
                # A PyTorch that has never answered, as one built without CUDA, is left out.
                if torch and not lines and torch.process is None and own.process:
                    torch = None
    finally:
        for peer in filter(None, (own, yardstick, torch)):
            peer.close()
    text = "\n\n".join([f"{heading} {METHOD}", table(HEADS, lines), *failures])
    if failures:
        raise Failed(text)
    return text
