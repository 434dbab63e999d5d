"""Runs the checks within their time, and rewrites the report after each."""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

from .checks import STEPS, Step
from .machine import Machine
from .report import Failed, NotRun, Report

# Eight minutes, less what it takes to start and to end.
SECONDS = 465


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check run", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--only", action="append", choices=[step.name for step in STEPS], help="repeatable")
    add("--seconds", type=float, default=SECONDS, help="for all steps; default: %(default)s")
    add("--wheels", type=Path, help="the folder that holds `nvidia`; default: this Python's")
    add("--model", type=Path, help="all-MiniLM-L6-v2; default: where `embed` downloads it")
    add("--simulated", action="store_true", help="rehearse on the simulated driver and the CPU")
    return parser.parse_args()


def attempt(step: Step, machine: Machine) -> tuple[str, str]:
    """The step's outcome, and what the report says of it."""
    try:
        return "passed", step.run(machine)
    except NotRun as reason:
        return "not run", str(reason)
    except Failed as failure:
        return "FAILED", str(failure)
    except Exception:  # noqa: BLE001 - a mistake in one step must not cost the others their turn.
        return "FAILED", f"```text\n{traceback.format_exc()}```"


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    steps = [step for step in STEPS if not options.only or step.name in options.only]
    report = Report(options.report, options.simulated)
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(Path(scratch), options.simulated, options.wheels, options.model)
        for index, step in enumerate(steps):
            # A step may use whatever the earlier ones have left, but not the later ones' shares.
            later = sum(it.share for it in steps[index + 1 :]) / sum(it.share for it in steps)
            start, machine.deadline = time.monotonic(), deadline - later * options.seconds
            outcome, text = attempt(step, machine)
            report.add(step.name, outcome, time.monotonic() - start, text)
    print(f"\n{report.text()}\nThe report is in {options.report}.")
    return int(report.has_failure())


if __name__ == "__main__":
    sys.exit(main())
