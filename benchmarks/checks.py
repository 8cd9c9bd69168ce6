"""Checking the set-up of a training on data of COCO's size."""

import json
import logging
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from detectron2 import model_zoo
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import CallbackHook, DefaultTrainer, default_setup
from detectron2.modeling import build_model

import d2_tracking
from d2_tracking.features.checks import inspection
from d2_tracking.util import logger
from tests.support import tiny

from . import datasets, report
from .datasets import IMAGES, TEST_IMAGES
from .lab import Lab
from .line import Line

_CLASSES = [f"class {number}" for number in range(80)]
# The largest training set whose test set is loaded before the first step.
_FEWER_IMAGES = inspection._MOST_IMAGES_TO_LOAD_TEST_SETS
_FILE_BYTES = (50_000, 280_000)  # Their mean is about that of COCO's images.


def measure(lab: Lab) -> list[str]:
    data = tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))
    _write_images(data)
    _write_test_set(data)
    _write_backbone(data)

    large = _first_steps(lab, data, IMAGES, ["off", "warn", "error"])
    smaller = _first_steps(lab, data, _FEWER_IMAGES, ["off", "warn"])
    job = lab.job(datasets.train_in_turns, data, lab.size(150), "checks")
    reading, held, _ = job.hear()
    job.end()
    job = lab.job(train_until_the_finding, data)
    seconds = job.hear(900)
    job.end()

    delay = large["warn"] - large["off"]
    return [
        report.targets(
            report.bounded(f"Delay of the first step, {IMAGES:,} and {TEST_IMAGES:,} images", delay, "s", 1),
            datasets.step_time("Step time while the labels are checked", reading, held),
        ),
        f"Beside training, a wrong label in the last image is reported after {report.number(seconds, 's')}. "
        f'With `checks="error"`, the first step waits {report.number(large["error"] - large["off"], "s")}. '
        f"With {_FEWER_IMAGES:,} training images, the most for which the test set is loaded before the first "
        f"step, the delay is {report.number(smaller['warn'] - smaller['off'], 's')}.",
    ]


def _first_steps(lab: Lab, data: Path, images: int, modes: list[str]) -> dict[str, float]:
    """The median seconds of `train_one_step` for each value of `checks`."""
    seconds: dict[str, list[float]] = {mode: [] for mode in modes}
    for mode in modes * lab.size(3):
        job = lab.job(train_one_step, data, images, mode)
        seconds[mode].append(job.hear())
        job.end()
    return {mode: median(each) for mode, each in seconds.items()}


def train_one_step(line: Line, data: Path, images: int, mode: Any) -> None:
    """Says the seconds from before the backbone is loaded to the end of Mask R-CNN's first step."""
    _register(lambda: _records(data, range(images)))
    register_coco_instances("large_val", {}, str(data / "large_val.json"), str(data / "files"))
    cfg = _mask_rcnn()
    cfg.MODEL.WEIGHTS = str(data / "backbone.pth")

    def stepped(trainer: DefaultTrainer) -> None:
        seconds = time.monotonic() - began
        findings = d2_tracking.Run.open("out").findings
        if findings:
            raise RuntimeError(f"A sound job has the findings {findings}.")
        line.ask(seconds)

    with d2_tracking.track(checks=mode):
        default_setup(cfg, None)
        trainer = DefaultTrainer(cfg)
        trainer.register_hooks([CallbackHook(after_step=stepped)])
        began = time.monotonic()
        trainer.resume_or_load(resume=False)
        trainer.train()


def train_until_the_finding(line: Line, data: Path) -> None:
    """Says the seconds that the tiny model trains until a label of the last image is found to be wrong."""

    def load() -> list[dict[str, Any]]:
        records = _records(data, range(IMAGES))
        records[-1]["annotations"][0]["category_id"] = len(_CLASSES)  # The background, which raises nothing.
        return records

    def hear(record: logging.LogRecord) -> bool:
        if f"{IMAGES - 1}.png" in record.getMessage():
            line.ask(time.monotonic() - began)
        return True

    _register(load)
    cfg = tiny.config(data, "out", "DATASETS.TRAIN", ("large",), "DATASETS.TEST", ())
    cfg.merge_from_list(["SOLVER.MAX_ITER", 10**6, "SOLVER.CHECKPOINT_PERIOD", 10**6, "SOLVER.BASE_LR", 0.0])
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(_CLASSES)
    logger.addFilter(hear)
    with d2_tracking.track():
        default_setup(cfg, None)
        trainer = DefaultTrainer(cfg)
        began = time.monotonic()
        trainer.train()


def _mask_rcnn() -> Any:
    """The model zoo's config, with steps that are short on a CPU."""
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "OUTPUT_DIR", "out", "SEED", 1])
    cfg.merge_from_list(["DATASETS.TRAIN", ("large",), "DATASETS.TEST", ("large_val",)])
    cfg.merge_from_list(["INPUT.MIN_SIZE_TRAIN", (60,), "SOLVER.IMS_PER_BATCH", 2])
    cfg.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8, "DATALOADER.NUM_WORKERS", 0])
    return cfg


def _register(load: Callable[[], list[dict[str, Any]]]) -> None:
    DatasetCatalog.register("large", load)
    MetadataCatalog.get("large").thing_classes = _CLASSES


def _records(data: Path, numbers: range) -> list[dict[str, Any]]:
    return datasets.generate([f"{data}/files/{number}.png" for number in numbers], len(_CLASSES))


def _write_images(data: Path) -> None:
    """Write a file for each image: a small picture, padded sparsely to a size like COCO's. All differ."""
    draw = random.Random(0)
    picture = (data / "images/train0.png").read_bytes()
    (data / "files").mkdir()
    for number in range(IMAGES + TEST_IMAGES):
        size = draw.randint(*_FILE_BYTES)
        with (data / f"files/{number}.png").open("wb") as file:
            file.write(picture)
            file.seek(size // 2)
            file.write(draw.randbytes(8))
            file.truncate(size)


def _write_test_set(data: Path) -> None:
    images = []
    annotations: list[dict[str, Any]] = []
    for record in _records(data, range(IMAGES, IMAGES + TEST_IMAGES)):
        image = record["image_id"]
        images.append({"id": image, "file_name": Path(record["file_name"]).name, "width": 80, "height": 60})
        for each in record["annotations"]:
            annotation = {key: each[key] for key in ("iscrowd", "bbox", "segmentation")}
            annotation.update(id=len(annotations) + 1, image_id=image, category_id=each["category_id"] + 1)
            annotations.append(annotation)
    categories = [{"id": number + 1, "name": name} for number, name in enumerate(_CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (data / "large_val.json").write_text(json.dumps(content))


def _write_backbone(data: Path) -> None:
    """Write a ResNet-50's weights, with norms that look trained and keep the features small."""
    weights = build_model(_mask_rcnn()).state_dict()
    backbone = {name: each for name, each in weights.items() if name.startswith("backbone.bottom_up.")}
    for name, tensor in backbone.items():
        if name.endswith("norm.weight"):
            tensor.uniform_(0.1, 0.2)
    torch.save({"model": backbone}, data / "backbone.pth")
