"""A script's objects pickle, trace and copy while they are watched, and are freed as if untracked."""

import copy
import gc
import io
import logging
import pickle
import weakref
from contextlib import nullcontext, suppress

import cloudpickle
import pytest
import torch
from detectron2.engine import CallbackHook, PeriodicWriter, SimpleTrainer
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators
from detectron2.utils.events import EventStorage

from d2_tracking import (
    DiagnosisHook,
    EarlyStoppingHook,
    PreemptionHook,
    Run,
    TensorBoardWriter,
    TrackingEvaluator,
    track,
)
from d2_tracking.journal import records
from tests.features.reports import scenes
from tests.support import detector, scored, scripts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("in_process")


def torch_pickle(thing):
    torch.save(thing, io.BytesIO())


WAYS = [pickle.dumps, cloudpickle.dumps, torch_pickle, copy.copy, copy.deepcopy]


class Copying(COCOEvaluator):
    def evaluate(self):
        self.attributes, shallow = set(vars(self)), copy.copy(self)
        for way in WAYS:
            way(self)
        assert shallow.process.__self__ is shallow
        return super().evaluate()


@pytest.mark.parametrize("beside", [[], ["scenes"]], ids=["alone", "with ours"])
def test_an_evaluator_has_nothing_of_ours_on_it_and_still_gets_its_report(scenes_set, beside):
    scenes.evaluate(untracked := Copying("scenes", ["bbox"]))
    before = dict(vars(COCOEvaluator)), dict(vars(Copying))
    with track() as run:
        tracked, ours = Copying("scenes", ["bbox"]), [TrackingEvaluator(name) for name in beside]
        scenes.evaluate(DatasetEvaluators([*ours, tracked]))
    assert tracked.attributes == untracked.attributes and run.per_class("scenes")
    assert (dict(vars(COCOEvaluator)), dict(vars(Copying))) == before


def test_wrappers_that_are_left_out_of_order_do_not_pile_up_on_a_class(scenes_set):
    before = dict(vars(COCOEvaluator))
    with track():
        ours = TrackingEvaluator("scenes")
        scenes.evaluate(
            DatasetEvaluators([ours, COCOEvaluator("scenes", ["bbox"]), COCOEvaluator("scenes", ["segm"])])
        )
    assert dict(vars(COCOEvaluator)) == before


def test_a_trainer_with_our_writer_pickles_and_copies_in_training():
    made = []
    model = scripts.Net()
    trainer = SimpleTrainer(model, [None] * 5, torch.optim.SGD(model.parameters(), 0.1))
    hook = CallbackHook(after_step=lambda _: made.append(cloudpickle.dumps(trainer._hooks[-1]._writers)))
    trainer.register_hooks([hook, PeriodicWriter([TensorBoardWriter("out")])])
    with track():
        trainer.before_step = lambda: made.append(sorted(vars(trainer)))
        trainer.train(0, 2)
    assert made[0] == made[2] == sorted(vars(trainer)) and pickle.loads(made[1])


def test_a_class_of_the_script_is_pickled_by_value_without_us():
    class OfTheScript(scripts.Net):
        pass

    class OwnTrainer(scripts.Trainer):
        def after_step(self):
            super().after_step()
            pickles.append(cloudpickle.dumps((self.model, OwnTrainer.after_step)))

        def build_model(self, cfg):
            return OfTheScript()

    pickles = []
    with track():
        OwnTrainer(scripts.config("out", "SOLVER.MAX_ITER", 2)).fit()
    model, _ = pickle.loads(pickles[0])
    assert set(model(None)) == {"loss"}


class Traceable(detector.Detector):
    def forward(self, batch):
        return self.box * batch if torch.is_tensor(batch) else super().forward(batch)


@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda model, example: torch.export.export(model, (example,)).module()]
)
def test_a_model_is_traced_inside_a_step_and_the_example_is_taken_for_no_batch(trace):
    model, traced = Traceable(), []

    def change(sample):
        traced.append(trace(model, torch.ones(1)))
        detector.nan_box(sample)

    with pytest.raises(AssertionError), track():
        detector.plain(detector.batches({3: change}), model=model)
    assert traced[0](torch.full((1,), 2.0)).item() == pytest.approx(2 * model.box.item())
    assert "input 0" not in Run.open("out").findings[0]["text"]


@pytest.fixture
def no_collector(monkeypatch):
    """Leaves freeing to reference counts. pytest's own handlers would keep each logged error."""
    scripts.Trainer(
        scripts.config("first")
    ).fit()  # The first optimizer's imports keep their callers' frames.
    monkeypatch.setattr(logging.getLogger("detectron2.engine.train_loop"), "disabled", True)
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def assert_freed(references):
    wait_for(lambda: references and not any(each() is not None for each in references), "the memory", 20)


def with_hooks():
    trainer = scored.Trainer([1, 2, 3, 4])
    trainer.register_hooks([PreemptionHook(), DiagnosisHook(), EarlyStoppingHook(3)])
    trainer.register_hooks([PeriodicWriter([TensorBoardWriter(trainer)])])
    return trainer.fit()


JOBS = {
    "trainer": lambda: scripts.Trainer(scripts.config()).fit(),
    "plain loop": scripts.plain_loop,
    "hooks": with_hooks,
}


@pytest.mark.parametrize("options", [None, {}, {"patience": 1}], ids=str)
@pytest.mark.parametrize("job", JOBS)
def test_a_dropped_model_is_freed_inside_the_block(no_collector, job, options):
    with nullcontext() if options is None else track(**options):
        assert_freed([weakref.ref(JOBS[job]().weight)])


@pytest.mark.parametrize("block", [nullcontext, track])
@pytest.mark.parametrize("train", [detector.trainer, detector.plain])
@pytest.mark.parametrize("iteration", [0, 25])
@pytest.mark.parametrize("message", ["CUDA out of memory.", "Something else."])
def test_a_caught_errors_activations_and_model_are_freed(no_collector, block, train, iteration, message):
    references = []

    class Hungry(detector.Detector):
        def forward(self, batch):
            activations = torch.ones(9) * self.box
            if batch[0]["file_name"] == f"/data/{iteration}a.jpg":
                references.extend(map(weakref.ref, [activations, self.box, batch[0]["image"]]))
                raise RuntimeError(message)
            return super().forward(batch)

    with block():
        with suppress(RuntimeError):
            train(detector.batches(), model=Hungry())
        assert_freed(references)


def test_a_failed_evaluations_activations_are_freed(no_collector):
    references = []

    class Hungry(scripts.Net):
        def forward(self, batch):
            activations = torch.ones(9)
            references.append(weakref.ref(activations))
            raise RuntimeError("CUDA out of memory.")

    with track():
        with suppress(RuntimeError):
            scripts.evaluate(Hungry(), 1)
        assert_freed(references)


def test_images_behind_a_writer_are_recorded_and_let_go():
    writer, held = TensorBoardWriter("out"), []
    with EventStorage() as storage:
        for storage.iter in range(100):
            storage.put_scalar("total_loss", 1)
            storage.put_image("proposals", torch.zeros(3, 4, 4))
            storage.put_histogram("weights", torch.ones(3))
            held.append(max(len(storage._vis_data), len(storage._histograms)))
            if storage.iter % 10 == 9:
                writer.write()
    assert max(held) == 10
    assert len(scripts.events(records.Image)) == len(scripts.events(records.Histogram)) == 100
