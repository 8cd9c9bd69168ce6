"""Whose error it is, and what is said when nothing was recorded."""

import gc
import os
import shutil
import sys
import weakref
from contextlib import suppress

import pytest
from detectron2.engine import default_setup
from detectron2.utils.events import EventStorage, JSONWriter

from d2_tracking import Run, TensorBoardWriter, track
from d2_tracking.core.job import job
from d2_tracking.core.segment_writer import SegmentWriter
from d2_tracking.core.tracked_run import RunState
from d2_tracking.ranks.outcome import Outcome
from tests.support.scripts import (
    Net,
    Trainer,
    aps,
    config,
    evaluate,
    iterations,
    loaded,
    plain_loop,
    raising,
    runs,
)

pytestmark = pytest.mark.usefixtures("in_process")
NEVER = raising(None, None)
TRAININGS = {
    "trainer": lambda directory, each_step=NEVER: Trainer(config(directory), each_step).fit(),
    "plain loop": lambda directory, each_step=None: plain_loop(directory, each_step=each_step),
}


@pytest.fixture(params=TRAININGS)
def train(request):
    return TRAININGS[request.param]


def statuses(directory="out"):
    return [run.status for run in runs(directory)]


@pytest.mark.parametrize(
    "then",
    [
        lambda: config("next", "NO.SUCH_KEY", 1),
        lambda: default_setup(config("next"), None) or 1 / 0,
        lambda: sys.exit(3),
        lambda: evaluate(loaded("out/model_final.pth"), KeyError("the evaluator broke")),
        lambda: evaluate(loaded("out/model_final.pth"), KeyboardInterrupt()),
    ],
    ids=["config", "set-up", "exit", "evaluation", "interrupt"],
)
def test_no_later_error_changes_a_finished_training(train, then):
    with pytest.raises((AssertionError, ZeroDivisionError, SystemExit, KeyError, KeyboardInterrupt)), track():
        train("out")
        then()
    assert statuses() == ["completed"] and not os.path.exists("next/tracking")


def test_a_caught_error_fails_its_own_trial_alone(train):
    with track():
        for error in (None, MemoryError("too large"), None, KeyboardInterrupt()):
            with suppress(MemoryError, KeyboardInterrupt):
                train("out", raising(error and 25, error))
        evaluate(loaded("out/model_0000019.pth"), 5, "test")
    assert statuses() == ["completed", "failed", "completed", "stopped"]
    assert runs()[1].reason.startswith("out of memory at iteration 25\n\nMemoryError: too large")


def test_a_retry_inside_except_has_its_own_status(train):
    with track():
        try:
            train("out", raising(5, MemoryError()))
        except MemoryError:
            train("out")
    assert statuses() == ["failed", "completed"]


@pytest.mark.parametrize("fails", [True, False])
def test_a_writer_that_is_made_inside_its_storage_sees_how_that_is_left(fails):
    try:
        raise MemoryError("an earlier attempt")
    except MemoryError:
        with suppress(KeyError), EventStorage() as storage:
            writer = TensorBoardWriter("out")
            storage.put_scalar("total_loss", 1)
            writer.write()
            writer.close()
            if fails:
                raise KeyError("this one") from None
    assert (Run.open("out").status, Run.open("out").reason[:8]) == (
        ("failed", "KeyError") if fails else ("completed", "")
    )


def test_a_loop_that_fails_in_its_first_step_has_a_failed_run():
    os.mkdir("out")
    with suppress(ValueError), track():
        writer = JSONWriter("out/metrics.json")
        with EventStorage():
            raise ValueError(f"no data for {writer}")
    assert statuses() == ["failed"]


def test_an_early_failure_touches_no_other_trials_directory():
    writers = {directory: TensorBoardWriter(directory) for directory in "ab"}
    with suppress(ValueError):
        plain_loop("a", writers=[writers["a"]], each_step=raising(3, ValueError()))
    plain_loop("b", writers=[writers["b"]])
    assert (statuses("a"), statuses("b")) == (["failed"], ["completed"])


def test_an_error_in_a_storage_that_only_serves_a_model_call_is_nobodys(train):
    with track():
        train("out")
        with suppress(ValueError), EventStorage() as storage:
            storage.step()
            raise ValueError("while counting operations")
    assert statuses() == ["completed"]


def test_a_failed_evaluation_fails_a_run_that_only_evaluates_for_good():
    with track():
        default_setup(config(), None)
        model = Net()
        with suppress(KeyError):
            evaluate(model, KeyError("no annotations"), "test")
        evaluate(model, 1)
        evaluate(Net(), 2)
    assert [(run.status, aps(run)["bbox/AP"]) for run in runs()] == [
        ("failed", [(0, 1)]),
        ("completed", [(0, 2)]),
    ]


def test_an_error_between_two_storages_of_one_loop_is_the_loops():
    os.mkdir("out")
    with suppress(OSError), track():
        writer = JSONWriter("out/metrics.json")
        for first in (0, 20):
            plain_loop(start=first, stop=first + 20, saves=False, writers=[writer])
        assert [run.state for run in job.open_runs] == [RunState.WAITING]
        raise OSError("the next epoch's data is gone")
    assert statuses() == ["failed"]


@pytest.mark.parametrize("in_training", [True, False])
def test_another_ranks_late_error_counts_only_if_it_left_the_same_training(train, in_training):
    with track():
        train("out")
        job.conclude(Outcome("failed", "rank 1: it broke", 1, 1, in_training=in_training), None)
    assert statuses() == ["failed" if in_training else "completed"]


def test_the_first_cause_stands(train):
    def fail(now):
        job.conclude(Outcome("failed", "rank 1: the cause", 1, 1), None)
        job.conclude(Outcome.by_signal(15), None)
        raise RuntimeError("an effect")

    with suppress(RuntimeError), track():
        train("out", fail)
    assert (Run.open("out").status, Run.open("out").reason) == ("failed", "rank 1: the cause")


def test_no_tensor_is_read_once_training_fails(train, monkeypatch):
    def fail(now):
        if getattr(now, "iter", now) == 25:
            evaluate(Net(), 1)
            monkeypatch.setattr("d2_tracking.upstream.models.head", lambda parameter: 1 / 0)
            raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(RuntimeError, match="CUDA error"), track():
        train("out", fail)
    assert "\n\nRuntimeError: CUDA error" in Run.open("out").reason
    assert [points[-1] for points in aps(Run.open("out")).values()][-1] == (25, 1)


def test_evaluations_wait_only_briefly_for_a_tracker_that_is_behind(monkeypatch):
    waits, delivers = [], iter([False, False, True, True])
    close = SegmentWriter.close
    monkeypatch.setattr(SegmentWriter, "close", lambda *call: (waits.append(round(call[2])), close(*call)))
    monkeypatch.setattr(SegmentWriter, "end_delivery", lambda segment: next(delivers))
    with track(drain_seconds=100):
        model = plain_loop(saves=False)
        for value in range(3):
            evaluate(model, value)
    assert [wait > 5 for wait in waits] == [True, False, False, True]


def test_nothing_is_open_once_training_or_an_evaluation_has_returned(train):
    with track():
        model = train("out")
        assert not job.open_runs
        evaluate(model, 1)
        assert not job.open_runs
        shutil.rmtree("out")
        train("next")
    assert not os.path.exists("out") and statuses("next") == ["completed"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (None, "no training or evaluation was seen"),
        (KeyError(), "KeyError came before"),
        (SystemExit(0), None),
    ],
)
def test_a_block_that_records_nothing_says_why_once(caplog, error, reason):
    with suppress(KeyError, SystemExit), track(), track():
        if error:
            raise error
    said = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [reason in message for message in said] == [True] * bool(reason)


def test_a_loop_that_ends_before_its_first_write_is_not_blamed_for_a_missing_loss(caplog):
    with track():
        writers = [JSONWriter("metrics.json")]
        plain_loop(stop=5, saves=False, writers=writers)
    assert "nothing was recorded" in caplog.text and "its writers never wrote" in caplog.text


@pytest.mark.parametrize("variable", ["RANK", "D2_TRACKING_DISABLED"])
def test_a_block_that_is_not_meant_to_record_says_nothing(caplog, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with track():
        plain_loop()
    assert "nothing was recorded" not in caplog.text and not os.path.exists("out/tracking")


@pytest.mark.parametrize("writes", [True, False])
def test_a_writer_that_is_never_used_says_so_at_the_exit(start, writes):
    ended = start.function(
        lambda gate: plain_loop(stop=20 * writes, writers=[TensorBoardWriter("out")])
    ).wait()
    assert ended.output.count("nothing was recorded: no writer of ours") == (not writes)


def test_a_finished_trials_model_can_be_freed(train):
    with track():
        evaluate(model := train("out"), 1)
        freed, model = weakref.ref(model), None
        gc.collect()
        assert freed() is None


def test_a_loop_that_starts_at_minus_one_and_steps_first_resumes_no_run():
    with track():
        plain_loop(stop=20)
    with track():
        writer = JSONWriter("out/metrics.json")
        with EventStorage(-1) as storage:
            for _ in range(10):
                storage.step()
                storage.put_scalar("total_loss", 1.0)
            writer.write()
    assert sorted(iterations(run) for run in runs()) == [[9], [19]]
