"""From a real loop's steps to series and findings, by a clock that only the test moves."""

import itertools
import math
import threading
import types
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import CallbackHook
from detectron2.utils.events import EventStorage

from d2_tracking import Run, track
from d2_tracking.core.job import job
from d2_tracking.features.slowness import pace, timing
from d2_tracking.features.slowness.timing import Windows
from d2_tracking.upstream.events import Loop
from tests.support import detector, scripts


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch, in_process):
    """The thread that compares is waited for after each window, as if steps took real time."""
    clock, take = Clock(), pace.PaceWatch._process
    monkeypatch.setattr(timing, "perf_counter", clock)
    monkeypatch.setattr("detectron2.engine.train_loop.time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(
        pace.PaceWatch,
        "add",
        lambda watch, *window: take(watch, *window[:3], pace._machine()._replace(workers=window[3])),
    )
    return clock


def loader(clock, seconds):
    """Each step computes for 0.1 s, after waiting `seconds(iteration)` for its batch."""

    class Timed(torch.utils.data.IterableDataset):
        def __iter__(self):
            for iteration, batch in enumerate(detector.batches()):
                clock.wait(seconds(iteration))
                yield [batch[0] | {"action": lambda: clock.wait(0.1)}]

    return torch.utils.data.DataLoader(Timed(), batch_size=None, collate_fn=lambda batch: batch)


def test_slow_data_is_found_once_and_again_when_it_comes_back(clock, train, caplog):
    with track():
        train(loader(clock, lambda iteration: 0 if 220 <= iteration < 320 else 0.3), 430)
    run = Run.open("out")
    assert [(each["kind"], each["iteration"]) for each in run.findings] == [
        ("slow_data", 119),
        ("slow_data", 419),
    ]
    text = run.findings[0]["text"]
    assert text.startswith(
        "Training waits for data: 300 ms of a step of 400 ms (75 %). NUM_WORKERS is 0, and "
    )
    assert caplog.text.count(text) == 2 and "Nothing holds training back any more" in caplog.text
    shares = dict(run.metrics()["diagnosis/data_wait_percent"])
    assert [round(shares[at]) for at in range(69, 430, 50)] == [75, 75, 75, 75, 0, 0, 75, 75]
    assert not Path("out/failure_report.txt").exists()


def test_a_slow_start_is_no_finding(clock, train):
    with track():
        train(loader(clock, lambda iteration: 30 if iteration < 15 else 0.001), 130)
    run = Run.open("out")
    assert not run.findings and max(share for _, share in run.metrics()["diagnosis/data_wait_percent"]) < 2


@pytest.mark.parametrize("pause", ["evaluation", "checkpoint"])
def test_a_pause_and_the_wait_that_follows_it_are_no_finding(clock, pause):
    def after_step(trainer):
        if trainer.iter % 10 == 9:
            list(itertools.islice(loader(clock, lambda iteration: 60), 2))
            if pause == "evaluation":
                scripts.evaluate(scripts.Net(), 1)
            else:
                DetectionCheckpointer(trainer.model, "out").save("model")

    with track():
        data = loader(clock, lambda iteration: 0 if iteration % 10 else 5)
        detector.trainer(data, 130, extra=[CallbackHook(after_step=after_step)])
    run = Run.open("out")
    assert not run.findings and run.metrics()["diagnosis/data_wait_percent"] == [(69, 0), (119, 0)]


def test_steps_that_an_evaluation_report_slows_down_are_no_finding(clock):
    is_finished = threading.Event()

    def after_step(trainer):
        reports = job.open_runs[0].segment.reports
        if trainer.iter == 10:
            scripts.evaluate(scripts.Net(), 1)
            reports.submit("report", is_finished.wait)
        if trainer.iter == 175:
            is_finished.set()
            reports.wait(60)

    with track():
        data = loader(clock, lambda iteration: 5 if 10 < iteration <= 175 else 0)
        detector.trainer(data, 230, extra=[CallbackHook(after_step=after_step)])
    run = Run.open("out")
    assert not run.findings and run.metrics()["diagnosis/data_wait_percent"] == [(219, 0)]


def test_a_trainer_with_its_own_step_is_timed_by_its_loader(clock):
    class OwnStep(scripts.Trainer):
        build_model = classmethod(lambda cls, cfg: detector.Detector())
        batches = iter(loader(clock, lambda iteration: 0.1))

        def run_step(self):
            sum(self.model(next(self.batches)).values()).backward()
            self.optimizer.step()

    with track():
        OwnStep(
            scripts.config(
                "out", "SOLVER.MAX_ITER", 120, "DATASETS.TEST", (), "SOLVER.CHECKPOINT_PERIOD", 999
            )
        ).fit()
    assert "100 ms of a step of 200 ms" in Run.open("out").findings[0]["text"]


class Gpu:
    """Stands in for a stream and its events, as CUDA documents them. It has no way to be waited for."""

    def __init__(self):
        self.queued = self.reached = 0.0  # In seconds of the device's work.
        self.current = None

    def event(gpu, enable_timing):
        class Event:
            device = torch.device("cuda", 3)

            def record(self, stream):
                assert stream is gpu and enable_timing
                self.at = gpu.queued

            def query(self):
                assert gpu.current == self.device
                return self.at <= gpu.reached

            def elapsed_time(self, other):
                assert self.query() and other.query()
                return 1000 * (other.at - self.at)

        return Event()


def test_on_a_gpu_the_wait_is_the_streams_and_is_read_only_once_it_is_over(clock, monkeypatch):
    gpu, clock_for = Gpu(), timing.clock_for
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(gpu, "current", device))
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(timing, "clock_for", lambda device: clock_for(torch.device("cuda", 3)))
    watch, model, timings = timing.Stopwatch(Loop(EventStorage(), 0)), detector.Detector(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in itertools.islice(detector.batches(), 30):
        watch.time_waits()
        gpu.queued += 0.1
        watch.forward_ended((losses := model(batch)).values())
        sum(losses.values()).backward()
        gpu.queued += 0.3  # Behind the all-reduce, while the host goes on at once.
        optimizer.step()
        clock.wait(0.4)
        timings.append(watch.step_ended())
    watch.close()
    assert Windows(has_peers=True).summarise(1, timings).error == math.inf
    gpu.reached = gpu.queued - 1
    assert Windows(has_peers=True).summarise(1, timings) == pytest.approx((0.4, 0, 0.1, 0), abs=1e-9)
