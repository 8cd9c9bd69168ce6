"""A run records each data set that it trains or tests on, once."""

import gc
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import default_setup
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.structures import BoxMode
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from d2_tracking import Run, TensorBoardWriter, TrackingEvaluator, put_table, track
from d2_tracking.capture import datasets
from d2_tracking.core import segment_writer
from d2_tracking.core.job import job
from d2_tracking.delivery.status import survey
from d2_tracking.journal.folder import RunFolder, find_runs
from d2_tracking.journal.records import DATA_SETS, Dataset, Table
from tests.features.reports import scenes
from tests.support import scripts
from tests.support.checks import find, only_run, warnings
from tests.support.in_process import new_process
from tests.support.ranks import start_ranks
from tests.support.scripts import events, loaded, plain_loop

CLASSES = ["nut", "bolt"]


class Records(list):
    """Can be referred to weakly."""


def labelled(prefix, classes):
    """An image for each of `classes`, with one object of it."""
    box = {"bbox": [0, 0, 5, 5], "bbox_mode": BoxMode.XYWH_ABS}
    return Records(
        {"file_name": f"{prefix}{n}.png", "width": 9, "height": 9, "annotations": [box | {"category_id": c}]}
        for n, c in enumerate(classes)
    )


@pytest.fixture
def register():
    """Registers a data set in place of any of that name. `register.loads` lists the catalog's results."""
    names = set()

    def register(name, classes, prefix=None):
        def load():
            records = labelled(prefix or name, classes)
            register.loads.append((name, weakref.ref(records)))
            return records

        DatasetCatalog.pop(name, None)
        DatasetCatalog.register(name, load)
        MetadataCatalog.get(name).thing_classes = CLASSES
        names.add(name)

    register.loads = []
    register("train", [0, 0, 1])
    register("val", [0, 1])
    yield register
    for name in names:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def config(directory="out", *opts):
    small = ("DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 2)
    return scripts.config(directory, "DATASETS.TRAIN", ("train",), *small, *opts)


class Trainer(scripts.Trainer):
    build_train_loader = classmethod(lambda cls, cfg: build_detection_train_loader(cfg, mapper=dict))
    build_test_loader = classmethod(
        lambda cls, cfg, name: build_detection_test_loader(cfg, name, mapper=dict)
    )


def sizes(directory="out"):
    return {name: (each["images"], each["objects"]) for name, each in Run.open(directory).datasets.items()}


def recorded():
    return [(each.name, each.split, each.iteration) for each in events(Dataset)]


def shown(name=DATA_SETS):
    """The rows of the table's latest iteration, as a tracker shows them."""
    tables = [table for table in events(Table) if table.name == name]
    return max(reversed(tables), key=lambda table: table.iteration).rows


def test_a_training_records_its_sets_once_and_loads_none_again(in_process, register):
    with track(checks="off") as run:  # The checks load the test set before the first step.
        trainer = Trainer(config())
        gc.collect()
        assert [(name, records()) for name, records in register.loads] == [("train", None)]
        trainer.fit()
    assert [name for name, _ in register.loads] == ["train", "val", "val"]
    assert recorded() == [("train", "train", 0), ("val", "test", 19)]
    train, val = run.datasets.values()
    assert train == {"images": 3, "objects": 3, "classes": CLASSES, "digest": train["digest"]}
    assert shown() == [["train", "train", 3, 3, 2, train["digest"]], ["val", "test", 2, 2, 2, val["digest"]]]
    assert shown("training data/instances per class") == [["nut", 2, 2], ["bolt", 1, 1]]


def test_a_writer_alone_records_the_same_sets(in_process, register):
    class WithWriter(Trainer):
        def build_writers(self):
            return [TensorBoardWriter(self)]

    WithWriter(config("alone")).fit()
    with track() as run:
        Trainer(config()).fit()
    assert Run.open("alone").datasets == run.datasets != {}


def test_a_set_that_is_trained_and_tested_on_is_listed_once(in_process, register):
    with track():
        Trainer(config("out", "DATASETS.TEST", ("train",))).fit()
    assert sizes() == {"train": (3, 3)}
    assert [row[:2] for row in shown()] == [["train", "train and test"]]


@pytest.mark.parametrize(
    ("names", "prefix", "expected"),
    [
        (("train", "more"), "other", {"train": (3, 3), "more": (1, 1)}),
        (("train", "more"), "train", {"train+more": (4, 4)}),  # They share an image.
        (("train", "train"), "other", {"train+train": (6, 6)}),
    ],
)
def test_several_training_sets_are_told_apart_by_their_images(in_process, register, names, prefix, expected):
    register("more", [1], prefix)
    with track():
        Trainer(config("out", "DATASETS.TRAIN", names, "DATASETS.TEST", ())).fit()
    assert sizes() == expected


def test_a_training_set_has_one_digest_alone_and_among_others(in_process, register):
    with track():
        Trainer(config("one")).fit()
        Trainer(config("two", "DATASETS.TRAIN", ("val", "train"))).fit()
    assert Run.open("one").datasets == Run.open("two").datasets


def test_sets_that_were_loaded_unseen_are_named_together(in_process, register):
    trainer = Trainer(config("out", "DATASETS.TRAIN", ("train", "val"), "DATASETS.TEST", ()))
    with track():
        trainer.fit()
    assert sizes() == {"train+val": (5, 5)}


def test_a_loader_of_another_set_than_the_configs_gets_its_own_name(in_process, register):
    class Other(Trainer):
        build_train_loader = classmethod(
            lambda cls, cfg: build_detection_train_loader(cfg, dataset=DatasetCatalog.get("val"), mapper=dict)
        )

    with track():
        Other(config("out", "DATASETS.TEST", ())).fit()
    assert sizes() == {"val": (2, 2)}


@pytest.mark.parametrize("names", [["train"], ["train", "val"], ["val", "train"]])
def test_a_plain_loops_loader_for_validation_is_not_its_training_set(in_process, register, names):
    with track():
        default_setup(config(), None)
        loaders = [Trainer.build_train_loader(config("out", "DATASETS.TRAIN", (name,))) for name in names]
        plain_loop()
    assert len(loaders) == len(names)
    assert sizes() == {"train": (3, 3)}


def test_a_resume_records_only_what_has_changed_or_was_abandoned(in_process, register):
    def resume(max_iteration):
        new_process()
        with track():
            Trainer(config("out", "SOLVER.MAX_ITER", max_iteration)).fit(resume=True)

    resume(40)
    resume(60)
    assert recorded() == [("train", "train", 0), ("val", "test", 19)]
    register("train", [0, 1, 1, 1])
    register("val", [1, 1])
    resume(80)
    assert recorded()[2:] == [("train", "train", 60), ("val", "test", 80)]
    assert [row[0] for row in shown()] == list(sizes()) == ["train", "val", "train (2)", "val (2)"]
    assert shown("training data/instances per class") == [["nut", 1, 1], ["bolt", 3, 3]]
    Path("out/last_checkpoint").write_text("model_0000019.pth")
    resume(40)
    assert recorded()[2:] == [("train", "train", 20), ("val", "test", 40)]


def test_the_table_of_an_earlier_checkpoints_evaluation_is_the_latest(in_process, register):
    with track():
        Trainer(config("out", "TEST.EVAL_PERIOD", 0)).fit()
    for classes in ([0, 1], [1, 1]):
        new_process()
        register("val", classes)
        with track():
            Trainer.test(config(), loaded("out/model_0000019.pth"))
    assert recorded() == [("train", "train", 0), ("val", "test", 40), ("val", "test", 19)]
    assert [row[0] for row in shown()] == ["train", "val", "val (2)"]


def test_the_journal_is_read_once_for_each_set_and_not_by_training(in_process, register, monkeypatch):
    readers = []
    original = RunFolder.events

    def read(folder, kind):
        if kind is Dataset:
            readers.append(threading.current_thread())
        return original(folder, kind)

    monkeypatch.setattr(RunFolder, "events", read)
    with track():
        Trainer(config("out", "TEST.EVAL_PERIOD", 5)).fit()
    assert len(readers) == 2
    assert threading.current_thread() not in readers


def test_training_does_not_wait_and_what_is_unread_at_the_end_is_counted(in_process, register, monkeypatch):
    released = threading.Event()
    original = datasets._read_image
    monkeypatch.setattr(datasets, "_read_image", lambda record: released.wait() and original(record))

    def give_no_time(iteration):
        job.open_runs[0].segment.work.wait(60)
        monkeypatch.setattr(segment_writer, "ENCODING_SECONDS", 0)

    try:
        with track() as run:
            Trainer(config("out", "DATASETS.TEST", ()), give_no_time).fit()
    finally:
        released.set()
    assert (run.status, run.datasets) == ("completed", {})
    assert survey(find_runs("out")[0])[1] == {"data sets that were still being read at the end": 1}


def test_a_short_job_gets_its_sets_without_the_pauses(in_process, register, monkeypatch):
    monkeypatch.setattr("d2_tracking.core.datasets._WORK_SECONDS", 0)
    monkeypatch.setattr("d2_tracking.core.datasets._PAUSE_SECONDS", 3600)
    with track():
        Trainer(config()).fit()
    assert list(sizes()) == ["train", "val"]


def test_unknown_data_is_not_recorded(in_process):
    with track() as run:
        scripts.Trainer(scripts.config()).fit()
    assert run.datasets == {}
    assert DATA_SETS not in {table.name for table in events(Table)}


def test_the_tables_name_is_reserved(in_process, register):
    with track():
        Trainer(config()).fit()
        put_table(DATA_SETS, [{"mine": 1}])
    assert [row[0] for row in shown()] == ["train", "val"]


def test_each_way_of_evaluating_gives_one_test_set(in_process, scenes_set):
    reused = COCOEvaluator("scenes", ("segm",))
    with track(journal_dir="tracked"):
        for evaluator in (reused, reused, COCOEvaluator("scenes", ("bbox",)), scripts.Score(1, "scenes")):
            scenes.evaluate(evaluator)
    scenes.evaluate(TrackingEvaluator("scenes", "alone"))
    scenes.evaluate([TrackingEvaluator("scenes", "beside"), COCOEvaluator("scenes", ("segm",))])
    assert sizes("tracked") == {"scenes": (3, 12)}
    assert Run.open("alone").datasets == Run.open("beside").datasets == Run.open("tracked").datasets


def test_records_that_a_script_shares_out_among_ranks_are_unknown(start, tmp_path):
    def rank(gate):
        share = labelled("train", [0, 0, 1])[comm.get_rank() :: 2]
        loader = build_detection_test_loader(share, mapper=dict, sampler=range(len(share)))
        with track(journal_dir="out"):
            inference_on_dataset(scripts.Net(), loader, scripts.Score(1, "train"))

    for each in start_ranks(start, rank):
        assert not warnings(each.wait())
    assert scripts.aps(Run.open(tmp_path / "out"))
    assert sizes(tmp_path / "out") == {}


@pytest.mark.slow
def test_two_ranks_give_every_tracker_the_sets_that_one_rank_records(
    start, tmp_path, monkeypatch, clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker
):
    trackers = [clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker]
    project = clearml_tracker.project
    for tracker in trackers:
        tracker.project = project
        for name, value in tracker.env.items():
            monkeypatch.setenv(name, value)
    names = [tracker.name for tracker in trackers]

    def train(directory):
        from detectron2.data import DatasetCatalog, MetadataCatalog  # A job would get copies of the globals.

        for name, count in {"train": 3, "val": 2, "<b>more</b>": 5}.items():
            DatasetCatalog.register(name, partial(labelled, "image", [0] * count))
            MetadataCatalog.get(name).thing_classes = CLASSES
        Trainer(config(directory, "DATASETS.TEST", ("val", "<b>more</b>"))).fit()

    def rank(gate):
        # detectron2's own gives a model on the CPU `device_ids`.
        pytest.MonkeyPatch().setattr("detectron2.engine.defaults.create_ddp_model", DistributedDataParallel)
        with track(to=names, project=project):
            train("out")

    def alone(gate):
        with track():
            train("alone")

    for each in start_ranks(start, rank):
        assert not warnings(each.wait())
    found = Run.open(tmp_path / "out").datasets
    for tracker in trackers:
        _, rows = find(tracker.tables(only_run(tracker)), DATA_SETS)[-1]
        assert rows == [
            ["name", "used to", "images", "objects", "classes", "digest"],
            ["train", "train", "3", "3", "2", found["train"]["digest"]],
            ["val", "test", "2", "2", "2", found["val"]["digest"]],
            ["<b>more</b>", "test", "5", "5", "2", found["<b>more</b>"]["digest"]],
        ], tracker.name
    start.function(alone).wait()
    assert Run.open(tmp_path / "alone").datasets == found
