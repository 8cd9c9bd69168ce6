"""A matching as journal records. `names` are those of its classes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...journal.records import Cell, Confusion, Curve, PrecisionRecall, Table
from .. import matrix
from .errors import ErrorKind
from .files import ImageFiles
from .matching import IOU, Matching, Ranking
from .suspects import Suspect

MOST_CURVES = 20
_THRESHOLDS = [step / 100 for step in range(101)]


def per_class(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> Table:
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


def curves(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> PrecisionRecall:
    shown = [(names[at], matching.rankings[at]) for at in matrix.commonest(matching.positives, MOST_CURVES)]
    if len(names) > 1:
        shown.append(("all classes", matching.overall))
    seen: Counter[str] = Counter()
    result = []
    for label, ranking in shown:
        if ranking.positives:
            seen[label] += 1  # Trackers tell curves apart by their labels.
            result.append(_curve(label if seen[label] == 1 else f"{label} ({seen[label]})", ranking))
    return PrecisionRecall(iteration=iteration, name=name, curves=result)


def confusion(name: str, iteration: int, matching: Matching, names: Sequence[str]) -> Confusion:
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
    return matrix.confusion(name, iteration, names, counts, matching.threshold)


def errors(name: str, iteration: int, kinds: Sequence[ErrorKind]) -> Table:
    rows: list[list[Cell]] = [list(kind) for kind in kinds]
    return Table(iteration=iteration, name=name, columns=["error", "count", "dAP"], rows=rows)


def error_series(name: str, kinds: Sequence[ErrorKind]) -> dict[str, float]:
    gains = {f"{name}/dAP/{kind.name}": kind.gain for kind in kinds if kind.gain is not None}
    return gains | {f"{name}/count/{kind.name}": float(kind.number) for kind in kinds}


def suspect_labels(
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
