"""`COCOEvaluator` at COCO's size under `track`, with the whole report, beside the same one untracked."""

import os
import resource
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import psutil

from . import detections, machine, report
from .lab import Lab

_PATIENCE = 1800
_LARGEST_GIB = 20  # The untracked evaluation of 50,000 images needs most of that.


class Cost(NamedTuple):
    thread: float
    cpu: float
    megabytes: float
    ap: float
    kept_megabytes: float


def measure(lab: Lab) -> list[str]:
    images = lab.size(5000)
    cases = {
        "Boxes": (images, 80, False, 3),
        "Boxes and masks": (images, 80, True, 1),
        "Boxes, 1,203 classes": (images, 1203, False, 1),
    }
    if psutil.virtual_memory().total > _LARGEST_GIB << 30:
        cases["Boxes, ten times the images"] = (10 * images, 80, False, 1)
    rows = []
    for name, case in cases.items():
        ours, plain = _compare(lab, *case)
        rows += [
            report.compared(
                f"{name}: the training thread's CPU", ours.thread, "untracked", plain.thread, "s", 1.05
            ),
            report.compared(f"{name}: all CPU", ours.cpu, "untracked", plain.cpu, "s", 1.25),
            report.compared(f"{name}: peak memory", ours.megabytes, "untracked", plain.megabytes, "MB", 1.1),
        ]
        if case[0] == images:
            rows.append(
                report.bounded(f"{name}: matches, latest and best", 2 * ours.kept_megabytes, "MB", 20)
            )
    return [report.targets(*rows)]


def _compare(lab: Lab, images: int, classes: int, masks: bool, together: bool) -> list[Cost]:
    """Return the tracked and the untracked cost. Sharing one core, both meet the same machine's moods."""
    data = Path(tempfile.mkdtemp(dir=lab.directory))
    detections.generate(data, images, classes)
    costs = []
    for turn in [(True, False)] if together else [(True,), (False,)]:
        jobs = [lab.job(evaluate, data, masks, tracked) for tracked in turn]
        costs += [job.hear(_PATIENCE) for job in jobs]
        for job in jobs:
            job.wait()
    assert costs[0].ap == costs[1].ap
    return costs


def evaluate(line, data: Path, masks: bool, tracked: bool) -> None:
    from detectron2.data import DatasetCatalog
    from detectron2.data.datasets import register_coco_instances
    from detectron2.evaluation import COCOEvaluator, inference_on_dataset

    from d2_tracking import track

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    register_coco_instances("val", {}, str(data / "labels.json"), str(data))
    loader, model = [[record] for record in DatasetCatalog.get("val")], detections.Detector(data, masks)
    evaluator = COCOEvaluator("val")
    began = time.thread_time(), _all_cpu()
    with track(to=["tensorboard"], journal_dir="out") if tracked else nullcontext() as run:
        results = inference_on_dataset(model, loader, evaluator)
    thread, cpu = time.thread_time() - began[0], _all_cpu() - began[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / machine.MB
    if tracked:
        assert all(
            run.table(f"val/{task}/{name}") for task in results for name in ("errors", "suspect labels")
        )
    kept = sum(file.stat().st_size for file in Path().rglob("*.npz")) / machine.MB
    line.say(Cost(thread, cpu, peak, results["bbox"]["AP"], kept))


def _all_cpu() -> float:
    """Of this process and its ended children. The uploader has ended when `track` has."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
