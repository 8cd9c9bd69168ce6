"""The rules that live runs, imported runs and the trackers share. Each is written here once.

They say, in this order: what a series' name means, which series is the headline, which iterations are of
the same weights, what a resume abandons, which values are the same, and which name is free next. A series
is all the points of one scalar. A headline is the metric by which a task is usually judged: AP, mIoU or PQ.
"""

import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from .records import Dataset, Entry, IterationRecord, Record, Scalars
from .segment import Segment

Values = dict[str, float]  # By series, at one iteration.
Point = tuple[int, float]  # An iteration and its value.
Points = list[Point]

THROUGHPUT = "throughput/images_per_second"
VALIDATION = "validation/"  # Begins the names of the validation loss's series.
HEADLINE_ENDINGS = ("/AP", "/mIoU", "/PQ")

# A result for one class, such as `bbox/AP-cat`. The class may be called anything, and so may a data set:
# `AP-10K/keypoints/AP` and `validation/AP-10K/total_loss` are of all classes.
PER_CLASS_SERIES = re.compile(
    r"(?!validation/)(?:(?P<task>.*?)/|(?!.*/))(?P<metric>A[PR]\d*|IoU|BoundaryIoU|ACC|min\(IoU, B-Iou\))-.+",
    re.DOTALL,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOSS_WORDS = {"loss", "losses", "valloss", "validloss"}
_FACTOR_WORDS = {"scale", "weight", "weights"}  # `loss_scale` multiplies a loss, and is not a loss itself.
_MAX_CHECKPOINT_METRICS = 100

# On a GPU, sums come in another order each time, so two evaluations of the same weights differ a little.
_ROUNDING = 5e-4  # As a share of the result. At an AP of 40, that is 0.02.
_ROUNDING_OF_PARTS = 2e-2  # Results such as APs and a rare class's AP rest on few detections.
_LOGGED_DIGITS = 1e-3  # An imported result may have only three decimals.

_NUMBER = re.compile(r"_([2-9]|[1-9]\d+)$")
# Matches a `_target_` up to its last module. The group ends after the top-level package.
_INNER_MODULES = re.compile(r"(\b_target_['\"]?: ['\"]\w+\.)(?:[a-z_]\w*\.)+")
# What differs from process to process in the name of a function: the random package into which LazyConfig
# loads a file, the script's module in a spawned rank, and an address.
_OF_ONE_PROCESS = re.compile(r"(?<=\._cfg_loader)[0-9a-f]{4}|(?<=\b__)mp_(?=main__\.)| at 0x[0-9a-f]+(?=>)")


def is_per_class(series: str) -> bool:
    """Return whether a series is an evaluation's result for one class."""
    return PER_CLASS_SERIES.fullmatch(series) is not None


def is_loss(series: str) -> bool:
    """Return whether a series is a loss: the word "loss" is in the last two parts of its name.

    `loss_cls`, `FocalLoss` and `train_loss/box` are losses. `blossom`, `loss_scale`, `bbox/AP-hair loss`
    and `hair_loss_val/bbox/AP` are not.
    """
    ending = " ".join(series.split("/")[-2:])
    words = {word.lower() for word in _WORD.findall(ending)}
    return bool(words & _LOSS_WORDS) and not words & _FACTOR_WORDS and not is_per_class(series)


def is_training_loss(series: str) -> bool:
    """Return whether a series is a loss other than the validation loss that we compute."""
    return is_loss(series) and not series.startswith(VALIDATION)


def main_loss(series: Iterable[str]) -> str | None:
    """Return the name of the total training loss, or else of the first loss. None if there is no loss."""
    losses = list(filter(is_training_loss, series))
    totals = [name for name in losses if "total" in name]
    for name in ("total_loss", "loss", *totals, *losses):
        if name in losses:
            return name
    return None


def is_validation_total(series: str) -> bool:
    """Return whether a series is the sum of a model's validation losses on one data set."""
    return series.startswith(VALIDATION) and series.endswith("/total_loss")


def is_headline(series: str) -> bool:
    """Return whether a series is a task's AP, mIoU or PQ."""
    return series.endswith(HEADLINE_ENDINGS)


def evaluated_tasks(series: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of the evaluation results among these series, such as "bbox/" and "test/segm/".

    A task is recognised by its headline. `box_proposals` has none, so recalls such as `AR@100` count too.
    """
    return tuple({name.rpartition("/")[0] + "/" for name in series if is_headline(name) or "/AR@" in name})


def as_series(records: Iterable[Scalars], names: Set[str] | None = None) -> dict[str, Points]:
    """Group scalars into series sorted by iteration: those in `names`, or all if that is None.

    Of two points with the same name and iteration, the later one stands.
    """
    series: dict[str, dict[int, float]] = {}
    for record in records:
        for name, value in record.values.items():
            if names is None or name in names:
                series.setdefault(name, {})[record.iteration] = value
    return {name: sorted(points.items()) for name, points in series.items()}


def finite(points: Points) -> Points:
    return [point for point in points if math.isfinite(point[1])]


def best(points: Points, is_loss: bool = False) -> Point | None:
    """Return the earliest point with the highest finite value (for a loss, the lowest), or None."""
    choose = min if is_loss else max
    return choose(finite(points), key=lambda point: point[1], default=None)


def is_stuck(values: Iterable[float]) -> bool:
    """Return whether a score has only ever been 0 or NaN, as the box AP of a model that predicts no boxes."""
    return not any(value and math.isfinite(value) for value in values)


def headlines_of(series: Mapping[str, Points], test_sets: Sequence[str] = ()) -> list[str]:
    """Return the names of the AP, mIoU and PQ series in their order, but with those that are stuck last.

    The order of `test_sets` comes before that of the series, which `metrics.json` sorts by the alphabet.
    """

    def place(name: str) -> tuple[bool, int]:
        own_sets = (index for index, each in enumerate(test_sets) if name.startswith(f"{each}/"))
        return is_stuck(value for _, value in series[name]), next(own_sets, len(test_sets))

    return sorted(filter(is_headline, series), key=place)


def headline_in(results: Values) -> str | None:
    """Return the name of the headline among one evaluation's results, or None."""
    series = {name: [(0, value)] for name, value in results.items()}
    return next(iter(headlines_of(series)), None)


def best_and_last(name: str, points: Points) -> Values:
    """Return the summary's entries for a headline series, or none if it has no finite value."""
    top = best(points)
    if top is None:
        return {}
    iteration, value = top
    _, last = finite(points)[-1]
    return {f"{name}_best": value, f"{name}_best_iteration": iteration, f"{name}_last": last}


def checkpoint_metrics(results: Values) -> Values:
    """Return the results that describe a checkpoint: those that are finite and not of a single class.

    If there are too many, the headlines are among those that stay.
    """
    overall = [name for name, value in results.items() if math.isfinite(value) and not is_per_class(name)]
    overall.sort(key=is_headline, reverse=True)
    return {name: results[name] for name in overall[:_MAX_CHECKPOINT_METRICS]}


def iterations_of_weights(iteration: int, is_final: bool) -> range:
    """Return the iterations at which the weights of a step may have been evaluated.

    `EvalHook` stamps a training's final evaluation with the iteration after the last step.
    """
    return range(iteration, iteration + 1 + is_final)


def iterations_of_same_weights(iteration: int, ends: Container[int | None]) -> list[int]:
    """Return an iteration, and the other one of its weights if they are a training's final ones.

    `ends` has the `max_iter` of each of the run's trainings.
    """
    if iteration + 1 in ends:
        return [iteration, iteration + 1]
    if iteration in ends:
        return [iteration, iteration - 1]
    return [iteration]


def iteration_for(results: Values, own: int, earlier: Mapping[int, Values]) -> int:
    """Return the iteration at which results belong: that of an evaluation which they repeat, or their `own`.

    `earlier` has what a run holds for the same weights, by iteration.
    """
    for iteration, recorded in earlier.items():
        if not recorded.keys().isdisjoint(results):
            return iteration
    return own


def rewind_at(start: int, finished_at: Container[int | None]) -> int:
    """Return the first iteration of a run's history that a training which begins at `start` abandons.

    `finished_at` has the `max_iter` of each earlier training that ran to its end. The final evaluation of
    such a training is recorded at `max_iter`, where a longer training resumes. That evaluation is kept,
    since it is of the weights that are resumed.
    """
    return iterations_of_weights(start - 1, start in finished_at).stop


def abandoned_from(segments: Sequence[Segment]) -> dict[int, float]:
    """Return, for each segment's number, the first iteration that a later resume has abandoned."""
    found = {}
    first_abandoned = math.inf
    for segment in reversed(segments):
        found[segment.number] = first_abandoned
        if segment.start.rewind is not None:
            first_abandoned = min(first_abandoned, segment.start.rewind)
    return found


def is_abandoned(entry: Entry, abandoned_from: dict[int, float]) -> bool:
    """Return whether a later resume has abandoned a record. The log and the config are never abandoned."""
    if not isinstance(entry.record, IterationRecord):
        return False
    return entry.record.iteration >= abandoned_from.get(entry.segment, math.inf)


def kept_records(segments: Sequence[Segment], *kinds: str) -> Iterator[Record]:
    """Yield the segments' records of these kinds, or of all, that no resume among them has abandoned."""
    first_abandoned = abandoned_from(segments)
    for segment in segments:
        for entry in segment.entries(*kinds):
            if not is_abandoned(entry, first_abandoned):
                yield entry.record


def is_same_result(one: float, other: float) -> bool:
    """Return whether two values are equal, or both NaN."""
    return one == other or (math.isnan(one) and math.isnan(other))


def contradicts(values: Values, recorded: Values) -> bool:
    """Return whether any of `values` differs from the recorded one of its name by more than a GPU's rounding.

    The parts of a headline, such as "bbox/AP50" and "bbox/AP-cat" for "bbox/AP", may differ by more than it.
    """
    tasks = evaluated_tasks(values)
    for name in values.keys() & recorded.keys():
        share = _ROUNDING
        amount = 0.0
        if name.startswith(tasks):
            share = _ROUNDING if is_headline(name) else _ROUNDING_OF_PARTS
            amount = _LOGGED_DIGITS
        is_close = math.isclose(values[name], recorded[name], rel_tol=share, abs_tol=amount)
        if not (is_close or is_same_result(values[name], recorded[name])):
            return True
    return False


def is_same_value(key: str, one: Any, other: Any) -> bool:
    """Return whether two values of a config's key are equal, however each spells the functions in it.

    Older runs name the module that defines a `_target_`, and newer ones the package that exports it.
    """

    def spelling(value: Any) -> str:
        text = _OF_ONE_PROCESS.sub("", repr({key: value}))
        return _INNER_MODULES.sub(r"\1", text)

    return one == other or spelling(one) == spelling(other)


def evaluation_suffixes() -> Iterator[str]:
    """Yield the suffixes that tell several evaluations of one task apart: `bbox`, `bbox_2`, `bbox_3`."""
    yield ""
    for number in itertools.count(2):
        yield f"_{number}"


def stem_of(series: str) -> str:
    """Return the part of a series that takes a number: "bbox" for "bbox/AP", and all of "accuracy".

    A class may have a slash in its name, so the stem of its result ends before the metric.
    """
    per_class = PER_CLASS_SERIES.fullmatch(series)
    if per_class and per_class["task"]:
        return per_class["task"]
    return series.rpartition("/")[0] or series


def by_stem(values: Values) -> dict[str, Values]:
    """Group values by the stems of their series. Each group is numbered as a whole."""
    groups: dict[str, Values] = {}
    for series, value in values.items():
        groups.setdefault(stem_of(series), {})[series] = value
    return groups


def with_number(values: Values, stem: str, number: str) -> Values:
    """Return values, in their order, with a number such as "_2" added to each series of this stem."""
    renamed = {}
    for series, value in values.items():
        if number and stem_of(series) == stem:
            series = stem + number + series.removeprefix(stem)
        renamed[series] = value
    return renamed


def number_of(name: str) -> str:
    """Return the ending of a name that may be one of `evaluation_suffixes`, or "" if it has none."""
    found = _NUMBER.search(name)
    return found[0] if found else ""


class FreeNames:
    """Gives out each name once. A repeat of `NAME` gets `NAME (2)`, then `NAME (3)`, and so on."""

    def __init__(self) -> None:
        self._last_number: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """Return `name`, or its next numbered form if it is taken, and mark the result as taken."""
        free = name
        while free in self._last_number:
            self._last_number[name] += 1
            free = f"{name} ({self._last_number[name]})"
        self._last_number[free] = 1
        return free


def datasets_by_name(records: Iterable[Dataset]) -> dict[str, Dataset]:
    """Return a run's data sets. A name keeps its first labels, and other labels under it are `NAME (2)`."""
    versions: dict[tuple[str, str], Dataset] = {}
    for dataset in records:
        versions.setdefault((dataset.name, dataset.digest), dataset)
    names = FreeNames()
    return {names.claim(dataset.name): dataset for dataset in versions.values()}
