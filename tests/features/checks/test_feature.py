"""When the checks run, what they say of a sound training, and that they leave it as it is."""

import contextlib
import gc
import random
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall, LazyConfig, instantiate
from detectron2.data import build_detection_train_loader
from detectron2.engine import SimpleTrainer, default_setup, hooks
from detectron2.modeling import build_model
from detectron2.solver import WarmupParamScheduler, build_lr_scheduler, build_optimizer
from detectron2.utils.events import EventStorage, JSONWriter
from fvcore.common.param_scheduler import CosineParamScheduler
from PIL import Image

from d2_tracking import Run, TensorBoardWriter, track
from d2_tracking.cli import main
from d2_tracking.core.dispatcher import dispatcher
from d2_tracking.features import checks
from d2_tracking.features.checks import labels, weights
from d2_tracking.journal import records
from tests.features.checks.setups import Trainer, facts, mistakes, with_mapper
from tests.support import scripts
from tests.support.isolation import seed

TOO_MANY = ("MODEL.ROI_HEADS.NUM_CLASSES", 7, "DATASETS.TEST", ())
SAID = "The model has 7 classes and shapes_train has 3. Set MODEL.ROI_HEADS.NUM_CLASSES to 3."


def with_writer(source=lambda trainer: trainer, **options):
    class Writing(Trainer):
        def build_writers(self):
            return [TensorBoardWriter(source(self), **options)]

    return Writing


def test_the_facts_are_logged_before_the_first_step_and_kept_as_a_table(setups, caplog):
    logged = []

    class Noting(Trainer):
        def run_step(self):
            logged.append(caplog.text)
            super().run_step()

    opts = ("SOLVER.MAX_ITER", 4, "SOLVER.WARMUP_ITERS", 1, "TEST.EVAL_PERIOD", 3)
    run = setups.train(*opts, "TEST.DETECTIONS_PER_IMAGE", 2, trainer=Noting)
    assert mistakes(run) == [] and facts(run) == {
        "training set": "shapes_train: 16 images, 48 objects, 3 classes",
        "test set": "shapes_val: 5 images, 15 objects, 3 classes",
        "length": "4 iterations of 2 images, or 0.5 epochs",
        "learning rate": "a peak of 0.02 at iteration 1",
        "weights": "none loaded",
        "evaluations": "every 3 iterations and at the end",
        "checkpoints": "at the end",
        "detection limit": (
            "2 objects an image, exceeded by 16 images of shapes_train and 5 images of shapes_val"
        ),
    }
    assert all(f"{about}: {fact}" in logged[0] for about, fact in facts(run).items())


def test_the_first_batch_is_drawn_as_the_model_gets_it(setups):
    def paint(sample):
        sample["image"] = torch.zeros_like(sample["image"])
        sample["image"][2] = 200  # Red, in BGR.
        return sample

    class Painting(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return (list(map(paint, batch)) for batch in build_detection_train_loader(cfg))

    setups.train("DATASETS.TEST", (), trainer=Painting)
    (picture,) = scripts.events(records.Image)
    assert (picture.name, picture.iteration) == ("first batch", 0)
    (file,) = Path().glob(f"out/tracking/*/{picture.path}")
    colours = sorted(Image.open(file).convert("RGB").getcolors(1 << 20), reverse=True)
    assert colours[0][1] == pytest.approx((200, 0, 0), abs=4) and len(colours) > 5


@pytest.mark.parametrize("mode", ["warn", "error", "off"])
@pytest.mark.parametrize("client", ["track", "writer", "both", "variable"])
def test_the_option(setups, caplog, monkeypatch, client, mode):
    if client == "variable":
        monkeypatch.setenv("D2_TRACKING_CHECKS", mode)
    kinds = {"writer": with_writer(checks=mode), "both": with_writer(checks=mode)}
    error = None
    try:
        if client == "writer":
            kinds[client](setups.config(*TOO_MANY)).train()
        else:
            options = {"checks": mode} if client == "track" else {}
            setups.train(*TOO_MANY, trainer=kinds.get(client, Trainer), **options)
    except ValueError as refusal:
        error = refusal
    run = Run.open("out")
    assert mistakes(run) == ([] if mode == "off" else [SAID])
    assert caplog.text.count(f"Mistake in the set-up: {SAID}") == len(mistakes(run))
    assert (error is not None) == (mode == "error") == ("total_loss" not in run.metrics())
    if error:
        assert run.status == "failed" and SAID in run.reason.splitlines()[0]


@pytest.mark.parametrize("client", ["track", "writer"])
def test_a_refused_trainer_can_be_mended_and_started_again(setups, client):
    setups.train("OUTPUT_DIR", "first")
    kind = with_writer(checks="error") if client == "writer" else Trainer
    with track(checks="error") if client == "track" else contextlib.nullcontext():
        trainer = kind(setups.config("MODEL.WEIGHTS", "first/model_final.pth"))
        with pytest.raises(ValueError, match="never loaded"):
            trainer.train()
        assert Run.open("out").status == "failed"
        trainer.resume_or_load(resume=False)
        trainer.train()
    run = Run.open("out")
    assert run.status == "completed" and mistakes(run) == [] and "bbox/AP" in run.metrics()


def test_a_writer_that_is_given_no_trainer_checks_nothing(setups):
    with_writer(lambda trainer: trainer.cfg)(setups.config(*TOO_MANY)).train()
    assert Run.open("out").findings == [] and not dispatcher.observer._installed


def test_under_a_writer_a_failure_leads_with_its_mistake(setups, caplog):
    with pytest.raises(IndexError):
        with_writer()(setups.config("MODEL.ROI_HEADS.NUM_CLASSES", 1, "SOLVER.MAX_ITER", 9)).train()
    run = Run.open("out")
    assert run.reason.startswith(mistakes(run)[0]) and "The error follows from a mistake" in caplog.text


def test_a_mistake_that_only_a_batch_shows_is_refused_before_the_next_step(setups):
    def count_from_one(instances):
        instances.gt_classes[:] = 3

    with pytest.raises(ValueError, match="so that id is its background"):
        setups.train("SOLVER.MAX_ITER", 9, trainer=with_mapper(count_from_one), checks="error")
    assert Run.open("out").status == "failed"


def test_show_has_every_mistake_in_full(setups, capsys):
    setups.register("shapes_val", setups.records("train")[:2], ["blue", "green", "red"])
    opts = ("MODEL.ROI_HEADS.NUM_CLASSES", 7, "SOLVER.WARMUP_ITERS", 500, "MODEL.WEIGHTS", "forgotten.pkl")
    found = mistakes(setups.train(*opts, resume=None))
    capsys.readouterr()
    assert main(["show", "out"]) == 0
    shown = "".join(capsys.readouterr().out.split())
    assert len(found) == 5 and all("".join(text.split()) in shown for text in found)


def test_labels_that_take_long_are_read_beside_training(setups, monkeypatch):
    has_stepped = threading.Event()
    add_record = labels.Labels.add_record

    def add_later(self, record):
        has_stepped.wait()
        add_record(self, record)

    class Stepping(Trainer):
        def after_step(self):
            has_stepped.set()
            super().after_step()

    monkeypatch.setattr(checks, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(labels.Labels, "add_record", add_later)
    run = setups.train("DATASETS.TEST", ("shapes_train",), trainer=Stepping)
    assert "shares 16 of its 16 images" in mistakes(run)[0]
    assert facts(run)["training set"] == "shapes_train: 16 images, 48 objects, 3 classes"


@pytest.mark.faults("check the set-up")
@pytest.mark.parametrize("mode", ["warn", "error"])
def test_a_fault_in_a_check_is_one_warning_and_the_others_run(setups, monkeypatch, caplog, mode):
    monkeypatch.setattr(weights, "training_mistake", lambda *arguments: 1 / 0)
    assert setups.train("DATASETS.TEST", (), checks=mode).status == "completed"
    assert mistakes(setups.train(*TOO_MANY)) == [SAID]
    assert caplog.text.count("Tracking could not check the set-up") == 1


def test_a_test_set_that_cannot_be_loaded_yet_is_left_to_its_evaluation(setups):
    loads = []

    def load():
        loads.append(None)
        if len(loads) == 1:
            raise FileNotFoundError("val.json")
        return setups.records("val")

    setups.register("shapes_val", load)
    run = setups.train()
    assert run.status == "completed" and facts(run)["test set"].startswith("shapes_val: 5 images")


@pytest.mark.parametrize("own", [random.Random, np.random.default_rng, np.random.RandomState])
def test_the_weights_stay_the_same_although_a_test_set_draws_random_numbers(setups, own):
    def final_weights(**options):
        seed(0)
        generator = own(1)

        def load():
            random.random(), np.random.rand(), torch.rand(1), generator.random()
            return setups.records("val")

        def jitter(instances):
            instances.gt_boxes.tensor += random.random() + generator.random()

        setups.register("shapes_val", load)
        setups.train(trainer=with_mapper(jitter), **options)
        return torch.load("out/model_final.pth", weights_only=False)["model"]

    torch.testing.assert_close(final_weights(), final_weights(disabled=True), rtol=0, atol=0)


def test_a_trained_model_is_not_kept_alive(setups):
    with track():
        trainer = Trainer(setups.config("DATASETS.TEST", ()))
        model = weakref.ref(trainer.model)
        trainer.train()
        del trainer
        gc.collect()
        assert model() is None


def test_a_plain_loop_is_checked_once_for_all_its_storages(setups, caplog):
    with track() as run:
        cfg = setups.config(*TOO_MANY, "SOLVER.WARMUP_ITERS", 500)
        default_setup(cfg, None)
        model = build_model(cfg)
        optimizer = build_optimizer(cfg, model)
        scheduler = build_lr_scheduler(cfg, optimizer)
        batches = iter(build_detection_train_loader(cfg))
        writer = JSONWriter("out/metrics.json")
        for epoch in range(2):
            with EventStorage(epoch) as storage:
                storage.iter = epoch
                loss = sum(model(next(batches)).values())
                loss.backward()
                optimizer.step()
                storage.put_scalars(total_loss=loss, lr=scheduler.get_last_lr()[0])
                writer.write()
    assert sorted(mistakes(run))[1] == SAID and "never reaches" in sorted(mistakes(run))[0]
    assert caplog.text.count("About to train") == 1
    optimizer = build_optimizer(cfg, model)  # `scheduler` still holds the earlier one.
    with track(), EventStorage() as storage:
        storage.iter = 0
    assert caplog.text.count("About to train") == 2


def test_a_lazy_config_is_given_its_own_keys(setups):
    cfg = LazyConfig.load(str(setups.shapes / "tiny_lazy.py"))
    heads = {
        "num_classes": 7,
        "box_predictor": {"num_classes": 7},
        "mask_head": {"num_classes": "${..num_classes}"},
    }
    cfg.model = LazyCall(lambda roi_heads: build_model(setups.config(*TOO_MANY)))(roi_heads=heads)
    cfg.train.init_checkpoint = "forgotten.pkl"
    cfg.train.output_dir = "out"
    with track() as run:
        default_setup(cfg, None)
        model = instantiate(cfg.model)
        cfg.optimizer.params.model = model
        trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
        warmup = WarmupParamScheduler(CosineParamScheduler(1, 1), 0.001, warmup_length=1.0)
        trainer.register_hooks([hooks.LRScheduler(scheduler=warmup)])
        trainer.train(0, 2)
    found = " ".join(mistakes(run))
    assert "Set model.roi_heads.num_classes and model.roi_heads.box_predictor.num_classes to 3." in found
    assert "train.init_checkpoint names forgotten.pkl" in found
    assert "never reaches optimizer.lr" in found and "Set lr_multiplier.warmup_length to 0.1." in found


def test_names_in_a_finding_stay_text_and_keep_no_secret(setups):
    url = "https://host/R-50.pkl?X-Amz-Signature=0123456789abcdef0123"
    setups.register("evil\x1b[2J\n", setups.records("train"))
    opts = ("DATASETS.TRAIN", ("evil\x1b[2J\n",), "MODEL.WEIGHTS", url)
    run = setups.train(*TOO_MANY, *opts, resume=None)
    said = " ".join([*mistakes(run), *facts(run).values()])
    assert said.isprintable() and "evil" in said and "R-50.pkl" in said and "0123456789abcdef" not in said
