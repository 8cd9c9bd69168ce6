"""The sentences around a comparison: what its columns mean, what it leaves out, and what it cannot tell."""

from collections.abc import Iterator, Sequence

from ..journal.meanings import DIGEST_LENGTH
from ..util import listing
from .compared_runs import ComparedRun
from .comparison_data import ComparisonData
from .differences import Difference
from .intervals import FEWEST_IMAGES
from .measurements import Measurement, Score


def meaning_of(score: Score, measurement: Measurement) -> str:
    """Return what a measurement's heading does not say about one of its scores. That may be nothing."""
    evaluation = score.evaluation
    parts = []
    if evaluation.series != measurement.heading:
        parts.append(f"recorded as {evaluation.series}")
        if evaluation.dataset:
            parts.append(f"on {evaluation.dataset}")
        if score.labels:
            parts.append(f"labels {score.labels[:DIGEST_LENGTH]}")
    if evaluation.explanation:
        parts.append(evaluation.explanation)
    return "; ".join(parts)


def legend(comparison: ComparisonData) -> list[str]:
    """Return the sentences that explain the table's columns, where a heading does not say all."""
    sentences = []
    if comparison.sorting:
        series = comparison.sorting.series
        sentences.append(f"Sorted by {series}. The baseline is {comparison.baseline.label}.")
    for measurement in comparison.measurements:
        labels_by_meaning: dict[str, list[str]] = {}
        for run, score in measurement.scores.items():
            labels_by_meaning.setdefault(meaning_of(score, measurement), []).append(run.label)
        for meaning, labels in labels_by_meaning.items():
            if meaning:
                sentences.append(f"{measurement.heading} of {listing(labels)}: {meaning}.")
    return sentences


def notes(comparison: ComparisonData, shown: Sequence[Difference]) -> list[str]:
    """Return the sentences that follow the differences in `shown`."""
    return [*_omissions(comparison), *_on_groups(comparison), *_caveats(shown)]


def _omissions(comparison: ComparisonData) -> Iterator[str]:
    first = comparison.baseline
    others = [run for run in comparison.compared_runs if run is not first]
    if not others:
        yield "There is only this run. Give a second one to compare it with."
    elif not first.overview.headlines:
        yield f"The baseline, {first.label}, has no evaluation to compare the others with."
    else:
        explained = set()
        for measurement in comparison.measurements:
            runs = _on_other_labels(comparison, measurement)
            explained.update(runs)
            if runs:
                what = f"{measurement.heading} of {listing(run.label for run in runs)}"
                yield f"{what} is on other labels than {first.label} was tested on, so it is not subtracted."
        unrelated = [
            run for run in others if run not in explained and not comparison.shared_measurements(run)
        ]
        if unrelated:
            names = ", ".join(run.label for run in unrelated)
            yield f"Not evaluated with any data set, task and settings that {first.label} was: {names}."
    without_config = [run.label for run in comparison.compared_runs if not run.overview.config]
    if without_config:
        yield f"Recorded without a config: {', '.join(without_config)}."
    if comparison.untracked:
        yield f"Left out until `d2-tracking import` makes their runs: {', '.join(comparison.untracked)}."


def _on_other_labels(comparison: ComparisonData, measurement: Measurement) -> list[ComparedRun]:
    """Return the runs whose score is on a data set that the baseline was tested on only with other labels."""
    first = comparison.baseline
    if first in measurement.scores:
        return []
    own = [each.scores[first] for each in comparison.measurements if first in each.scores]
    runs = []
    for run, score in measurement.scores.items():
        answers = {score.has_labels_of(each) for each in own if score.has_dataset_of(each)}
        if False in answers and True not in answers:
            runs.append(run)
    return runs


def _on_groups(comparison: ComparisonData) -> Iterator[str]:
    for group in comparison.group_differences:
        what = listing(group.differences_from(comparison.all_groups[0]))
        yield f"Group {group.number} differs from Group 1 in {what}."
    left_out = []
    apart = []
    for group in comparison.all_groups:
        if len(group.recipes) > 1:
            left_out += [f"{run.label} ({reason})" for run, reason in group.left_out.items()]
        if group.namesake and group not in comparison.group_differences:
            what = listing(group.differences_from(group.namesake))
            apart.append(f"{group.recipes[0].run.label} from {group.namesake.recipes[0].run.label} in {what}")
    if left_out:
        yield f"Not counted as a seed: {listing(left_out)}."
    if apart:
        yield f"These have the same config, but are not one group, since they differ: {listing(apart)}."


def _caveats(shown: Sequence[Difference]) -> Iterator[str]:
    changes = [change for each in shown for change in (each.change, *each.per_class.values())]
    num_intervals = sum(change.low is not None for change in changes)
    if num_intervals:
        yield "The ranges in brackets are 95 % intervals."
    if num_intervals > 1:
        yield "Where nothing differs, up to about one in twenty of them still excludes 0."
    resampled = [each for each in shown if each.num_images]
    if any(change.low is None and change.value for each in resampled for change in each.per_class.values()):
        yield f"A class that is in fewer than {FEWEST_IMAGES} test images has no interval."
    if any(each.images for each in shown):
        yield "An image's mistakes are counted at IoU 0.5, and at each run's best score threshold."
    if not all(each.is_of_groups for each in shown):
        yield (
            "A difference between two runs is one between two checkpoints. To tell an effect of the settings "
            "from that of the seed, compare two or more seeds of each config."
        )
