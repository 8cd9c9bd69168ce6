"""Mistakes in the set-up of whole jobs: where they are told, what they end, and what they leave alone."""

import json
import random
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import CallbackHook, DefaultTrainer, defaults
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import SubsetRandomSampler

from d2_tracking import Run, TensorBoardWriter, launch, track
from d2_tracking.features.checks import inspection
from d2_tracking.journal.records import Table
from tests.scenarios.test_tools import TOOLS
from tests.support import nccl, tiny
from tests.support.checks import find, only_run, warnings
from tests.support.ports import free_url
from tests.support.ranks import start_ranks
from tests.support.scripts import events

pytestmark = pytest.mark.slow

CLASSES = "MODEL.ROI_HEADS.NUM_CLASSES"
TOO_MANY = f"The model has 80 classes and shapes_train has 3. Set {CLASSES} to 3."
NO_KEY = "No weight was loaded from foreign.pth"
JITTER = np.random.default_rng(0)  # A data set's function and a mapper share it.


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR)

    def fit(self):
        self.resume_or_load(resume=False)
        self.train()


def set_up(shapes, *overrides):
    """Prepare this process to train for ten steps, as one rank or alone, and return the config."""
    if comm.get_world_size() > 1:
        defaults.create_ddp_model = DistributedDataParallel  # detectron2's own asks for a GPU.
    setup_logger("out", distributed_rank=comm.get_rank(), color=False)
    tiny.register(shapes)
    return tiny.config(shapes, "out", "SOLVER.MAX_ITER", 10, "SOLVER.WARMUP_ITERS", 2, *overrides)


def save_foreign_weights(directory):
    torch.save({"model": {"layer1.0.conv1.weight": torch.ones(8, 8, 3, 3)}}, directory / "foreign.pth")


def mistakes(run):
    """The texts of a run's findings, which must all be about the set-up."""
    assert {each["kind"] for each in run.findings} <= {"setup"}, run.findings
    return [each["text"] for each in run.findings]


def unwrapped(text):
    return "".join(text.split())


def leaky_test_set(shapes, directory):
    """Write a test set with its classes in reverse order, and with a copy of a training image."""
    shutil.copytree(shapes / "images", directory / "copies")
    shutil.copy(shapes / "images/train3.png", directory / "copies/val0.png")
    content = json.loads((shapes / "val.json").read_text())
    for category, name in zip(content["categories"], reversed(tiny.CLASSES), strict=True):
        category["name"] = name
    (directory / "leaky.json").write_text(json.dumps(content))


def test_each_of_many_mistakes_is_told_once_everywhere_beside_the_facts_and_the_first_batch(
    start, shapes, tmp_path, clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker
):
    trackers = [clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker]
    names = [tracker.name for tracker in trackers]
    project = mlflow_tracker.project
    leaky_test_set(shapes, tmp_path)
    save_foreign_weights(tmp_path)

    def train(gate):
        inspection._MOST_IMAGES_TO_LOAD_TEST_SETS = 0  # So that the evaluation adds a row to the facts.
        register_coco_instances("leaky", {}, "leaky.json", "copies")
        cfg = set_up(shapes, CLASSES, 4, "MODEL.WEIGHTS", "foreign.pth", "SOLVER.WARMUP_ITERS", 1000)
        cfg.DATASETS.TEST = ("leaky",)
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 1.0  # The evaluator would refuse a fourth class.
        with track(names, project=project, drain_seconds=200):
            Trainer(cfg).fit()

    env = {name: value for tracker in trackers for name, value in tracker.env.items()}
    start.function(train, env).wait()

    run = Run.open(tmp_path / "out")
    texts = mistakes(run)
    beginnings = [
        NO_KEY,
        "The learning rate never reaches SOLVER.BASE_LR",
        "The model has 4 classes and shapes_train has 3.",
        "leaky has its classes in another order",
        "leaky shares 1 of its 5 images with shapes_train",
    ]
    assert run.status == "completed"
    assert len(texts) == len(beginnings), texts
    for text, beginning in zip(sorted(texts), beginnings, strict=True):
        assert text.startswith(beginning)

    log = (tmp_path / "out/log.txt").read_text()
    screen = start.cli("show", "out").stdout
    for text in texts:
        assert log.count(text) == 1
        assert unwrapped(screen).count(unwrapped(text)) == 1

    assert sum(table.name == "config/set-up" for table in events(Table, tmp_path / "out")) > 1
    facts = [[row["about"], row["fact"]] for row in run.table("config/set-up")]
    assert ["training set", "shapes_train: 16 images, 48 objects, 3 classes"] in facts
    assert ["test set", "leaky: 5 images, 15 objects, 3 classes"] in facts
    for tracker in trackers:
        tracker.project = project
        remote = only_run(tracker)
        shown = tracker.shown_text(remote)
        for text in texts:
            assert text in shown, tracker.name
        tables = find(tracker.tables(remote), "set-up")
        assert tables[-1] == (0, [["about", "fact"], *facts]), tracker.name
        pictures = find(tracker.images(remote), "first batch")
        assert [iteration for iteration, _ in pictures] == [0], tracker.name


def train_with_one_class(shapes, mapper, blue_ranks):
    """Only `blue_ranks` get images with the class id 2, on which the loss raises."""

    class OneClass(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            records = DatasetCatalog.get("shapes_train")
            wants_blue = comm.get_rank() in blue_ranks
            chosen = [index for index, record in enumerate(records) if has_blue(record) == wants_blue]
            sampler = SubsetRandomSampler(chosen * 20)
            return build_detection_train_loader(cfg, dataset=records, mapper=mapper(cfg), sampler=sampler)

    cfg = set_up(shapes, CLASSES, 1)
    with track():
        OneClass(cfg).fit()


def has_blue(record):
    return any(each["category_id"] == 2 for each in record["annotations"])


class OwnMapper(DatasetMapper):
    """Merges green into red, and forgets blue."""

    def __call__(self, record):
        sample = super().__call__(record)
        classes = sample["instances"].gt_classes
        classes[classes == 1] = 0
        return sample


@pytest.mark.parametrize(
    ("mapper", "blue_ranks", "backend"),
    [
        (DatasetMapper, [0, 1], "nccl"),
        (DatasetMapper, [1], "gloo"),
        (OwnMapper, [0, 1], "gloo"),
        (OwnMapper, [1], "nccl"),
    ],
    ids=["both ranks", "rank 1", "own mapper on both ranks", "own mapper on rank 1"],
)
def test_the_failure_from_too_few_classes_leads_with_the_finding_and_blames_no_image(
    start, shapes, tmp_path, mapper, blue_ranks, backend
):
    for job in start_ranks(start, lambda gate: train_with_one_class(shapes, mapper, blue_ranks), 2, backend):
        job.wait(1)

    run = Run.open(tmp_path / "out")
    (text,) = mistakes(run)
    assert text.startswith("The model has 1 class")
    assert text.endswith(f"Set {CLASSES} to 3.")
    assert run.status == "failed"
    assert run.reason.startswith(text)
    report = (tmp_path / "out/failure_report.txt").read_text()
    assert report.partition("] ")[2].startswith(text)
    assert "Target 2 is out of bounds" in report
    for told in (run.reason, report):
        assert not re.search(r"train\d+\.png|bad data", told.replace(text, ""))


def test_weights_that_match_no_key_are_one_finding_of_two_ranks(start, shapes, tmp_path):
    save_foreign_weights(tmp_path)

    def train(gate):
        cfg = set_up(shapes, "MODEL.WEIGHTS", "foreign.pth")
        with track():
            Trainer(cfg).fit()

    jobs = [job.wait() for job in start_ranks(start, train)]

    run = Run.open(tmp_path / "out")
    (text,) = mistakes(run)
    assert run.status == "completed"
    assert text.startswith(NO_KEY)
    assert "layer1.0.conv1.weight" in text
    assert [job.output.count(text) for job in jobs] == [1, 0]


def note_calls(model):
    """Have each call of a model leave a file."""
    model.register_forward_pre_hook(lambda *arguments: Path(f"called{comm.get_rank()}").touch())


def refused_training(shapes):
    trainer = Trainer(set_up(shapes, CLASSES, 80))
    note_calls(trainer.model)
    trainer.fit()


def refused_evaluation(shapes):
    cfg = set_up(shapes)
    model = Trainer.build_model(cfg)
    note_calls(model)
    Trainer.test(cfg, model)


@pytest.mark.parametrize(
    ("work", "beginning"),
    [(refused_training, TOO_MANY), (refused_evaluation, "The evaluated model is untrained")],
    ids=["training", "evaluation"],
)
def test_error_fails_every_rank_before_the_model_is_called(start, shapes, tmp_path, backend, work, beginning):
    def main(gate):
        with track(checks="error"):
            work(shapes)

    for job in start_ranks(start, main, 2, backend):
        assert f"ValueError: {beginning}" in job.wait(1).stderr

    run = Run.open(tmp_path / "out")
    (text,) = mistakes(run)
    assert text.startswith(beginning)
    assert run.status == "failed"
    assert text in run.reason
    assert not list(tmp_path.glob("called*"))


@pytest.mark.parametrize(
    ("ours", "env", "flags"),
    [(["--checks", "error"], {}, []), ([], {"D2_TRACKING_CHECKS": "error"}, ["--eval-only"])],
    ids=["the flag, in training", "the variable, in an evaluation"],
)
def test_error_ends_an_unchanged_tool_on_two_ranks(start, shapes, tmp_path, ours, env, flags):
    save_foreign_weights(tmp_path)
    command = ["-m", "d2_tracking", "run", *ours, *tiny.coco_flags(shapes), TOOLS / "train_net.py", *flags]
    command += ["--num-gpus", 2, "--config-file", shapes / "tiny.yaml"]
    job = start.warm(*command, "OUTPUT_DIR", "out", "MODEL.WEIGHTS", "foreign.pth", env=env)
    job.wait(1).wait_until_gone()

    run = Run.open(tmp_path / "out")
    (text,) = mistakes(run)
    assert text.startswith(NO_KEY)
    assert run.status == "failed"
    assert text in run.reason
    assert text in job.stderr
    assert not {"total_loss", "bbox/AP"} & run.metrics().keys()


def train_with_a_strict_writer(shapes, backend):
    class Strict(Trainer):
        def build_writers(self):
            return [TensorBoardWriter(self, checks="error")]

    if backend == "nccl":
        nccl.imitate()
    trainer = Strict(set_up(shapes, CLASSES, 80))
    trainer.register_hooks([CallbackHook(after_step=lambda trainer: Path("stepped").touch())])
    trainer.fit()


def test_error_in_the_main_ranks_writer_ends_the_whole_job(start, shapes, tmp_path, backend):
    url = free_url()

    def main(gate):
        launch(train_with_a_strict_writer, 2, dist_url=url, args=(shapes, backend))

    job = start.function(main, warm_ranks=2)
    job.wait(1).wait_until_gone()

    run = Run.open(tmp_path / "out")
    assert mistakes(run) == [TOO_MANY]
    assert run.status == "failed"
    assert TOO_MANY in run.reason
    assert TOO_MANY in job.stderr
    assert not (tmp_path / "stepped").exists()


def draw_from_every_generator():
    return [random.random(), np.random.rand(), torch.rand(1).item(), JITTER.random()]


class JitteringTrainer(Trainer):
    @classmethod
    def build_train_loader(cls, cfg):
        stock_mapper = DatasetMapper(cfg)

        def mapper(record):
            sample = stock_mapper(record)
            sample["image"] = sample["image"] + 10 * sum(draw_from_every_generator())
            return sample

        return build_detection_train_loader(cfg, mapper=mapper)


def train_twins(shapes):
    def load_test_set():
        draws.append(draw_from_every_generator())
        return load_val()

    def trained(context):
        seed_all_rng(5)
        JITTER.bit_generator.state = np.random.default_rng(5).bit_generator.state
        draws.clear()
        with context:
            trainer = JitteringTrainer(cfg)
            trainer.fit()
        return trainer.model.state_dict(), list(draws)

    draws = []
    cfg = set_up(shapes, "TEST.EVAL_PERIOD", 5)
    load_val = DatasetCatalog["shapes_val"]
    DatasetCatalog["shapes_val"] = load_test_set
    plain_weights, plain_draws = trained(nullcontext())
    weights, tracked_draws = trained(track())
    assert tracked_draws[1:] == plain_draws  # The checks have made the first call.
    assert all(torch.equal(weights[name], plain_weights[name]) for name in weights)


def test_weights_are_the_same_untracked_though_a_test_sets_function_draws_random_numbers(start, shapes):
    start.function(lambda gate: train_twins(shapes)).wait()


def test_a_sound_job_of_two_ranks_has_no_finding_and_is_not_held_up_by_error(
    start, shapes, tmp_path, backend
):
    def train(gate):
        cfg = set_up(shapes, "TEST.EVAL_PERIOD", 5)
        with track(checks="error"):
            trainer = Trainer(cfg)
            trainer.fit()
            Trainer.test(cfg, trainer.model)

    main, other = [job.wait() for job in start_ranks(start, train, 2, backend)]

    run = Run.open(tmp_path / "out")
    assert (run.status, run.findings) == ("completed", [])
    assert warnings(main) + warnings(other) == []
    assert main.output.count("About to train:") == 1
    facts = {row["about"]: row["fact"] for row in run.table("config/set-up")}
    assert facts["length"] == "10 iterations of 2 images, or 1.25 epochs"
