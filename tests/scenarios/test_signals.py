"""Signals end in a checkpoint and a stopped run."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import hooks
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

import d2_tracking
from d2_tracking import Run
from tests.support import launched
from tests.support.checks import only_run
from tests.support.ports import free_port
from tests.support.ranks import (
    FOREVER,
    Counter,
    CountingTrainer,
    Numbers,
    assert_quiet,
    at,
    last_checkpoint,
    notes,
    plain_loop,
    srun,
    start_ranks,
)
from tests.support.silence import assert_ends_before_the_silence_is_reported
from tests.support.waiting import wait_for

UNDER_WAY = "training is under way"
NO_SERVER = {"CLEARML_API_HOST": "http://127.0.0.1:9"}


def hooked(*extra, grace_seconds=25, **arguments):
    guard = d2_tracking.PreemptionHook(grace_seconds=grace_seconds)
    return CountingTrainer(extra=[guard, *extra], writers=[d2_tracking.TensorBoardWriter], **arguments)


def announcing():
    return at(25, lambda: print(UNDER_WAY, flush=True))


def signalling(number):
    return lambda: os.kill(os.getpid(), number)


def assert_stopped(directory, reason):
    run = Run.open(directory / "out")
    assert (run.status, run.reason) == ("stopped", reason)
    return run


def test_each_signal_saves_and_the_next_attempt_goes_on_in_the_same_run(start, tmp_path):
    runs = set()
    for step, number in enumerate((signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP), 1):
        job = start.function(lambda gate, s=step, n=number: hooked(at(7 * s, signalling(n))).fit())
        assert_quiet(job.wait(128 + number))
        assert last_checkpoint(tmp_path / "out")["iteration"] == 7 * step
        assert f"Starting training from iteration {7 * step - 6 if step > 1 else 0}" in job.output
        assert ("terminal was closed" in job.output) == ("setsid" in job.output) == (number == signal.SIGHUP)
        runs.add(assert_stopped(tmp_path, number.name).id)
    assert len(runs) == 1


@pytest.mark.parametrize("periodic", [True, False])
def test_a_plain_loop_is_saved_as_it_would_save_itself(start, tmp_path, periodic):
    def train(gate):
        with d2_tracking.track():
            plain_loop(each_step=lambda step: step == 23 and signalling(signal.SIGTERM)(), periodic=periodic)

    assert_quiet(start.function(train).wait(143))
    saved = last_checkpoint(tmp_path / "out")
    assert (saved["iteration"], saved.get("epoch"), "optimizer" in saved) == (
        23,
        7 if periodic else None,
        True,
    )
    assert (tmp_path / "out" / f"{'plain' if periodic else 'model'}_0000023.pth").exists()
    assert_stopped(tmp_path, "SIGTERM")


def test_a_signal_to_one_rank_stops_all(start, tmp_path, backend):
    jobs = start_ranks(
        start, lambda gate: hooked(at(9, signalling(signal.SIGUSR1), rank=2)).fit(), 3, backend
    )
    assert_quiet(*(job.wait(138) for job in jobs))
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 9
    assert_stopped(tmp_path, "SIGUSR1")


@pytest.mark.slow
def test_loader_workers_that_die_of_the_signal_do_not_break_the_save(start, tmp_path, backend):
    def train(gate):
        loader = torch.utils.data.DataLoader(Numbers(0.05), num_workers=1, multiprocessing_context="fork")
        hooked(announcing(), data=iter(loader)).fit()  # Started before any hook, as in the 0.6 release.

    jobs = start_ranks(start, train, 2, backend)
    jobs[0].wait_for_output(UNDER_WAY)
    for job in jobs:
        os.killpg(job.pid, signal.SIGTERM)
    assert_quiet(*(job.wait(143) for job in jobs))
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 25
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_a_signal_during_evaluation_breaks_it_off_and_saves(start, tmp_path, backend):
    def slow_model(inputs):
        print("evaluating", flush=True)
        time.sleep(1000)

    def train(gate):
        hooked(evaluate=lambda: inference_on_dataset(slow_model, [[{}]], None)).fit()

    jobs = start_ranks(start, train, 2, backend)
    for job in jobs:
        job.wait_for_output("evaluating")
    os.kill(jobs[1].pid, signal.SIGTERM)
    assert_quiet(*(job.wait(143) for job in jobs))
    assert last_checkpoint(tmp_path / "out")["iteration"] == 9
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_rank_0_saves_while_its_evaluation_waits_for_another_rank(start, tmp_path):
    def evaluate():
        if comm.get_rank() == 1:
            wait_for(lambda: os.path.exists("waiting"))
            signalling(signal.SIGTERM)()
            time.sleep(1000)
        Path("waiting").touch()
        comm.synchronize()

    jobs = start_ranks(start, lambda gate: hooked(evaluate=evaluate, grace_seconds=1000).fit())
    assert_quiet(*(job.wait(143) for job in jobs))
    assert last_checkpoint(tmp_path / "out")["iteration"] == 9
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
@pytest.mark.parametrize("joins", [True, False])
def test_under_nccl_that_save_has_to_wait_for_the_barrier(start, tmp_path, joins):
    def train(gate):
        def evaluate():
            if comm.get_rank() == 1:
                gate("evaluating")
            print("at the barrier", flush=True)
            comm.synchronize()

        hooked(evaluate=evaluate, grace_seconds=1000 if joins else 4).fit()

    jobs = start_ranks(start, train, 2, "nccl")
    jobs[1].reach("evaluating")
    jobs[0].wait_for_output("at the barrier")
    os.kill(jobs[1].pid, signal.SIGTERM)
    jobs[0].wait_for_output("SIGTERM: saving")
    if joins:
        jobs[1].go()
    assert_quiet(*(job.wait(143) for job in jobs))
    assert ("Leaving without a new checkpoint" in jobs[0].output) != joins
    assert (
        last_checkpoint(tmp_path / "out")["iteration"] == 9 if joins else not list(tmp_path.glob("out/*.pth"))
    )
    assert not list(tmp_path.glob("out/.draft*"))
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["swapped back", "left in", "left in after a periodic save"])
def test_weights_that_an_evaluation_swapped_in_are_never_saved(start, tmp_path, case):
    def train(gate):
        def evaluate():
            trainer.model.steps.data += 500
            try:
                signalling(signal.SIGTERM)()
                time.sleep(1000)
            finally:
                trainer.model.steps.data -= 500 * (case == "swapped back")

        trainer = hooked(evaluate=evaluate)
        if "periodic" in case:
            trainer.register_hooks([hooks.PeriodicCheckpointer(trainer.checkpointer, 10)])
            trainer._hooks.insert(0, trainer._hooks.pop())
        trainer.fit()

    job = start.function(train).wait(143)
    assert ("Nothing is saved" in job.output) == (case == "left in") == (not list(tmp_path.glob("out/*.pth")))
    assert case == "left in" or last_checkpoint(tmp_path / "out")["iteration"] == 9
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_a_loop_that_evaluates_after_stepping_its_storage_skips_no_iteration(start, tmp_path):
    def interrupted(inputs):
        signalling(signal.SIGTERM)()
        time.sleep(1000)

    def train(gate):
        with d2_tracking.track(), EventStorage() as storage:
            checkpointer = DetectionCheckpointer(model := Counter(), "out")
            os.mkdir(checkpointer.save_dir)
            for _ in range(10):
                storage.put_scalar("total_loss", model.steps.data.add_(1))
                storage.step()
            inference_on_dataset(interrupted, [[{}]], None)

    start.function(train).wait(143)
    assert last_checkpoint(tmp_path / "out")["iteration"] == 9


@pytest.mark.slow
def test_a_rank_that_comes_free_while_it_leaves_does_not_reopen_the_run(start, tmp_path):
    def train(gate):
        def stuck():
            signalling(signal.SIGTERM)()
            wait_for(lambda: Run.open("out").status == "stopped")
            trainer.storage.put_scalar("late", 1)

        class SlowOutput:
            """Keeps the process there for the last second of its exit."""

            write = staticmethod(sys.stdout.write)

            def flush(self):
                time.sleep(1000)

        trainer = hooked(at(25, stuck), grace_seconds=2)
        sys.stdout = SlowOutput()
        trainer.fit()

    start.function(train).wait(143)
    assert len(list(tmp_path.glob("out/tracking/*/*.jsonl"))) == 1
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_a_signal_during_a_hang_still_ends_every_rank(start, tmp_path, backend):
    def train(gate):
        block = at(25, lambda: (print("stuck", flush=True), threading.Event().wait()), rank=1)
        hooked(block, at(25, comm.synchronize), grace_seconds=4).fit()

    jobs = start_ranks(start, train, 2, backend)
    jobs[1].wait_for_output("stuck")
    os.kill(jobs[0].pid, signal.SIGTERM)
    assert_quiet(*(job.wait(143) for job in jobs))
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_a_second_interrupt_leaves_at_once_and_spoils_no_checkpoint(start, tmp_path):
    class NeverSaved:
        def __reduce__(self):
            print("half saved", flush=True)
            time.sleep(1000)

    def train(gate):
        saves = [at(3, lambda: trainer.checkpointer.save("model_best", iteration=3))]
        saves += [at(5, lambda: trainer.checkpointer.save("model_best", iteration=5, more=NeverSaved()))]
        (trainer := hooked(*saves, grace_seconds=1000)).fit()

    job = start.function(train)
    job.wait_for_output("half saved")
    wait_for(lambda: job.poll() is not None or os.kill(job.pid, signal.SIGINT), "the job to end")
    assert_quiet(job.wait(130))
    assert last_checkpoint(tmp_path / "out")["iteration"] == 3 and not list(tmp_path.glob("out/.draft*"))
    assert_stopped(tmp_path, "SIGINT")


@pytest.mark.slow
def test_a_rank_terminated_because_another_crashed_has_failed(start, tmp_path, backend):
    def train(gate):
        hooked(at(5, lambda: gate("blocked")), at(5, lambda: gate("blocked"), rank=1)).fit()

    jobs = start_ranks(start, train, 2, backend)
    for job in jobs:
        job.reach("blocked")
    os.kill(jobs[1].pid, signal.SIGKILL)
    jobs[1].wait(-9)
    os.kill(jobs[0].pid, signal.SIGTERM)
    jobs[0].wait(1)
    run = Run.open(tmp_path / "out")
    assert run.status == "failed" and "rank 1 died" in run.reason
    assert not (tmp_path / "out/last_checkpoint").exists()


@pytest.mark.slow
@pytest.mark.parametrize("server", ["silent", "down"])
def test_the_wait_for_a_server_fits_into_the_grace_period(start, tmp_path, clearml_tracker, server):
    def train(gate):
        with d2_tracking.track("clearml", grace_seconds=3, drain_seconds=1000):
            CountingTrainer(extra=[at(25, lambda: gate(25)), at(25, signalling(signal.SIGTERM))]).fit()

    clearml_tracker.proxy.freeze()
    job = start.function(train, clearml_tracker.env | (NO_SERVER if server == "down" else {}))
    job.reach(25)
    assert_ends_before_the_silence_is_reported(start, clearml_tracker, job)
    assert "d2-tracking sync" in job.wait(143).output
    assert last_checkpoint(tmp_path / "out")["iteration"] == 25
    assert_stopped(tmp_path, "SIGTERM")


@pytest.mark.slow
def test_abort_in_clearml_acts_as_sigterm(start, tmp_path, clearml_tracker):
    def train(gate):
        with d2_tracking.track("clearml", project=project):
            CountingTrainer().fit()

    project = clearml_tracker.project
    job = start.function(train, clearml_tracker.env)
    run = only_run(clearml_tracker)
    wait_for(lambda: clearml_tracker.scalars(run))
    clearml_tracker.abort(run)
    assert_quiet(job.wait(143))
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 19
    assert_stopped(tmp_path, "Abort in ClearML")
    assert clearml_tracker.status(run)[0] == "stopped"


@pytest.mark.slow
def test_abort_with_only_a_writer_ends_all_ranks_quietly(start, tmp_path, clearml_tracker):
    flags = [
        "--num-gpus",
        2,
        "--steps",
        FOREVER,
        "--writer",
        "ClearMLWriter",
        "--project",
        clearml_tracker.project,
    ]
    job = start.warm(launched.__file__, *flags, "--dist-url", "auto", env=clearml_tracker.env)
    job.wait_for_output(UNDER_WAY)
    run = only_run(clearml_tracker)
    wait_for(lambda: clearml_tracker.scalars(run))
    clearml_tracker.abort(run)
    assert_quiet(job.wait(130))
    assert_stopped(tmp_path, "Abort in ClearML")
    assert clearml_tracker.status(run)[0] == "stopped"


@pytest.mark.slow
def test_a_launched_job_survives_hangup_under_nohup_and_saves_when_every_pid_is_signalled(start, tmp_path):
    flags = ["--num-gpus", 2, "--dist-url", "auto", "--steps", FOREVER, "--workers", 1, "--track"]
    job = start.script(launched.__file__, *flags, prefix=["nohup"])
    job.wait_for_output(UNDER_WAY)
    os.killpg(job.pid, signal.SIGHUP)
    reached = Run.open(tmp_path / "out").metrics()["total_loss"][-1][0]
    wait_for(lambda: job.poll() or Run.open(tmp_path / "out").metrics()["total_loss"][-1][0] > reached + 100)
    for process in job.processes():
        process.send_signal(signal.SIGUSR1)
    assert_quiet(job.wait(138))
    assert last_checkpoint(tmp_path / "out")["iteration"] > reached + 100
    assert_stopped(tmp_path, "SIGUSR1")
    job.wait_until_gone()


@pytest.mark.slow
def test_the_launcher_passes_an_interrupt_on(start, tmp_path):
    flags = ["--num-gpus", 2, "--dist-url", "auto", "--steps", FOREVER, "--preemption"]
    job = start.warm(launched.__file__, *flags, "--writer", "TensorBoardWriter")
    job.wait_for_output(UNDER_WAY)
    os.killpg(job.pid, signal.SIGINT)  # So each rank gets it twice, which is no second Ctrl-C.
    assert_quiet(job.wait(130))
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 25
    assert_stopped(tmp_path, "SIGINT")


@pytest.mark.slow
def test_a_hangup_of_torchrun_saves_and_says_how_to_detach(start, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    job = start.warm(*torchrun, launched.__file__, "--track", "--steps", FOREVER, "--workers", 1)
    job.wait_for_output(UNDER_WAY)
    assert {psutil.Process(note["pid"]).ppid() for note in notes(tmp_path / "out")} == {job.pid}
    os.kill(job.pid, signal.SIGHUP)
    job.wait(None).wait_until_gone()
    assert "terminal was closed" in job.output
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 25
    assert_stopped(tmp_path, "SIGHUP")


def test_in_a_shell_an_interrupt_saves_and_is_a_keyboard_interrupt(start, tmp_path):
    def session(gate):
        sys.ps1 = ">>> "
        with d2_tracking.track():
            with pytest.raises(KeyboardInterrupt):
                CountingTrainer(extra=[at(5, signalling(signal.SIGINT))]).fit()
            assert last_checkpoint("out")["iteration"] == 5
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            CountingTrainer(max_iter=30).fit()

    assert_quiet(start.function(session, srun(0, 1)).wait())  # As Jupyter is started on a cluster.
    assert last_checkpoint(tmp_path / "out")["iteration"] == 29
    assert Run.open(tmp_path / "out").status == "completed"


@pytest.mark.slow
def test_an_interrupt_ends_the_wait_for_delivery_and_leaves_the_run_completed(
    start, tmp_path, clearml_tracker
):
    def train(gate):
        with d2_tracking.track("clearml", project=project, drain_seconds=1000, grace_seconds=1000):
            CountingTrainer(extra=[at(25, lambda: gate("connected"))], max_iter=40).fit()

    project = clearml_tracker.project
    job = start.function(train, clearml_tracker.env)
    job.reach("connected")
    only_run(clearml_tracker)
    clearml_tracker.proxy.freeze()
    job.go()
    wait_for(lambda: Run.open(tmp_path / "out").status == "completed")
    os.kill(job.pid, signal.SIGINT)
    assert_quiet(job.wait(130))
    assert Run.open(tmp_path / "out").status == "completed"
