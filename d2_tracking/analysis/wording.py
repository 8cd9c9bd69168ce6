"""Putting a comparison into words.

A difference gets a verdict, which claims no more than its interval has shown. The legend and the notes say
what the columns mean, what the comparison leaves out, and what it cannot tell.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from ..journal.meanings import DIGEST_LENGTH
from ..util import listing
from .compared_runs import ComparedRun
from .comparison_data import ComparisonData
from .differences import Difference, ImageChange, Side
from .intervals import FEWEST_IMAGES, Change
from .measurements import Measurement, Score

_MOST_CLASSES = 5  # That are named as having moved most.
_MOST_IMAGES = 3  # That are named in a line.


def heading(difference: Difference) -> str:
    """Return a line such as "lr0.005 minus lr0.02, val/bbox AP: -2.64 (-4.40 to -1.15)"."""
    evaluation = difference.evaluation
    what = f"{evaluation.title} {evaluation.metric}"
    if evaluation.explanation:
        what += f" ({evaluation.explanation})"
    change = _format_change(difference.change)
    return f"{difference.other.name} minus {difference.baseline.name}, {what}: {change}"


def details(difference: Difference) -> Iterator[str]:
    """Yield the lines below a heading: the verdict, the groups' means, and the classes that moved most."""
    yield verdict(difference)
    if difference.is_of_groups:
        for side in (difference.other, difference.baseline):
            labels = listing(score.run.label for score in side.scores)
            text = f"{side.name}: {fmean(side.values()):.2f}, the mean of {labels}"
            if side.absent:
                text += f". Without this evaluation at the same iteration: {listing(side.absent)}"
            yield text
    moved = [
        f"{name} {_format_change(change)}" for name, change in difference.per_class.items() if change.value
    ]
    if moved:
        yield f"Moved most: {', '.join(moved[:_MOST_CLASSES])}"


def image_lines(difference: Difference) -> Iterator[str]:
    """Yield a line on the images with the most added mistakes, and one on those with the most removed."""
    more = [image for image in difference.images if image.change > 0]
    fewer = [image for image in reversed(difference.images) if image.change < 0]
    for title, images in (("More", more), ("Fewer", fewer)):
        if images:
            yield f"{title} mistakes on: {', '.join(map(_format_image, images[:_MOST_IMAGES]))}"


def _format_image(image: ImageChange) -> str:
    """Return a text such as "7.jpg (missed 1 to 4, false 0 to 2)"."""
    return f"{image.file} (missed {from_to(image.missed)}, false {from_to(image.false)})"


def from_to(counts: list[float]) -> str:
    """Return the baseline's count and the other side's, as "1 to 4"."""
    return " to ".join(f"{round(count, 1):g}" for count in counts)


def verdict(difference: Difference) -> str:
    """Say what the difference shows. Only of groups may that be "better" or "worse"."""
    text = _finding(difference)
    if difference.is_of_groups and difference.change.low is not None and not difference.num_images:
        text += f" The choice of test images is not covered: {difference.why_not_resampled}."
    return text


def _finding(difference: Difference) -> str:
    change = difference.change
    baseline = difference.baseline
    other = difference.other
    if change.value > 0:
        flattery = _flattery(other)
    elif change.value < 0:
        flattery = _flattery(baseline)
    else:
        flattery = ""
    if change.low is None or change.high is None:
        reason = difference.why_not_resampled
        if difference.is_of_groups and math.isfinite(change.value):
            reason = "within each group, all seeds have the same score"
        return f"There is no interval: {reason}. {flattery}".rstrip()
    if flattery:
        return flattery

    is_shown = change.low > 0 or change.high < 0
    images = f"these {difference.num_images:,} test images"
    if not difference.is_of_groups:
        if not is_shown:
            both = f"the checkpoints of {other.name} and {baseline.name}"
            return f"{images.capitalize()} cannot tell {both} apart."
        direction = "higher" if change.value > 0 else "lower"
        return (
            f"The checkpoint of {other.name} scores {direction} than that of {baseline.name} on {images}, "
            "by more than the choice of images explains."
        )
    early = [score for score in difference.scores if not (score.is_of_final_weights or score.selection)]
    if early and len({score.iteration for score in difference.scores}) > 1:
        return (
            f"{early[0].run.label} has this result only up to iteration {early[0].iteration:,}, "
            "and trained on. That supports no claim about its training."
        )
    chance = f"the seeds and the choice of {images}" if difference.num_images else "the seeds"
    if not is_shown:
        return f"No difference is shown between {other.name} and {baseline.name}: {chance} could explain it."
    direction = "better" if change.value > 0 else "worse"
    where = "" if difference.num_images else " on these test images"
    if early:
        where += f" at iteration {early[0].iteration:,}"
    return f"{other.name} is {direction} than {baseline.name}{where}, by more than {chance} explain."


def _flattery(leader: Side) -> str:
    """Return why the side with the higher score may not be called ahead, or "" if it may."""
    for score in leader.scores:
        if score.selection:
            return (
                f"{score.run.label} {score.selection.how} on these same images, which flatters it. "
                f"That supports no claim that {leader.name} is ahead."
            )
    return ""


def _format_change(change: Change) -> str:
    """Return a text such as "+1.20 (-0.31 to +2.75)"."""
    if not math.isfinite(change.value):
        return "not defined"
    if change.low is None:
        return f"{change.value:+.2f}"
    return f"{change.value:+.2f} ({change.low:+.2f} to {change.high:+.2f})"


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
