"""What a feature can count on: which events it hears, when it ends, and what its `Training` does."""

import re
import signal
from typing import get_args

import pytest
from detectron2.utils.events import EventStorage

from d2_tracking import PreemptionHook, Run, track
from d2_tracking.core.dispatcher import Order, Subscriber, dispatcher, on
from d2_tracking.core.feature import Feature
from d2_tracking.core.findings import FINDING_TITLES, Finding
from d2_tracking.core.job import job
from d2_tracking.journal.records import FindingKind, Scalars
from d2_tracking.upstream import events
from tests.support.jobs import ROOT
from tests.support.scripts import Trainer, config, plain_loop

pytestmark = pytest.mark.usefixtures("in_process")


class Listening(Feature):
    order = Order.STOPPING
    purpose = "listen"

    def __init__(self, training, heard, each_step=lambda training: None):
        super().__init__(training)
        self.heard = heard
        self.each_step = each_step
        self.undo.callback(heard.append, "undone")

    @on(events.StepEnded)
    def step_ended(self, event):
        self.heard.append(event.loop.completed)
        self.each_step(self.training)

    @on(events.TrainingEnded)
    def ended(self, event):
        self.heard.append("ended")


def starting(start):
    """Returns a block in which `start` is called with the `Training` of each loop that starts."""

    class Starter(Subscriber):
        order = Order.TRACKING
        purpose = "start"

        @on(events.TrainingStarted, may_raise=True)
        def started(self, event):
            start(job.follow(event.loop))

    return dispatcher.including(Starter())


def test_a_feature_hears_only_its_own_loop_and_ends_with_it():
    def open_another_storage(storage):
        with EventStorage(100) as other:
            other.step()

    heard = []
    with starting(lambda training: training.add(Listening, heard)):
        plain_loop(stop=2, each_step=open_another_storage)
    plain_loop(stop=2)
    assert heard == [0, 1, "ended", "undone"]


def test_a_subclass_keeps_the_handlers_that_it_inherits_or_overrides():
    class Louder(Listening):
        def ended(self, event):
            self.heard.append("ENDED")

    heard = []
    with starting(lambda training: training.add(Louder, heard)):
        plain_loop(stop=2)
    assert heard == [0, 1, "ENDED", "undone"]


def test_a_feature_replaces_the_earlier_one_of_its_class():
    first, second = [], []

    def start(training):
        training.add(Listening, first)
        training.add(Listening, second)

    with starting(start):
        plain_loop(stop=1)
    assert (first, second) == (["undone"], [0, "ended", "undone"])


@pytest.mark.faults("start a feature")
def test_a_feature_that_cannot_start_costs_neither_the_training_nor_the_others():
    class Broken(Feature):
        def __init__(self, training):
            raise OSError("no")

    heard = []

    def start(training):
        assert training.add(Broken) is None
        training.add(Listening, heard)

    with starting(start):
        plain_loop(stop=1)
    assert heard == [0, "ended", "undone"]


@pytest.mark.parametrize(
    "train", [plain_loop, lambda out: Trainer(config(out)).fit()], ids=["loop", "trainer"]
)
def test_a_feature_records_and_stops(train):
    def each_step(training):
        if training.loop.completed == 24:
            training.record(Scalars(iteration=24, values={"mine": 1}))
            training.stop("enough")

    heard = []
    with track(), starting(lambda training: training.add(Listening, heard, each_step)):
        train("out")
    run = Run.open("out")
    assert (run.status, run.reason, run.metrics()["mine"]) == ("completed", "enough", [(24, 1)])
    assert heard[-3:] == [24, "ended", "undone"]


def test_a_finding_waits_for_a_plain_loops_run():
    def start(training):
        assert not training.runs
        training.report(Finding("slow_data", None, 0, "early"))

    with track(), starting(start):
        plain_loop(stop=20)
    assert [finding["text"] for finding in Run.open("out").findings] == ["early"]


def test_every_kind_of_finding_has_a_title():
    assert set(FINDING_TITLES) == set(get_args(FindingKind))


@pytest.mark.parametrize(
    "train",
    [plain_loop, lambda out: Trainer(config(out, "SOLVER.MAX_ITER", 40)).fit()],
    ids=["loop", "trainer"],
)
def test_the_architecture_pages_example_records_also_before_the_first_write(train):
    page = (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8")
    module = {"__name__": "d2_tracking.features.threads"}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], module)
    with track(), starting(lambda training: training.add(module["CountThreads"])):
        train("out")
    assert [iteration for iteration, _ in Run.open("out").metrics()["threads"]] == [9, 19, 29, 39]


def test_a_block_inside_a_step_leaves_a_hooks_feature_at_work():
    handlers = []

    def each_step(iteration):
        if iteration == 1:
            with track(disabled=True):
                pass
        handlers.append(signal.getsignal(signal.SIGTERM))

    trainer = Trainer(config("out", "SOLVER.MAX_ITER", 3), each_step)
    trainer.register_hooks([PreemptionHook()])
    trainer.fit()
    assert handlers[0] is not signal.getsignal(signal.SIGTERM)
    assert handlers == [handlers[0]] * 3
