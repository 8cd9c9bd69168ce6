"""The report on what a `COCOEvaluator` or an `LVISEvaluator` has matched, and its tables and charts.

`names` are always those of a matching's classes.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, LVISEvaluator

from ...analysis import matches
from ...analysis.matches import Matches
from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.folder import RunFolder
from ...journal.records import Cell, Confusion, Curve, PrecisionRecall, Scalars, Table, per_class_table
from ...journal.rules import FreeNames
from ...upstream import evaluators
from ...upstream.evaluators import seeing_matches
from ...util import is_first_time, logger
from .error_kinds import ErrorKind, Suspect, error_kinds, suspects
from .gallery import Gallery, limbs_of
from .matching import IOU, Matching, Ranking
from .photos import ImageFiles
from .report import PICTURE_BYTES, Report, commonest_classes, confusion_matrix

_ABSENT_CLASSES = (
    "The model predicts classes of which %s has no object. As in tidecv, and unlike in AP, they count as 0 "
    "in the dAP of its error kinds, which may overstate what a fix would gain."
)

MOST_CURVES = 20
_THRESHOLDS = [step / 100 for step in range(101)]


class DetectionReport(Report):
    """Takes the matches of one evaluation of boxes, masks or keypoints, and reports on them."""

    follows = (COCOEvaluator, LVISEvaluator)

    def __init__(self, dataset: str) -> None:
        super().__init__(dataset)
        self._seen: dict[Any, str] = {}
        self._matchings: dict[str, Matching] = {}
        self._truth: Any = None

    def __bool__(self) -> bool:
        return bool(self._matchings)

    def note_files(self, inputs: Any) -> None:
        with log_errors("follow an evaluation's images"):
            for each in inputs:
                if "file_name" in each and "image_id" in each:
                    self._seen[each["image_id"]] = str(each["file_name"])

    def following(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        return seeing_matches(evaluator, partial(self.add, evaluators.ground_truth(evaluator)))

    def add(self, truth: Any, task: str, evaluation: Any) -> None:
        """Take a finished `COCOeval` or `LVISEval`, or None if nothing was predicted."""
        with self.logging_errors():
            self._truth = truth
            finished = (
                evaluators.cocoeval_of_nothing(truth, task)
                if evaluation is None
                else evaluators.read_cocoeval(evaluation)
            )
            self._matchings[task] = Matching(finished)

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        # With no prediction to tell them by, evaluators take boxes for the only task.
        if (config := run.description.config) and not any(m.detections for m in self._matchings.values()):
            for task in config.tasks:
                self.add(self._truth, task, None)
        tasks, self._matchings = self._matchings, {}
        categories = next(iter(tasks.values())).categories
        names, metadata = self._names(categories), MetadataCatalog.get(self.dataset)
        limbs = [limbs_of(self._truth.cats.get(key, {}), metadata) for key in categories]
        for task, matching in tasks.items():
            title = per_class_table(self.dataset, name.series(task))
            run.record(class_table(title, iteration, matching, names))
        files, recorded = ImageFiles(self.dataset, self._truth.imgs, self._seen), run.results.at(iteration)
        rest = Finishing(run.folder, self.dataset, iteration, name, recorded, tasks, names, limbs, files)
        self.finish_later(run, rest.record)

    def _names(self, ids: list[Any]) -> list[str]:
        """Return the class names that the evaluator's own `AP-` results have, unless it ignores classes."""
        categories = dict(sorted(self._truth.cats.items()))
        names = MetadataCatalog.get(self.dataset).get("thing_classes") or ()
        if len(names) != len(categories):
            names = [category.get("name", key) for key, category in categories.items()]
        by_id = dict(zip(categories, names, strict=True))
        return [str(by_id.get(key, "all classes")) for key in ids]


@dataclass(frozen=True)
class Finishing:
    """Holds all that the charts, error kinds and pictures need, so that another thread can record them."""

    folder: RunFolder
    dataset: str
    iteration: int
    name: Name
    recorded: Collection[str]  # The series that have a point at this iteration already.
    tasks: Mapping[str, Matching]
    names: Sequence[str]  # Of the classes, like the next.
    limbs: Sequence[Sequence[Sequence[int]]]
    files: ImageFiles

    def record(self, segment: SegmentWriter) -> None:
        # Boxes come first, but models such as Mask2Former fill them with zeros.
        ranked = sorted(self.tasks.values(), key=lambda matching: matching.task == "keypoints")
        lead = next((matching for matching in ranked if (matching.outcome == 1).any()), ranked[0])
        for matching in self.tasks.values():
            title = self._title(matching, "precision-recall")
            segment.append(_curve_records(title, self.iteration, matching, self.names))
            if matching.positives.any():
                self._keep(segment, matching)
            if not matching.is_rotated:
                doubted = [] if matching.task == "keypoints" else self._explain(segment, matching)
                if matching is lead:
                    self._show(segment, lead, doubted)

    def _title(self, matching: Matching, chart: str) -> str:
        return f"{self.dataset}/{self.name.series(matching.task)}/{chart}"

    def _keep(self, segment: SegmentWriter, matching: Matching) -> None:
        task = self.name.series(matching.task)
        kept = to_keep(matching, self.dataset, task, self.iteration, segment.number or 0, self.names)
        with segment.dropping("matches that the disk refused"):
            matches.keep(self.folder, kept)

    def _explain(self, segment: SegmentWriter, matching: Matching) -> list[Suspect]:
        """Record the error kinds and the suspect labels, and return the latter."""
        kinds, title = error_kinds(matching), self._title(matching, "errors")
        segment.append(_error_table(title, self.iteration, kinds))
        if (series := _error_series(title, kinds)).keys().isdisjoint(self.recorded):
            segment.append(Scalars(iteration=self.iteration, values=series))
        has_absent = not matching.positives[matching.detections.label].all()
        if has_absent and is_first_time((_ABSENT_CLASSES, self.dataset)):
            logger.info(_ABSENT_CLASSES, self.dataset)
        doubted, title = suspects(matching), self._title(matching, "suspect labels")
        segment.append(_suspect_table(title, self.iteration, matching, self.names, doubted, self.files))
        return doubted

    def _show(self, segment: SegmentWriter, lead: Matching, doubted: Sequence[Suspect]) -> None:
        segment.append(
            _confusion_record(self._title(lead, "confusion matrix"), self.iteration, lead, self.names)
        )
        gallery = Gallery(lead, self.tasks, self.names, self.limbs, self.files)
        for kind, number, draw in gallery.pictures(doubted):
            title = f"{self.dataset}/{kind}{self.name.suffix}/{number}"
            segment.add_image(title, self.iteration, draw, PICTURE_BYTES)


def to_keep(
    matching: Matching, dataset: str, task: str, iteration: int, segment: int, names: Sequence[str]
) -> Matches:
    """Return a matching in the form in which a run keeps it."""
    objects, detections, order = matching.objects, matching.detections, matching.by_class
    return Matches(
        dataset=dataset,
        task=task,
        iteration=iteration,
        segment=segment,
        AP=float(matching.precision[:, matching.positives > 0].mean()),
        labels=_digest(matching, names),
        classes=list(names),
        images=matching.images,
        thresholds=matching.thresholds,
        recall_points=matching.recall_points,
        object_image=objects.image[~objects.ignored],
        object_class=objects.label[~objects.ignored],
        detection_image=detections.image[order].astype(np.min_scalar_type(len(matching.images))),
        detection_class=detections.label[order].astype(np.min_scalar_type(len(names))),
        detection_score=detections.score[order].astype(np.float32),
        outcome=np.array([matching.match(threshold)[1][order] for threshold in matching.thresholds]),
    )


def _digest(matching: Matching, names: Sequence[str]) -> str:
    """Digest the images' ids, the classes and the objects, whatever their order in the file."""
    objects = matching.objects
    boxes = [] if objects.box is None else objects.box.round(2).T
    table = np.array([objects.image, objects.label, objects.ignored, objects.area.round(), *boxes], "<f8")
    digest = hashlib.sha256(json.dumps([matching.images, list(names)]).encode())
    digest.update(table[:, np.lexsort(table)].tobytes())
    return digest.hexdigest()


def class_table(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> Table:
    # The evaluator need not have these two among its thresholds.
    levels = [np.flatnonzero(np.isclose(matching.thresholds, iou)) for iou in (0.5, 0.75)]
    rows: list[list[Cell]] = []
    for label, ranking, scores in zip(names, matching.rankings, matching.precision.T, strict=True):
        values: list[Cell] = [None] * 6
        if ranking.positives:
            values = [float(scores.mean()), *(float(scores[at[0]]) if len(at) else None for at in levels)]
            values += [100 * int(ranking.hits.sum()) / ranking.positives, *ranking.best_f1()]
        rows.append([label, ranking.positives, *values])
    columns = ["class", "instances", "AP", "AP50", "AP75", "recall", "best_f1", "threshold"]
    return Table(iteration=iteration, name=name, columns=columns, rows=rows)


def _curve_records(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> PrecisionRecall:
    shown = [(names[at], matching.rankings[at]) for at in commonest_classes(matching.positives, MOST_CURVES)]
    if len(names) > 1:
        shown.append(("all classes", matching.overall))
    labels = FreeNames()  # Trackers tell curves apart by these.
    curves = [_curve(labels.claim(label), ranking) for label, ranking in shown if ranking.positives]
    return PrecisionRecall(iteration=iteration, name=name, curves=curves)


def _confusion_record(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> Confusion:
    """Count a false detection on a missed object of another class as a mix-up of the two."""
    detections, objects, pairs = matching.detections, matching.objects, matching.overlaps
    pairs = pairs[(pairs.iou >= IOU) & matching.false[pairs.detection] & matching.missed[pairs.object]]
    mixed = pairs[detections.label[pairs.detection] != objects.label[pairs.object]].assign(len(detections))
    target = np.where(matching.false, mixed, matching.found)[matching.shown]
    left = matching.missed.copy()
    left[target[target >= 0]] = False
    background = len(names)
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (np.append(objects.label, background)[target], detections.label[matching.shown]), 1)
    np.add.at(counts, (objects.label[left], background), 1)
    return confusion_matrix(name, iteration, names, counts, matching.threshold)


def _error_table(name: str, iteration: int, kinds: Sequence[ErrorKind]) -> Table:
    rows: list[list[Cell]] = [list(kind) for kind in kinds]
    return Table(iteration=iteration, name=name, columns=["error", "count", "dAP"], rows=rows)


def _error_series(name: str, kinds: Sequence[ErrorKind]) -> dict[str, float]:
    gains = {f"{name}/dAP/{kind.name}": kind.gain for kind in kinds if kind.gain is not None}
    return gains | {f"{name}/count/{kind.name}": float(kind.number) for kind in kinds}


def _suspect_table(
    name: str,
    iteration: int,
    matching: Matching,
    names: Sequence[str],
    suspects: Sequence[Suspect],
    files: ImageFiles,
) -> Table:
    detections, objects = matching.detections, matching.objects
    rows: list[list[Cell]] = []
    for each in suspects:
        found, labelled = each.detection, each.object
        box = detections.box[found] if labelled is None else objects.box[labelled]
        label = None if labelled is None else names[objects.label[labelled]]
        claim: list[Cell] = [label, names[detections.label[found]], float(detections.score[found])]
        file = files.name(matching.images[detections.image[found]])
        rows.append([file, each.reason, *claim, *map(round, box.tolist())])
    columns = ["file", "reason", "label", "predicted", "score", "x", "y", "width", "height"]
    return Table(iteration=iteration, name=name, columns=columns, rows=rows)


def _curve(label: str, ranking: Ranking) -> Curve:
    true, false = ranking.counts(_THRESHOLDS)
    return Curve(
        label=label, positives=ranking.positives, thresholds=_THRESHOLDS, tp=true.tolist(), fp=false.tolist()
    )
