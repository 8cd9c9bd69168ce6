"""`COCOEvaluator` at COCO's size under `track`, with the whole report, beside the same one untracked."""

import gc
import json
import os
import resource
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from . import detections, machine, report
from .lab import Lab

THREAD, CPU, MEMORY, KEPT_MEGABYTES = 0.9, 1.25, 1.05, 20
LINEAR = 12  # At ten times the images.
_PATIENCE = 1800
_GIB_FOR_TEN_TIMES = 21  # Of free memory. `COCOEvaluator` needs most of that.


class Cost(NamedTuple):
    thread: float
    cpu: float
    megabytes: float
    results: str  # As JSON, in which NaN equals NaN.
    kept_megabytes: float
    report_thread: float  # The part of `thread` that is spent in the report's own calls.
    megabytes_before: float  # The peak before the first of them.


def measure(lab: Lab) -> list[str]:
    images = lab.size(5000)
    # With 1,203 classes, `COCOEvaluator` itself needs about 4 GB for each 1,000 images.
    cases = {
        "Boxes": (images, 80, False),
        "Boxes and masks": (images, 80, True),
        f"Boxes, 1,203 classes, {images // 5:,} images": (images // 5, 1203, False),
    }
    rows, costs = [], {}
    for name, case in cases.items():
        ours, plain = _costs(lab, *case, (True, False))
        costs[name] = ours
        assert ours.results == plain.results
        rows += [
            report.compared(f"{name}: thread CPU", ours.thread, "untracked", plain.thread, "s", THREAD),
            report.compared(f"{name}: all CPU", ours.cpu, "untracked", plain.cpu, "s", CPU),
            report.compared(
                f"{name}: peak memory", ours.megabytes, "untracked", plain.megabytes, "MB", MEMORY
            ),
        ]
    kept = 2 * costs["Boxes and masks"].kept_megabytes
    rows.append(
        report.bounded("Kept matches of boxes and masks, latest and best", kept, "MB", KEPT_MEGABYTES)
    )
    if lab.quick or psutil.virtual_memory().available > _GIB_FOR_TEN_TIMES << 30:
        (many,), few = _costs(lab, 10 * images, 80, False, (True,)), costs["Boxes"]
        name, peer = f"Boxes, {10 * images:,} images", f"{images:,} images"
        elsewhere = many.cpu - many.thread, peer, few.cpu - few.thread
        memory = many.megabytes, "before the report", many.megabytes_before
        rows += [
            report.compared(
                f"{name}: the report's thread CPU", many.report_thread, peer, few.report_thread, "s", LINEAR
            ),
            report.compared(f"{name}: CPU of other threads and processes", *elsewhere, "s", LINEAR),
            report.compared(f"{name}: peak memory", *memory, "MB", MEMORY),
        ]
    return [report.targets(*rows)]


def _costs(lab: Lab, images: int, classes: int, masks: bool, tracked: tuple[bool, ...]) -> list[Cost]:
    """Run the jobs at once on one core. One after the other, equal jobs differ by more than the targets."""
    data = Path(tempfile.mkdtemp(dir=lab.directory))
    detections.generate(data, images, classes)
    jobs = [lab.job(evaluate, data, masks, each) for each in tracked]
    costs = [job.hear(_PATIENCE) for job in jobs]
    for job in jobs:
        job.wait()
    return costs


def evaluate(line, data: Path, masks: bool, tracked: bool) -> None:
    from detectron2.data import DatasetCatalog
    from detectron2.data.datasets import register_coco_instances
    from detectron2.evaluation import COCOEvaluator, inference_on_dataset

    from d2_tracking import track
    from d2_tracking.features.reports.detection import DetectionReport
    from d2_tracking.upstream.patches import wrapped

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.unfreeze()  # A script's collections also walk the objects of torch and detectron2.
    register_coco_instances("val", {}, str(data / "labels.json"), str(data))
    loader, model = [[record] for record in DatasetCatalog.get("val")], detections.Detector(data, masks)
    evaluator, seconds, peaks = COCOEvaluator("val"), [], []

    def timed(original, *arguments):
        peaks.append(_peak_megabytes())
        began = time.thread_time()
        original(*arguments)
        seconds.append(time.thread_time() - began)

    began = time.thread_time(), _all_cpu()
    with ExitStack() as stack:
        if tracked:
            for name in ("_add", "record"):
                stack.enter_context(wrapped(DetectionReport, name, timed))
            run = stack.enter_context(track(to=["tensorboard"], journal_dir="out"))
        results = inference_on_dataset(model, loader, evaluator)
    thread, cpu, peak = time.thread_time() - began[0], _all_cpu() - began[1], _peak_megabytes()
    for task in results if tracked else ():
        assert run.table(f"val/{task}/errors") and run.table(f"val/{task}/suspect labels")
    kept = sum(file.stat().st_size for file in Path().rglob("*.npz")) / machine.MB
    line.say(Cost(thread, cpu, peak, json.dumps(results), kept, sum(seconds), min(peaks, default=peak)))


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / machine.MB


def _all_cpu() -> float:
    """Of this process and its ended children. The uploader has ended when `track` has."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
