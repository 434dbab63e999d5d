"""The one report, in Markdown."""

import time
from pathlib import Path


class Failed(Exception):
    """A step found a fault. The message goes into the report."""


class NotRun(Exception):
    """A step needs something that this machine lacks."""


def quoted(output: str, lines: int = 80) -> str:
    """The end of a program's output, as a block of code."""
    kept = [line[:400] for line in output.strip().splitlines()[-lines:]]
    return "\n".join(["```text", *kept, "```"])


def table(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


class Report:
    def __init__(self, path: Path, simulated: bool) -> None:
        self.path = path
        self.title = f"# hotbay on a GPU, {time.strftime('%Y-%m-%d')}"
        if simulated:
            self.title = "# A rehearsal on the simulated driver: no figure here is a GPU's"
        self.summary: list[list[str]] = []
        self.sections: list[str] = []
        # If the file cannot be written, that shows before any time is spent.
        path.write_text(self.title, encoding="utf-8")

    def add(self, name: str, outcome: str, seconds: float, text: str) -> None:
        print(f"{outcome:8} {name} ({seconds:.0f} s)", flush=True)
        self.summary.append([name, outcome, f"{seconds:.0f}"])
        self.sections.append(f"## {name}: {outcome}\n\n{text}")
        self.path.write_text(self.text(), encoding="utf-8")

    def has_failure(self) -> bool:
        return any(outcome == "FAILED" for _, outcome, _ in self.summary)

    def text(self) -> str:
        """The summary comes last, where it is seen in a terminal."""
        summary = table(["step", "outcome", "seconds"], self.summary)
        return "\n\n".join([self.title, *self.sections, "## Summary", summary]) + "\n"
