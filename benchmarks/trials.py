"""One fault, happening to one job, and what came of it."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

from d2_tracking import Run
from tests.support.ports import free_port

from . import commands, contenders, report, sites, victims, workload
from .jobs import Job
from .lab import Lab
from .victims import Plan
from .writers import SERVED

BOUND = 20  # Seconds that a job is given after the fault.
_OUR_EXIT = 40  # Covers the wait for a delivery that stands still.
_SIGNALS = {"SIGHUP": signal.SIGHUP, "SIGTERM": signal.SIGTERM}
ON_TWO_RANKS = ("port", "orphans", "collective", *_SIGNALS)


@dataclass
class _Course:
    struck: bool = False
    moments: list[float] = field(default_factory=list)  # The fault, then each step after it.
    trained: bool = False
    stuck: bool = False


def run(lab: Lab, plan: Plan) -> report.Row:
    """Training, longest stall, wait at the end, points, status, notes."""
    site = lab.site(plan.tracker, faulty=True) if plan.tracker in SERVED else None
    with socket.create_server(("127.0.0.1", free_port())) as port:
        url = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        if plan.fault != "port":
            port.close()
        call = (victims.launch, plan, url) if plan.fault in ON_TWO_RANKS else (victims.train, plan)
        job = lab.job(*call, at=[site] if site else [])
        course = _follow(job, site, plan)
        ended = _wait(lambda: job.code is not None, 0 if course.stuck else _OUR_EXIT if plan.ours else BOUND)
    waited = time.monotonic() - course.moments[-1] if course.moments else 0
    code, notes = job.code, []
    if ended and (orphans := _ranks(job)):
        notes.append(f"{len(orphans)} orphaned ranks")
    elif ended:
        _wait(lambda: not job.helpers(), _OUR_EXIT if plan.ours else 5)  # They may still deliver.
    job.end()

    steps = len(course.moments) - 1 + (0 if plan.fault == "down" else victims.FAULT_AT)
    written = victims.WRITES if course.trained else steps // workload.PERIOD if course.struck else 0
    due = {workload.PERIOD * number - 1 for number in range(1, written + 1)}
    arrived = site.iterations("total_loss") if site else _local_points(job, plan.ours)
    points = f"{len(due & arrived)} of {written}"
    status = (
        (site.status() or "no run") if site else Run.open(job.directory / "out").status if plan.ours else ""
    )
    if site and plan.ours and plan.fault in ("down", "killed", "frozen"):
        site.proxy.up()
        commands.sync(job.directory / "out", plan.tracker, site.env)
        points += f"; {len(due & site.iterations('total_loss'))} after `sync`"
        status += f"; {site.status()} after `sync`"
    if plan.fault == "images" and isinstance(site, sites.MLflow):
        notes.append(f"{site.images()} of {victims.WRITES} images")
    if plan.fault in ("orphans", *_SIGNALS):
        notes.append("checkpoint saved" if any(job.directory.glob("out/*.pth")) else "no checkpoint")
    if plan.fault == "collective":
        notes.append("names rank 0 and its line" if "rank 0 has waited" in job.output else "no message")

    stall = report.number(max((b - a for a, b in pairwise(course.moments)), default=0), "s")
    if course.stuck:
        return "stuck", f"over {BOUND} s", "", points, status, ", ".join(notes)
    ending = report.number(waited, "s") if ended else f"over {waited:.0f} s"
    training = "survived" if course.trained else f"ended ({code})"
    timed = len(course.moments) > 2
    return training, stall if timed else "", ending if course.struck else "", points, status, ", ".join(notes)


def _follow(job: Job, site: sites.Site | None, plan: Plan) -> _Course:
    course = _Course()
    try:
        while not course.trained and not (plan.fault == "orphans" and job.code is not None):
            message = job.hear(BOUND) if course.struck else job.hear()
            if message == "begun":
                contenders.wait_for_runs([site] if site else [])
                job.tell()
            elif message == "fault":
                course.struck, course.moments = True, [time.monotonic()]
                _strike(job, site, plan.fault)
                with suppress(ConnectionError):
                    job.tell()
            elif message == "trained":
                course.trained = True
            elif course.struck:
                course.moments.append(message)
    except TimeoutError:
        if not course.struck:
            raise
        course.stuck = True
    except EOFError:
        if not course.struck and plan.fault != "port":
            raise
    return course


def _strike(job: Job, site: sites.Site | None, fault: str) -> None:
    if site and fault in ("down", "killed"):
        site.proxy.down()
    elif site and fault == "frozen":
        site.proxy.freeze()
    elif fault == "wandb-core":
        cores = [process for process in job.helpers() if process.name() == "wandb-core"]
        if not cores:
            raise RuntimeError("The job has no wandb-core to kill.")
        cores[0].kill()
    elif fault == "SIGKILL":
        job.process.kill()
    elif fault == "orphans":
        job.process.terminate()
    elif fault in _SIGNALS:
        os.killpg(job.pid, _SIGNALS[fault])


def _ranks(job: Job) -> list[psutil.Process]:
    """Those that outlive their launcher by more than a moment."""

    def find() -> list[psutil.Process]:
        found = []
        for process in job.helpers():
            with suppress(psutil.Error):
                found += [process] if "--multiprocessing-fork" in process.cmdline() else []
        return found

    _wait(lambda: not find(), 5)
    return find()


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return met


def _local_points(job: Job, ours: bool) -> set[int]:
    if ours:
        return sites.event_reader(job.directory / "out")()
    return {int(row["iteration"]) for row in _stock_rows(job) if "total_loss" in row}


def _stock_rows(job: Job) -> list[dict[str, float]]:
    file = job.directory / "out/metrics.json"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def run_tool(lab: Lab, ours: bool, data: Path, series: str, *command: object) -> report.Row:
    """Whether a result of one of detectron2's tools reaches a writer."""
    job = lab.job(victims.run_tool, ours, data, *command)
    if job.wait():
        raise RuntimeError(f"{command} failed:\n{job.output[-3000:]}")
    if ours:
        run = Run.open(job.directory / "out")
        points, status = len(run.metrics().get(series, ())), run.status
    else:
        points, status = sum(series in row for row in _stock_rows(job)), ""
    return "survived", "", "", f"{points} of 1", status, f"counts `{series}`"
