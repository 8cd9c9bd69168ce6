"""A hang is explained, and what is merely slow is not a hang."""

import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from detectron2.engine import CallbackHook, HookBase
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.utils import comm

import d2_tracking
from d2_tracking import Run
from d2_tracking.core.monitoring import monitored
from tests.support import nccl
from tests.support.checks import only_run
from tests.support.ranks import CountingTrainer, assert_quiet, at, plain_loop, start_ranks
from tests.support.waiting import wait_for

SECONDS = 2
HANGS = "Training hangs: "
WAITING = {"gloo": "backward", "nccl": "a step"}
HAS_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")


def watched(*extra, on_hang="report", **arguments):
    guard = d2_tracking.WatchdogHook(SECONDS, on_hang)
    return CountingTrainer(extra=[*extra, guard], writers=[d2_tracking.TensorBoardWriter], **arguments)


def lonely_barrier():
    dist.barrier(group=lonely_barrier.group)


def headline(text):
    return text.partition(HANGS)[2].splitlines()[0]


def test_a_rank_alone_in_a_collective_is_named_and_the_job_aborted(
    start, tmp_path, tensorboard_tracker, backend
):
    def train(gate):
        lonely_barrier.group = dist.new_group()  # On the same group, gloo may notice the mismatch itself.
        watched(at(25, lonely_barrier), on_hang="abort").fit()

    jobs = start_ranks(start, train, 3, backend)
    assert_quiet(*(job.wait(1) for job in jobs))
    report = (tmp_path / "out/hang_report.txt").read_text()
    first, second = headline(report).split("; ")
    line = lonely_barrier.__code__.co_firstlineno + 1
    assert first.startswith("rank 0 has waited ")
    assert f" s in barrier at test_hangs.py:{line} (CallbackHook.after_step), iteration 25" in first
    assert second.startswith(f"ranks 1-2 are in {WAITING[backend]} at ") and "iteration 26" in second
    assert report.count(HANGS) == 1 and report.count("Stack of") == 2 and "Stack of ranks 1-2:" in report
    assert headline(report) in (tmp_path / "out/log.txt").read_text()
    texts = tensorboard_tracker.texts(only_run(tensorboard_tracker))
    assert [tag for tag in texts if "hang" in tag and headline(report) in texts[tag][0]]
    run = Run.open(tmp_path / "out")
    assert run.status == "failed" and headline(report) in run.reason
    assert [(each["kind"], each["rank"], each["iteration"]) for each in run.findings] == [("hang", 0, 25)]


@pytest.mark.slow
def test_a_blocked_loader_is_reported_once_and_so_is_its_return(start, tmp_path, backend):
    def train(gate):
        def batches():
            for number in range(100):
                if (number, comm.get_rank()) == (12, 1):
                    gate("blocked")
                yield None

        class Blocking(torch.utils.data.IterableDataset):
            def __iter__(self):
                return batches()

        data = torch.utils.data.DataLoader(Blocking(), batch_size=None, collate_fn=lambda batch: batch)
        with d2_tracking.track(hang_seconds=1000):  # The user's own hook takes its place.
            watched(at(20, lambda: gate("moved on")), data=data, max_iter=30).fit()

    jobs = start_ranks(start, train, 2, backend)
    jobs[1].reach("blocked")
    jobs[0].wait_for_output(HANGS)
    first, second = headline(jobs[0].output).split("; ")
    assert (
        first.startswith("rank 1 has waited ") and " in data loading at " in first and "iteration 12" in first
    )
    assert second.startswith(f"rank 0 is in {WAITING[backend]}")
    jobs[1].go()
    jobs[0].wait_for_output("Training has moved on")
    jobs[0].reach("moved on")
    jobs[0].go()
    assert_quiet(*(job.wait() for job in jobs))
    assert Run.open(tmp_path / "out").status == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("stopped", [1, 0])
def test_a_stopped_rank_is_named(start, tmp_path, stopped, backend):
    """Rank 0 hosts the store here, so without it the other has to speak up alone."""

    def train(gate):
        watched(at(5, lambda: os.kill(os.getpid(), signal.SIGSTOP), rank=stopped), max_iter=30).fit()

    jobs = start_ranks(start, train, 2, backend)
    witness = jobs[1 - stopped]
    witness.wait_for_output(HANGS)
    first, second = headline(witness.output).split("; ")
    assert first.startswith(
        f"rank {stopped} does not answer ({'stopped by' if stopped else 'it hosts the store'}"
    )
    assert second.startswith(f"rank {1 - stopped} is in {WAITING[backend]}") and "iteration 6" in second
    os.kill(jobs[stopped].pid, signal.SIGCONT)
    assert_quiet(*(job.wait() for job in jobs))
    assert Run.open(tmp_path / "out").status == "completed"


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_named(start):
    def hold_the_gil():
        ctypes.PyDLL(None).sleep(1000)

    jobs = start_ranks(start, lambda gate: watched(at(5, hold_the_gil, rank=1), on_hang="abort").fit())
    first, _ = headline(jobs[0].wait(1).output).split("; ")
    assert first.startswith("rank 1 does not answer") and "holding the GIL" in first


@pytest.mark.slow
def test_a_slow_start_and_a_slow_evaluation_are_not_hangs(start, tmp_path, backend):
    def train(gate):
        class Slow(DatasetEvaluator):
            def evaluate(self):
                if comm.is_main_process():
                    gate("computing metrics")

        def batches():
            if comm.is_main_process():
                gate("starting")
            yield from iter(int, 1)

        with d2_tracking.track(hang_seconds=SECONDS, on_hang="abort"):
            evaluate = lambda: inference_on_dataset(lambda inputs: inputs, [[{}]], Slow())  # noqa: E731
            CountingTrainer(data=batches(), evaluate=evaluate, max_iter=10).fit()

    jobs = start_ranks(start, train, 2, backend)
    for label, what in (("starting", "Start-up"), ("computing metrics", "Evaluation")):
        jobs[0].reach(label)
        wait_for(lambda what=what: jobs[0].poll() or jobs[0].output.count(f"{what} is still running") == 2)
        jobs[0].go()
    assert_quiet(*(job.wait() for job in jobs))
    assert HANGS not in jobs[0].output and Run.open(tmp_path / "out").status == "completed"


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stuck", "recorder"), [(2, 1, "100"), (3, 0, "0")])
def test_a_stuck_kernel_is_found_by_the_counts(start, monkeypatch, size, stuck, recorder):
    def train(gate):
        trainer = watched(on_hang="abort")
        stall = lambda *_: nccl.stuck_kernel() if (trainer.iter, comm.get_rank()) == (7, stuck) else None  # noqa: E731
        trainer.model.module.register_forward_pre_hook(stall)
        trainer.fit()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", recorder)
    first, second = headline(start_ranks(start, train, size, "nccl")[0].wait(1).output).split("; ")
    assert first.startswith(f"rank {stuck} has spent ") and first.endswith("iteration 7, 1 collective behind")
    assert "write_metrics)" in second
    assert ("waiting for all_reduce of 1 value" in second) == (HAS_RECORDER and recorder != "0")


class Averaging(HookBase):
    def __init__(self, group):
        self.group = group

    def after_step(self):
        if (self.trainer.iter, comm.get_rank()) == (4, 2):
            dist.all_reduce(torch.ones(5), group=self.group)


@pytest.mark.slow
def test_a_hook_whose_queued_collective_nobody_answers_is_named_though_it_has_returned(start):
    jobs = start_ranks(
        start, lambda gate: watched(Averaging(dist.new_group()), on_hang="abort").fit(), 3, "nccl"
    )
    first, second = headline(jobs[0].wait(1).output).split("; ")
    assert first.startswith("rank 2 has spent ") and "iteration 5, 1 collective ahead" in first
    line = Averaging.after_step.__code__.co_firstlineno + 2
    called = f"all_reduce of 5 values from test_hangs.py:{line} (Averaging.after_step)"
    assert first.endswith(called) == HAS_RECORDER and second.startswith("ranks 0-1 ")


@pytest.mark.slow
def test_a_deadlock_in_the_first_step_is_a_hang_that_blames_neither_rank(start, monkeypatch):
    def train(gate):
        group = [dist.new_group(), dist.new_group()][comm.get_rank()]
        trainer = watched(on_hang="abort")
        trainer.model.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(1), group=group))
        trainer.fit()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    jobs = [job.wait(1) for job in start_ranks(start, train, 2, "nccl")]
    assert headline(jobs[0].output).startswith("no rank stands out: rank 0 has spent ")
    assert headline(jobs[0].output).count(" in start-up at ") == 2


def await_lifelines(trainer):
    """Until this rank has told all its peers that it trains."""
    with monitored() as monitor:
        peers = 1 if comm.get_rank() else comm.get_world_size() - 1
        wait_for(lambda: sum(list(monitor.channel.lifelines._told.values())) == peers)


@pytest.mark.slow
@pytest.mark.parametrize("killed", [2, 0])
def test_a_rank_killed_on_another_machine_is_named_without_a_watchdog(start, tmp_path, backend, killed):
    def train(gate):
        with d2_tracking.track(hang_seconds=0):
            under_way = at(3, lambda: gate("under way"), killed)
            CountingTrainer(extra=[CallbackHook(before_train=await_lifelines), under_way]).fit()

    jobs = start_ranks(start, train, 3, backend, host_names=True)
    jobs[killed].reach("under way")
    os.kill(jobs.pop(killed).pid, signal.SIGKILL)
    said = f"rank {killed} on node{killed} died without a traceback"
    assert said in [job.wait(1).output for job in jobs][0]
    assert killed == 0 or Run.open(tmp_path / "out").reason.startswith(said)


@pytest.mark.slow
def test_a_rank_may_exit_abruptly_once_it_has_trained(start, tmp_path):
    def train(gate):
        def export(trainer):
            if comm.is_main_process():
                with monitored() as monitor:
                    wait_for(lambda: monitor.channel.lifelines.dead)
                gate("exporting")

        with d2_tracking.track():
            CountingTrainer(
                extra=[CallbackHook(before_train=await_lifelines, after_train=export)], max_iter=20
            ).fit()
            os._exit(0)

    jobs = start_ranks(start, train)
    jobs[0].reach("exporting")
    jobs[1].wait()
    jobs[0].go()
    assert_quiet(jobs[0].wait())
    assert Run.open(tmp_path / "out").status == "completed"


def block_at_21(step):
    """At the top level, since cloudpickle drops the file name of a function that it sends by value."""
    if step == 21:
        threading.Event().wait()


@pytest.mark.slow
def test_a_plain_loop_is_watched_off_the_main_thread_and_idle_time_is_not(start, tmp_path):
    def train():
        with d2_tracking.track(hang_seconds=1, on_hang="abort"):
            time.sleep(2)
            plain_loop(each_step=block_at_21)

    def in_thread(gate):
        (thread := threading.Thread(target=train)).start()
        thread.join()

    job = start.function(in_thread).wait(1)
    assert headline(job.output).startswith("rank 0 has spent ") and "iteration 21" in headline(job.output)
    assert " in a step at test_hangs.py:" in headline(job.output)
    assert Run.open(tmp_path / "out").status == "failed"


@pytest.mark.slow
def test_a_rank_that_has_finished_is_not_blamed_for_anothers_slow_end(start, tmp_path, backend):
    def train(gate):
        export = CallbackHook(after_train=lambda trainer: comm.is_main_process() and gate("exporting"))
        with d2_tracking.track(hang_seconds=SECONDS, on_hang="abort"):
            CountingTrainer(extra=[export], max_iter=10).fit()

    main, other = start_ranks(start, train, 2, backend)
    other.wait()
    wait_for(lambda: main.poll() or main.output.count("The job is still running") == 3)
    assert "rank 1" not in main.output.partition("is still running")[2] and HANGS not in main.output
    main.go()
    assert_quiet(main.wait(), other)


@pytest.mark.slow
def test_a_rank_that_has_finished_too_early_is_named(start, monkeypatch, backend):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")

    def train(gate):
        watched(max_iter=10 if comm.get_rank() else 20).fit()
        gate("done")

    main, _ = start_ranks(start, train, 2, backend)
    main.wait_for_output(HANGS)
    assert headline(main.output).startswith("rank 1 does not answer (it has finished, or is outside")
