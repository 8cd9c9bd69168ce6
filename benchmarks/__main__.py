"""`python -m benchmarks [SECTION ...]`: prints Markdown, with progress on stderr."""

import argparse
import importlib
import os
import signal
import sys
import time
import traceback

from d2_tracking.delivery.faults import log_errors
from tests.support.isolation import isolate

from . import machine

SECTIONS = {
    "write": "The cost of `write()`",
    "outage": "During an outage",
    "start": "Start and exit",
    "latency": "Latency and idle cost",
    "backlog": "`sync` to MLflow",
    "step": "Step time",
    "diagnosis": "The cost of diagnosis",
    "findings": "Findings of slowness",
    "evaluation": "The evaluation report",
    "pictures": "The report's pictures",
    "suspects": "Suspect labels",
    "loader": "The first batch",
    "datasets": "Recording data sets",
    "checks": "Checking the set-up",
    "long": "Long runs",
    "reading": "`show` and `compare`",
    "coverage": "How often intervals hold the truth",
    "faults": "Faults",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all"
    )
    parser.add_argument("--quick", action="store_true", help="a fifth of the samples, to check a change")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}. Choose from: {', '.join(SECTIONS)}")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that jobs are ended.
    began, load = time.monotonic(), os.getloadavg()[0]
    failures: list[Exception] = []

    def fail(error: Exception) -> None:
        traceback.print_exception(error)
        failures.append(error)

    isolate()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from .lab import Lab  # The SDKs read their switches when they are imported.

    print(machine.describe(), end="\n\n", flush=True)
    with Lab(arguments.quick) as lab:
        for name in arguments.sections or SECTIONS:
            print(f"[{time.monotonic() - began:4.0f} s] {name}", file=sys.stderr, flush=True)
            parts = ["**Not measured**: see the error."]
            with log_errors(name, fail), lab.section():
                parts = importlib.import_module(f".{name}", __package__).measure(lab)
            print(f"### {SECTIONS[name]}", *parts, sep="\n\n", end="\n\n", flush=True)
    size = "reduced sizes" if arguments.quick else "full sizes"
    print(f"This run took {time.monotonic() - began:.0f} s at {size}. Load average before it: {load:.1f}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
