"""The report on boxes, masks and keypoints, made from the matches of a `COCOEvaluator` or an `LVISEvaluator`.

Throughout, `class_names` has a name for each of a matching's `categories`. In the comments on array shapes, D
is the number of detections, G that of objects, C that of classes and T that of IoU thresholds.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, LVISEvaluator

from ...analysis import matches
from ...analysis.matches import SCORE_THRESHOLDS, Matches
from ...core.findings import are_classes_misnumbered
from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.folder import RunFolder
from ...journal.records import Cell, Confusion, Curve, PrecisionRecall, Scalars, Table, per_class_table
from ...journal.redaction import redactor
from ...journal.rules import FreeNames
from ...upstream import evaluators
from ...upstream.evaluators import seeing_matches
from .error_kinds import Suspect, error_kinds, find_suspects
from .gallery import Gallery, limbs_of
from .matching import IOU, Matching, Ranking
from .photos import ImageFiles
from .report import PICTURE_BYTES, Report, commonest_classes, confusion_matrix

MOST_CURVES = 20
_CURVE_THRESHOLDS = [step / 100 for step in range(101)]  # The points of a precision-recall curve.


@dataclass(frozen=True)
class ScoredTask:
    """One task's matches, with the `COCO` or `LVIS` object that holds its ground truth."""

    matching: Matching
    truth: Any

    @classmethod
    def read(cls, truth: Any, task: str, evaluation: Any) -> "ScoredTask":
        """Copy from a finished `COCOeval` or `LVISEval`. `evaluation` is None if nothing was predicted."""
        if evaluation is None:
            finished = evaluators.cocoeval_of_nothing(truth, task)
        else:
            finished = evaluators.read_cocoeval(evaluation)
        return cls(Matching(finished), truth)

    def class_names(self, dataset: str) -> list[str]:
        """Return the categories' names as they appear in the evaluator's own `AP-` results.

        An evaluation with `useCats=0` has a single category, which is called "all classes".
        """
        categories = dict(sorted(self.truth.cats.items()))
        names = MetadataCatalog.get(dataset).get("thing_classes") or ()
        if len(names) != len(categories):
            names = [category.get("name", key) for key, category in categories.items()]
        name_by_id = dict(zip(categories, names, strict=True))
        return [str(name_by_id.get(key, "all classes")) for key in self.matching.categories]

    def limbs(self, dataset: str) -> list[list[tuple[int, int]]]:
        """Return for each class the pairs of keypoints to join with a line."""
        metadata = MetadataCatalog.get(dataset)
        return [limbs_of(self.truth.cats.get(key, {}), metadata) for key in self.matching.categories]


class DetectionReport(Report[ScoredTask]):
    """The report on one evaluation of boxes, masks or keypoints."""

    follows = (COCOEvaluator, LVISEvaluator)
    metric = "AP"

    def __init__(self, dataset: str) -> None:
        super().__init__(dataset)
        self._loaded_files: dict[Any, str] = {}  # By image id, the files that this rank has loaded.

    def note_files(self, inputs: Any) -> None:
        with log_errors("follow an evaluation's images"):
            for image in inputs:
                if "file_name" in image and "image_id" in image:
                    self._loaded_files[image["image_id"]] = str(image["file_name"])

    def _collecting(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        return seeing_matches(evaluator, partial(self._add, evaluator))

    def _add(self, evaluator: DatasetEvaluator, task: str, evaluation: Any, score: Any) -> None:
        with self.logging_errors():
            scored = ScoredTask.read(evaluators.find_ground_truth(evaluator), task, evaluation)
            self._add_pass(task, score, len(scored.matching.images), scored)

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        tasks = self.contents
        self.contents = {}  # So that they are freed once the reporter thread is done with them.
        # Evaluators infer the tasks from the predictions. With none, they evaluate only boxes.
        config = run.description.config
        if config and not any(each.matching.detections for each in tasks.values()):
            truth = next(iter(tasks.values())).truth
            tasks |= {task: ScoredTask.read(truth, task, None) for task in config.tasks if task not in tasks}

        class_names = {task: each.class_names(self.dataset) for task, each in tasks.items()}
        for task, each in tasks.items():
            title = per_class_table(self.dataset, name.series(task))
            run.record(class_table(title, iteration, each.matching, class_names[task]))
        deferred = _DeferredReport(
            folder=run.folder,
            dataset=self.dataset,
            iteration=iteration,
            name=name,
            matchings={task: each.matching for task, each in tasks.items()},
            class_names=class_names,
            limbs={task: each.limbs(self.dataset) for task, each in tasks.items()},
            files=self._image_files(tasks.values()),
            recorded_series=run.results.at(iteration),
            test_thresholds=_test_thresholds(config.parameters if config else {}),
            names_suspects=not are_classes_misnumbered(run, self.dataset),
        )
        self.finish_later(run, deferred.record)

    def _image_files(self, tasks: Iterable[ScoredTask]) -> ImageFiles:
        images = {key: image for each in tasks for key, image in each.truth.imgs.items()}
        return ImageFiles(self.dataset, images, self._loaded_files)


@dataclass(frozen=True)
class _DeferredReport:
    """The slow part of a detection report, with all that it needs to run on the reporter thread."""

    folder: RunFolder
    dataset: str
    iteration: int
    name: Name
    # These three are by task. Two tasks may come from evaluators with different settings.
    matchings: Mapping[str, Matching]
    class_names: Mapping[str, Sequence[str]]
    limbs: Mapping[str, Sequence[Sequence[Sequence[int]]]]
    files: ImageFiles
    recorded_series: Collection[str]  # Those that already have a point at this iteration.
    test_thresholds: Sequence[float]  # The config's, one of which the model may have applied to its scores.
    names_suspects: bool  # False if the model numbers the classes otherwise, and so contradicts right labels.

    def record(self, segment: SegmentWriter) -> None:
        """Record each task's thresholds, curves, matches, errors and suspects.

        The main task adds the confusion matrix and the pictures.
        """
        main = self._main_matching()
        main.score_threshold = max(main.score_threshold, self._applied_threshold(main))
        for matching in self.matchings.values():
            segment.append(self._threshold_table(matching), self._curves(matching))
            if matching.positives.any():
                self._save_matches(segment, matching)
            if matching.is_rotated:
                continue
            suspects = []
            if matching.task != "keypoints":
                self._record_errors(segment, matching)
                if self.names_suspects:
                    suspects = find_suspects(matching)
                    segment.append(self._suspect_table(matching, suspects))
            if matching is main:
                segment.append(self._confusion_matrix(main))
                self._add_pictures(segment, main, suspects)

    def _main_matching(self) -> Matching:
        """Choose the first task that has a true detection, with keypoints last.

        As a rule that is the boxes, but models such as Mask2Former fill those with zeros.
        """
        candidates = sorted(self.matchings.values(), key=lambda matching: matching.task == "keypoints")
        for matching in candidates:
            if (matching.outcome == 1).any():
                return matching
        return candidates[0]

    def _title(self, matching: Matching, chart: str) -> str:
        return f"{self.dataset}/{self.name.series(matching.task)}/{chart}"

    def _table(self, matching: Matching, chart: str, columns: list[str], rows: list[list[Cell]]) -> Table:
        return Table(iteration=self.iteration, name=self._title(matching, chart), columns=columns, rows=rows)

    def _applied_threshold(self, matching: Matching) -> float:
        """Return the threshold below which the model has dropped its detections, or 0 if that is not known.

        A config has one for each kind of model. One that would drop any of the detections was not applied.
        """
        ranking = matching.overall
        fitting = [each for each in self.test_thresholds if sum(ranking.counts(each)) == len(ranking.scores)]
        return max(fitting, default=0)

    def _threshold_table(self, matching: Matching) -> Table:
        """Make the table of what each `SCORE_THRESH_TEST` would give, over all classes together."""
        applied = self._applied_threshold(matching)
        rows: list[list[Cell]] = []
        for threshold in SCORE_THRESHOLDS:
            is_known = threshold >= applied  # The evaluation has not seen the detections that it dropped.
            cells = _precision_recall_f1(matching.overall, threshold) if is_known else [None] * 3
            rows.append([threshold, *cells])
        return self._table(matching, "thresholds", ["threshold", "precision", "recall", "F1"], rows)

    def _curves(self, matching: Matching) -> PrecisionRecall:
        """Make the precision-recall curves of the commonest classes, and of all classes together."""
        class_names = self.class_names[matching.task]
        shown = commonest_classes(matching.positives, MOST_CURVES)
        rankings = [(class_names[index], matching.rankings[index]) for index in shown]
        if len(class_names) > 1:
            rankings.append(("all classes", matching.overall))
        labels = FreeNames()  # Trackers tell curves apart by their labels.
        curves = [_curve(labels.claim(label), ranking) for label, ranking in rankings if ranking.positives]
        title = self._title(matching, "precision-recall")
        return PrecisionRecall(iteration=self.iteration, name=title, curves=curves)

    def _save_matches(self, segment: SegmentWriter, matching: Matching) -> None:
        task = self.name.series(matching.task)
        class_names = self.class_names[matching.task]
        kept = to_matches(matching, self.dataset, task, self.iteration, segment.number or 0, class_names)
        files = [redactor.text(self.files.name(image)) for image in matching.images]
        with segment.dropping("matches that the disk refused"):
            matches.keep(self.folder, replace(kept, files=files))

    def _record_errors(self, segment: SegmentWriter, matching: Matching) -> None:
        """Record the error kinds as a table, and as scalars unless this iteration has those already."""
        kinds = error_kinds(matching)
        table = self._table(matching, "errors", ["error", "count", "dAP"], [list(kind) for kind in kinds])
        segment.append(table)

        series = {f"{table.name}/dAP/{kind.name}": kind.gain for kind in kinds if kind.gain is not None}
        series |= {f"{table.name}/count/{kind.name}": float(kind.number) for kind in kinds}
        if series.keys().isdisjoint(self.recorded_series):
            segment.append(Scalars(iteration=self.iteration, values=series))

    def _suspect_table(self, matching: Matching, suspects: Sequence[Suspect]) -> Table:
        class_names = self.class_names[matching.task]
        detections = matching.detections
        rows: list[list[Cell]] = []
        for suspect in suspects:
            if suspect.object is None:
                label = None
                box = detections.box[suspect.detection]
            else:
                label = class_names[matching.objects.label[suspect.object]]
                box = matching.objects.box[suspect.object]
            file = self.files.name(matching.images[detections.image[suspect.detection]])
            predicted = class_names[detections.label[suspect.detection]]
            score = float(detections.score[suspect.detection])
            rows.append([file, suspect.reason, label, predicted, score, *map(round, box.tolist())])
        columns = ["file", "reason", "label", "predicted", "score", "x", "y", "width", "height"]
        return self._table(matching, "suspect labels", columns, rows)

    def _confusion_matrix(self, matching: Matching) -> Confusion:
        title = self._title(matching, "confusion matrix")
        counts = _confusion_counts(matching)
        class_names = self.class_names[matching.task]
        return confusion_matrix(title, self.iteration, class_names, counts, matching.score_threshold)

    def _add_pictures(self, segment: SegmentWriter, main: Matching, suspects: Sequence[Suspect]) -> None:
        alike = {task: each for task, each in self.matchings.items() if each.images == main.images}
        gallery = Gallery(main, alike, self.class_names[main.task], self.limbs[main.task], self.files)
        for kind, number, draw in gallery.pictures(suspects):
            title = f"{self.dataset}/{kind}{self.name.suffix}/{number}"
            segment.add_image(title, self.iteration, draw, PICTURE_BYTES)


def to_matches(
    matching: Matching, dataset: str, task: str, iteration: int, segment: int, class_names: Sequence[str]
) -> Matches:
    """Convert a matching to the `Matches` that a run keeps on disk for `compare`."""
    objects = matching.objects
    detections = matching.detections
    order = matching.by_class
    return Matches(
        dataset=dataset,
        task=task,
        iteration=iteration,
        segment=segment,
        AP=float(matching.precision[:, matching.positives > 0].mean()),
        labels=_digest_of_labels(matching, class_names),
        classes=list(class_names),
        images=matching.images,
        thresholds=matching.thresholds,
        recall_points=matching.recall_points,
        object_image=objects.image[~objects.ignored],
        object_class=objects.label[~objects.ignored],
        detection_image=detections.image[order].astype(np.min_scalar_type(len(matching.images))),
        detection_class=detections.label[order].astype(np.min_scalar_type(len(class_names))),
        detection_score=detections.score[order].astype(np.float32),
        outcome=np.array([matching.match(threshold)[1][order] for threshold in matching.thresholds]),
    )


def _digest_of_labels(matching: Matching, class_names: Sequence[str]) -> str:
    """Hash the image ids, the class names and the objects. The objects' order in the file does not matter."""
    objects = matching.objects
    fields = [objects.image, objects.label, objects.ignored, objects.area.round()]
    if objects.box is not None:
        fields.extend(objects.box.round(2).T)
    table = np.array(fields, "<f8")  # (8, G), or (4, G) for rotated boxes.
    digest = hashlib.sha256(json.dumps([matching.images, list(class_names)]).encode())
    digest.update(table[:, np.lexsort(table)].tobytes())
    return digest.hexdigest()


def class_table(name: str, iteration: int, matching: Matching, class_names: Sequence[str]) -> Table:
    """Make the per-class table. A class with no object that counts has None for every score."""
    # Each of these is empty if the evaluator lacks that IoU threshold.
    at_50 = np.flatnonzero(np.isclose(matching.thresholds, 0.5))
    at_75 = np.flatnonzero(np.isclose(matching.thresholds, 0.75))
    rows: list[list[Cell]] = []
    for label, ranking, aps in zip(class_names, matching.rankings, matching.precision.T, strict=True):
        scores: list[Cell] = [None] * 6
        if ranking.positives:
            ap50 = float(aps[at_50[0]]) if len(at_50) else None  # `aps` is (T,).
            ap75 = float(aps[at_75[0]]) if len(at_75) else None
            recall = 100 * int(ranking.is_true.sum()) / ranking.positives
            scores = [float(aps.mean()), ap50, ap75, recall, *ranking.best_f1()]
        rows.append([label, ranking.positives, *scores])
    columns = ["class", "instances", "AP", "AP50", "AP75", "recall", "best_f1", "threshold"]
    return Table(iteration=iteration, name=name, columns=columns, rows=rows)


def _test_thresholds(parameters: Mapping[str, Any]) -> list[float]:
    """Return a config's values of `SCORE_THRESH_TEST`, or of `test_score_thresh` in a LazyConfig."""
    keys = [key for key in parameters if key.endswith(("SCORE_THRESH_TEST", "test_score_thresh"))]
    return [parameters[key] for key in keys if isinstance(parameters[key], float)]


def _precision_recall_f1(ranking: Ranking, threshold: float) -> Sequence[Cell]:
    """Return precision and recall in percent, and F1 from 0 to 1. What is not defined is None."""
    true, false = map(int, ranking.counts(threshold))
    kept = true + false
    precision = 100 * true / kept if kept else None
    if not ranking.positives:
        return [precision, None, None]
    return [precision, 100 * true / ranking.positives, 2 * true / (kept + ranking.positives)]


def _curve(label: str, ranking: Ranking) -> Curve:
    true, false = ranking.counts(_CURVE_THRESHOLDS)
    return Curve(
        label=label,
        positives=ranking.positives,
        thresholds=_CURVE_THRESHOLDS,
        tp=true.tolist(),
        fp=false.tolist(),
    )


def _confusion_counts(matching: Matching) -> Any:
    """Return (C + 1, C + 1): the counts by true and predicted class, with the background last.

    A false detection on a missed object of another class counts as a mix-up of the two classes.
    """
    detections = matching.detections
    objects = matching.objects
    pairs = matching.overlaps
    pairs = pairs[(pairs.iou >= IOU) & matching.is_false[pairs.detection] & matching.is_missed[pairs.object]]
    pairs = pairs[detections.label[pairs.detection] != objects.label[pairs.object]]
    mistaken_object = pairs.match_greedily(len(detections))  # (D,)
    # For each shown detection, the object that it lies on, or -1.
    target = np.where(matching.is_false, mistaken_object, matching.matched_object)[matching.is_shown]
    is_undetected = matching.is_missed.copy()  # (G,)
    is_undetected[target[target >= 0]] = False

    background = len(matching.categories)
    true_class = np.append(objects.label, background)[target]  # A target of -1 picks the background.
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (true_class, detections.label[matching.is_shown]), 1)
    np.add.at(counts, (objects.label[is_undetected], background), 1)
    return counts
