"""Recording a training set of COCO's size, and describing a test set of the size of its `val2017`."""

import contextlib
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from detectron2.data import DatasetCatalog, DatasetFromList, MetadataCatalog, build_detection_train_loader
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode

import d2_tracking
from d2_tracking.capture.datasets import describe_test_set
from d2_tracking.core import datasets as recording
from d2_tracking.features.checks import inspection
from tests.support import tiny

from . import report
from .lab import Lab
from .line import Line

IMAGES = 118_000
OBJECTS = 860_000
TEST_IMAGES = 5_000
_POINTS = 25  # Of a polygon.
_TURN_STEPS = 10


def measure(lab: Lab) -> list[str]:
    data = tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))
    starts: dict[bool, list[float]] = {False: [], True: []}
    exits = []
    for is_tracked in [False, True] * lab.size(3):
        job = lab.job(train_one_step, data, is_tracked)
        first_step, end = job.hear()
        job.end()
        starts[is_tracked].append(first_step)
        if is_tracked:
            exits.append(end)
    job = lab.job(train_in_turns, data, lab.size(150), "recording")
    reading, held, images_read = job.hear()
    job.end()
    test_seconds = lab.job(describe_ground_truth, data).hear()
    delay = median(starts[True]) - median(starts[False])
    return [
        report.targets(
            report.bounded(f"Delay of the first step, {IMAGES:,} images, {OBJECTS:,} objects", delay, "s", 1),
            step_time("Step time while they are read", reading, held),
        ),
        f"Beside training, {report.number(images_read / sum(reading))} images are read a second. "
        f"A job that ends after one step waits {report.number(median(exits), 's')} for the rest. "
        f"A test set of {TEST_IMAGES:,} such images adds "
        f"{report.number(test_seconds, 's')} to each evaluation.",
    ]


def step_time(measure: str, reading: list[float], held: list[float]) -> report.Row:
    """The row for the turns of `train_in_turns`."""
    ratio = median(one / other for one, other in zip(reading, held, strict=True))
    return (
        measure,
        report.number(1000 * median(reading) / _TURN_STEPS, "ms"),
        f"{report.number(1000 * median(held) / _TURN_STEPS, 'ms')} (reading held)",
        report.number(ratio),
        "at most 1.1",
        report.verdict(ratio <= 1.1),
    )


def train_one_step(line: Line, data: Path, is_tracked: bool) -> None:
    """Says the seconds from the script's start to the end of its step, and from there to the block's end."""
    _register(data, IMAGES)
    began = time.monotonic()
    with d2_tracking.track(checks="off") if is_tracked else contextlib.nullcontext():
        trainer = _Trainer(data, 1)
        trainer.train()
    ended = time.monotonic()
    if is_tracked:
        _check_record()
    line.ask((trainer.stepped_at - began - trainer.serializing_seconds, ended - trainer.stepped_at))


def train_in_turns(line: Line, data: Path, rounds: int, reader: str) -> None:
    """Says the seconds of turns in which the training set is read or is held, and how much was read.

    `reader` is the thread that is held: "recording" or "checks".
    """
    _register(data, IMAGES)
    may_read = threading.Event()
    turns: dict[bool, list[float]] = {True: [0.0] * rounds, False: [0.0] * rounds}
    read = 0
    paced = recording.paced

    def gated(records: Any, is_ending: threading.Event) -> Iterator[Any]:
        nonlocal read
        for record in paced(records, is_ending):
            may_read.wait()
            read += 1
            yield record

    class Timed(_Trainer):
        def run_step(self) -> None:
            number, is_reading = divmod(self.iter // _TURN_STEPS, 2)
            if read == IMAGES:
                raise RuntimeError("The training set was read before the last turn.")
            if number == rounds:
                line.ask((turns[True], turns[False], read))
            if is_reading:
                may_read.set()
            else:
                may_read.clear()
            began = time.monotonic()
            super().run_step()
            turns[bool(is_reading)][number] += time.monotonic() - began

    module = inspection if reader == "checks" else recording
    checks = "warn" if reader == "checks" else "off"
    with mock.patch.object(module, "paced", gated), d2_tracking.track(checks=checks):
        Timed(data, 10**6).train()


def describe_ground_truth(line: Line, data: Path) -> None:
    """Says the CPU seconds that describing a `COCOEvaluator`'s ground truth takes."""
    _register(data, TEST_IMAGES)
    evaluator = COCOEvaluator("large", output_dir="out")
    began = time.thread_time()
    dataset = describe_test_set("large", evaluator, None)
    seconds = time.thread_time() - began
    if not dataset or dataset.images != TEST_IMAGES:
        raise RuntimeError(f"The test set was described as {dataset}.")
    line.ask(seconds)


class _Trainer(DefaultTrainer):
    """Times detectron2's serializing of the records apart, since that varies by more than the target."""

    def __init__(self, data: Path, steps: int) -> None:
        cfg = tiny.config(data, "out", "DATASETS.TRAIN", ("large",), "DATASETS.TEST", ())
        cfg.merge_from_list(["SOLVER.MAX_ITER", steps, "SOLVER.CHECKPOINT_PERIOD", 10**6])
        cfg.merge_from_list(["SOLVER.BASE_LR", 0.0])  # So that all steps are equal work.
        default_setup(cfg, None)
        super().__init__(cfg)

    def build_train_loader(self, cfg: Any) -> Any:
        records = DatasetCatalog.get("large")
        began = time.monotonic()
        dataset = DatasetFromList(records, copy=False)
        self.serializing_seconds = time.monotonic() - began
        return build_detection_train_loader(cfg, dataset=dataset)

    def run_step(self) -> None:
        super().run_step()
        self.stepped_at = time.monotonic()


def _register(data: Path, images: int) -> None:
    """Registers "large", in which all records have the same file."""
    records = generate([str(data / "images/train0.png")] * images, len(tiny.CLASSES))
    DatasetCatalog.register("large", lambda: records)
    MetadataCatalog.get("large").thing_classes = list(tiny.CLASSES)


def generate(files: list[str], classes: int) -> list[dict[str, Any]]:
    """A record for each file, with as many objects to an image as COCO has, each with a polygon."""
    images = len(files)
    draw = random.Random(0)
    polygons = [[round(draw.uniform(0, 60), 2) for _ in range(2 * _POINTS)] for _ in range(1000)]
    records: list[dict[str, Any]] = [
        {"file_name": file, "image_id": number, "width": 80, "height": 60, "annotations": []}
        for number, file in enumerate(files)
    ]
    for number in range(images * OBJECTS // IMAGES):
        annotation = {
            "iscrowd": 0,
            "bbox": [round(draw.uniform(10, 30), 2) for _ in range(4)],
            "category_id": draw.randrange(classes),
            "segmentation": [draw.choice(polygons)],
            "bbox_mode": BoxMode.XYWH_ABS,
        }
        records[number % images]["annotations"].append(annotation)
    return records


def _check_record() -> None:
    found = d2_tracking.Run.open("out").datasets["large"]
    if (found["images"], found["objects"]) != (IMAGES, OBJECTS):
        raise RuntimeError(f"The training set was recorded as {found}.")
