"""A matching as journal records."""

from collections import Counter
from collections.abc import Mapping

from ..journal.records import Cell, Confusion, Curve, PrecisionRecall, Table
from .matching import Matching, Ranking

MOST_CURVES = 20
WIDEST_MATRIX = 100
_THRESHOLDS = [step / 100 for step in range(101)]
_COLUMNS = ["class", "instances", "AP", "AP50", "AP75", "recall", "best_f1", "threshold"]


def per_class(name: str, iteration: int, matching: Matching, names: Mapping[int, str]) -> Table:
    rows: list[list[Cell]] = []
    for category, ranking in matching.rankings.items():
        scores = matching.scores.get(category)
        values: list[Cell] = [*scores, *ranking.best_f1()] if scores else [None] * 6
        rows.append([names[category], ranking.positives, *values])
    return Table(iteration=iteration, name=name, columns=list(_COLUMNS), rows=rows)


def curves(name: str, iteration: int, matching: Matching, names: Mapping[int, str]) -> PrecisionRecall:
    shown = [(names[each], matching.rankings[each]) for each in matching.commonest(MOST_CURVES)]
    if len(matching.categories) > 1:
        shown.append(("all classes", matching.overall))
    seen: Counter[str] = Counter()
    result = []
    for label, ranking in shown:
        if ranking.positives:
            seen[label] += 1  # Trackers tell curves apart by their labels.
            result.append(_curve(label if seen[label] == 1 else f"{label} ({seen[label]})", ranking))
    return PrecisionRecall(iteration=iteration, name=name, curves=result)


def confusion(name: str, iteration: int, matching: Matching, names: Mapping[int, str]) -> Confusion:
    shown = matching.commonest(WIDEST_MATRIX)
    labels = [names[category] for category in shown]
    if others := len(matching.categories) - len(shown):
        labels.append(f"{others} other classes" if others > 1 else "1 other class")
    places: dict[int | None, int] = {category: place for place, category in enumerate(shown)}
    places[None] = len(labels)
    labels.append("background")
    counts = [[0] * len(labels) for _ in labels]
    for outcome in matching.outcomes.values():
        for true, predicted in outcome.confusions():
            counts[places.get(true, len(shown))][places.get(predicted, len(shown))] += 1
    return Confusion(
        iteration=iteration, name=name, labels=labels, counts=counts, threshold=matching.threshold
    )


def _curve(label: str, ranking: Ranking) -> Curve:
    true, false = ranking.counts(_THRESHOLDS)
    return Curve(
        label=label, positives=ranking.positives, thresholds=_THRESHOLDS, tp=true.tolist(), fp=false.tolist()
    )
