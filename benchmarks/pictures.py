"""The disk that a report's picture of BCCD takes, beside the same picture kept losslessly."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.structures import Boxes, BoxMode, Instances
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from . import machine, report
from .lab import Lab
from .line import Line

MEGABYTES = 0.3


def measure(lab: Lab) -> list[str]:
    bccd = os.environ.get("BCCD_DIR")
    if not bccd:
        return ["**Not measured**: `BCCD_DIR` is not set."]
    ours = lab.job(evaluate, Path(bccd), False).hear(120)
    lossless = lab.job(evaluate, Path(bccd), True).hear(120)
    rows = []
    for name, pick in ((f"mean of {len(ours)}", lambda sizes: sum(sizes) / len(sizes)), ("the largest", max)):
        peer = f"{report.number(pick(lossless), 'MB')} (as PNG)"
        measure = f"Disk for one picture of BCCD, with TensorBoard's copy, {name}"
        rows.append(report.bounded(measure, pick(ours), "MB", MEGABYTES, peer))
    return [report.targets(*rows)]


def evaluate(line: Line, data: Path, is_lossless: bool) -> None:
    """Says each picture's megabytes: its file, its undrawn copy, and its copy in the event file."""
    from d2_tracking import track
    from d2_tracking.capture.media import ImageStore
    from d2_tracking.journal.folder import find_runs
    from d2_tracking.journal.records import Image
    from d2_tracking.upstream.patches import wrapped

    def add_losslessly(original: Any, *arguments: Any) -> None:
        picture = arguments[-1]
        original(*arguments[:-1], replace(picture, is_lossless=picture.is_lossless or is_lossless))

    register_coco_instances("val", {}, f"{data}/val.json", f"{data}/images")
    loader = [[record] for record in DatasetCatalog.get("val")]
    detector = partial(_detect, torch.Generator().manual_seed(0))
    with wrapped(ImageStore, "add", add_losslessly), track(to=["tensorboard"], journal_dir="out"):
        inference_on_dataset(detector, loader, COCOEvaluator("val"))

    (folder,) = find_runs("out")
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    sizes = []
    for segment in folder.segments():
        for image in segment.records(Image.kind):
            files = [folder.path / image.path, folder.path / image.overlay["path"]]
            (copy,) = events.Images(image.name)
            sizes.append(sum(file.stat().st_size for file in files) + len(copy.encoded_image_string))
    line.say([size / machine.MB for size in sizes])


def _detect(generator: torch.Generator, batch: list[dict]) -> list[dict]:
    """Finds every labelled cell, a little off. It also finds half of them again, 60 pixels away."""
    (record,) = batch
    cells = record["annotations"]
    labelled = torch.tensor([cell["bbox"] for cell in cells], dtype=torch.float32).reshape(-1, 4)
    boxes = BoxMode.convert(labelled, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
    boxes = torch.cat([boxes, boxes[::2] + 60])
    classes = torch.tensor([cell["category_id"] for cell in cells + cells[::2]], dtype=torch.long)
    found = Instances(
        (record["height"], record["width"]),
        pred_boxes=Boxes(boxes + 3 * torch.randn(boxes.shape, generator=generator)),
        pred_classes=classes,
        scores=0.5 + torch.rand(len(boxes), generator=generator) / 2,
    )
    return [{"instances": found}]
