"""What the guards do for submitit and for SLURM's batch scripts. test_slurm.py has the real ones."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from d2_tracking import Run, track
from d2_tracking.features.preemption import warn_of_batch_shell
from tests.support import scripts
from tests.support.ranks import CountingTrainer, assert_quiet, at, srun

SUBMITIT = {"SUBMITIT_EXECUTOR": "slurm"}


def as_submitit(number=signal.SIGUSR2):
    def requeue(number, frame):
        print("requeued with", os.path.exists("out/last_checkpoint"), flush=True)
        sys.exit(-1)

    signal.signal(signal.SIGTERM, lambda number, frame: print("bypassed", flush=True))
    signal.signal(number, requeue)


def sending(*numbers):
    return lambda: [os.kill(os.getpid(), number) for number in numbers]


@pytest.mark.parametrize(
    ("name", "sent"), [("USR2", [signal.SIGTERM, signal.SIGUSR2]), ("XCPU", [signal.SIGXCPU])]
)
def test_submitit_requeues_after_the_save_whichever_signal_came_first(start, tmp_path, name, sent):
    def job(gate):
        as_submitit(sent[-1])
        with track():
            CountingTrainer(extra=[at(4, sending(*sent))]).fit()

    done = start.function(job, SUBMITIT | {"SUBMITIT_PREEMPT_SIGNAL": name}).wait(255)
    assert done.output.count("requeued with True") == 1 and Run.open(tmp_path / "out").status == "stopped"
    assert_quiet(done)


def test_submitit_requeues_a_job_that_only_evaluates(start, tmp_path):
    class Interrupted(scripts.Net):
        def forward(self, batch):
            sending(signal.SIGUSR2)()
            threading.Event().wait()

    def job(gate):
        as_submitit()
        with track():
            scripts.evaluate(Interrupted(), 1, cfg=scripts.config())

    assert start.function(job, SUBMITIT).wait(255).output.count("requeued") == 1
    assert (Run.open(tmp_path / "out").status, Run.open(tmp_path / "out").reason) == ("stopped", "SIGUSR2")


@pytest.mark.slow
def test_submitit_requeues_even_if_no_step_ends_in_time(start, tmp_path):
    def job(gate):
        as_submitit()
        with track(grace_seconds=4):
            CountingTrainer(extra=[at(4, sending(signal.SIGUSR2)), at(4, threading.Event().wait)]).fit()

    assert "requeued with False" in start.function(job, SUBMITIT).wait(140).output
    assert Run.open(tmp_path / "out").status == "stopped"


def test_without_submitit_sigusr2_is_left_alone(start, tmp_path):
    def job(gate):
        signal.signal(signal.SIGUSR2, lambda number, frame: print("the script's own"))
        with track():
            CountingTrainer(extra=[at(4, sending(signal.SIGUSR2))], max_iter=9).fit()

    assert "the script's own" in start.function(job).wait().output


def test_a_task_that_has_stopped_keeps_its_exit_code_when_srun_terminates_it(start):
    def job(gate):
        try:
            with track():
                CountingTrainer(extra=[at(4, sending(signal.SIGUSR1))]).fit()
        finally:
            sending(signal.SIGTERM)()

    start.function(job, srun(0, 1)).wait(138)


@pytest.mark.parametrize(
    ("lines", "warns"),
    [
        ("", True),
        ("trap true EXIT;", True),
        ("trap true TERM;", False),
        ("trap '' TERM;", False),
        ("exec", False),
    ],
)
def test_only_a_batch_shell_that_would_die_of_sigterm_is_warned_of(
    in_process, monkeypatch, caplog, lines, warns
):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["bash", "-c", f"{lines} cat; true"], **pipes) as shell:
        shell.stdin.write(b"\n")
        shell.stdout.readline()
        for name, value in {"ENVIRONMENT": "BATCH", "SLURM_PROCID": 0, "SLURM_TASK_PID": shell.pid}.items():
            monkeypatch.setenv(name, str(value))
        warn_of_batch_shell()
    assert ("`exec`" in caplog.text) == warns
