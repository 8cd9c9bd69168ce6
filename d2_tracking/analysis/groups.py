"""Finding the trainings that differ only in their seed, and which of them count as a seed of their own."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from pathlib import PurePath
from typing import Any

from ..journal.records import Config, Origin
from ..journal.rules import is_same_value
from .compared_runs import OUTPUT_DIR_KEY, ComparedRun
from .measurements import Measurement, Score

_SEED_KEY = re.compile(r"(.*\.)?seed", re.IGNORECASE)
_INCIDENTAL_KEY = re.compile(
    r"SOLVER\.CHECKPOINT_PERIOD|MODEL\.DEVICE|train\.(checkpointer\..*|log_period|device)"
)
# Options of a script that say where and with which seed it runs, or whose effect the config shows.
_INCIDENTAL_OPTION = re.compile(
    r"--(.*seed|out(put)?([-_]dir)?|(run[-_])?name|config([-_]file)?|dist-url|machine-rank)"
)
_INCIDENTAL_LINE = re.compile(r"seed|output_?dir", re.IGNORECASE)


class Recipe:
    """All that a journal tells of how a run was trained, apart from its seed and its directory."""

    def __init__(self, run: ComparedRun, keys: Sequence[str]) -> None:
        """`keys` are the config keys in which the compared runs may differ."""
        self.run = run
        overview = run.overview
        abandoned_from = overview.folder.abandoned_from()
        trainings = overview.folder.trainings()
        self.trainings = [each for each in trainings if each.start.iteration < abandoned_from[each.number]]
        self.config = overview.config
        self.settings = {key: self.config.get(key) for key in keys}
        self.data = {each.digest for each in overview.datasets.values() if each.split == "train"}

    def has_config_of(self, other: "Recipe") -> bool:
        return not any(_differing_settings(self.settings, other.settings))

    def differences_from(self, other: "Recipe") -> Iterator[str]:
        """Yield the names of what differs, the config's keys first. What is unknown does not differ."""
        yield from _differing_settings(self.settings, other.settings)
        if _are_known_to_differ(self.data, other.data):
            yield "the training data"
        if self._earlier_settings != other._earlier_settings:
            yield "the config before a resume"
        if _are_known_to_differ(self._code, other._code):
            yield "the code"
        if _are_known_to_differ(self._command, other._command):
            yield "the command line"

    @cached_property
    def fixed_seed(self) -> list[int]:
        """The values of the config's seeds. Empty if there is none, or if one is drawn for each run."""
        seeds = [value for key, value in self.config.items() if _SEED_KEY.fullmatch(key)]
        if all(isinstance(seed, int) and seed >= 0 for seed in seeds):
            return seeds
        return []

    @cached_property
    def _earlier_settings(self) -> set[tuple[str, str]]:
        """The keys that a resume has changed, each with the value that it had before."""
        changed = set()
        for segment in self.trainings[:-1]:
            for record in self.run.overview.records(Config, segment):
                for key in _differing_settings(record.parameters, self.config):
                    changed.add((key, repr(record.parameters.get(key))))
        return changed

    @cached_property
    def _origin(self) -> Origin:
        return self.run.overview.folder.origin()

    @cached_property
    def _code(self) -> list[str]:
        """The commit and its changed lines, or the script's lines. Those that set a seed are left out."""
        lines = self._origin.diff.splitlines()
        if self._origin.commit:
            changed = [line for line in lines if line.startswith(("+", "-"))]
            lines = [self._origin.commit, *(line for line in changed if not line.startswith(("+++", "---")))]
        return [line for line in lines if line.strip() and not _INCIDENTAL_LINE.search(line)]

    @cached_property
    def _command(self) -> list[str]:
        """The script's name, and those of its arguments that neither the config shows nor are incidental."""
        if not self._origin.script:
            return []
        script, *arguments = self._origin.command
        words = [part for argument in arguments if argument != "--resume" for part in argument.split("=", 1)]
        output_dir = self.trainings[-1].start.output_dir
        own_names = {PurePath(output_dir).name, *map(str, self.fixed_seed)}
        kept = [PurePath(script).name]
        for previous, word in pairwise(["", *words]):
            if any(each in self.config or _INCIDENTAL_OPTION.fullmatch(each) for each in (previous, word)):
                continue
            if os.path.normpath(os.path.join(self._origin.cwd, word)) == output_dir:
                continue
            if previous.startswith("-") or PurePath(word).name not in own_names:
                kept.append(word)
        return kept


def _are_known_to_differ(one: object, other: object) -> bool:
    return bool(one and other) and one != other


def _is_incidental(key: str) -> bool:
    return any(pattern.fullmatch(key) for pattern in (_SEED_KEY, OUTPUT_DIR_KEY, _INCIDENTAL_KEY))


def _differing_settings(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    for key in one | other:
        if not is_same_value(key, one.get(key), other.get(key)) and not _is_incidental(key):
            yield key


@dataclass(eq=False)
class Group:
    """Trainings of one recipe.

    Attributes:
        recipes: those of all its runs.
        seeds: the recipes that count as a seed each.
        left_out: each of the other runs, with the reason.
        namesake: an earlier group with the same config, which differs in something else.
        number: counts the groups of two or more seeds from 1. It is 0 for any other.
    """

    namesake: "Group | None" = None
    number: int = 0
    recipes: list[Recipe] = field(default_factory=list)
    seeds: list[Recipe] = field(default_factory=list)
    left_out: dict[ComparedRun, str] = field(default_factory=dict)

    def differences_from(self, other: "Group") -> Iterator[str]:
        """Yield the names of what differs between any two of their runs. A name may come repeatedly."""
        for own, theirs in product(self.recipes, other.recipes):
            yield from own.differences_from(theirs)

    def accepts(self, recipe: Recipe) -> bool:
        # What a run does not tell equals anything, so one member cannot speak for all.
        return not any(any(recipe.differences_from(member)) for member in self.recipes)

    def add(self, recipe: Recipe) -> None:
        self.recipes.append(recipe)
        reason = self._why_no_seed(recipe)
        if reason:
            self.left_out[recipe.run] = reason
        else:
            self.seeds.append(recipe)

    def _why_no_seed(self, recipe: Recipe) -> str:
        status = recipe.run.status.status
        if status != "completed":
            return status
        start = recipe.trainings[0].start
        for earlier in self.seeds:
            if start == earlier.trainings[0].start:
                return f"shares its history with {earlier.run.label}"
            if recipe.fixed_seed and recipe.fixed_seed == earlier.fixed_seed:
                return f"has the seed of {earlier.run.label}"
            # As with a copy that was imported, or a script that fixes its seed outside the config.
            if not recipe.fixed_seed and recipe.run.overview.series == earlier.run.overview.series:
                return f"has the very results of {earlier.run.label}"
        if start.iteration > 0:
            return "continues a training that it has no record of"
        return ""

    def scores(self, measurement: Measurement) -> list[Score]:
        """Return the seeds' scores, without those that stand for less training than the others."""
        scores = [measurement.scores[each.run] for each in self.seeds if each.run in measurement.scores]
        # detectron2 stamps the final evaluation one iteration after the checkpoint of the same weights.
        end = max((score.iteration for score in scores), default=0) - 1
        return [score for score in scores if score.iteration >= end or _ends_by_its_rule(score)]


def _ends_by_its_rule(score: Score) -> bool:
    """Return whether a score's iteration is a result of the seed, as that of a best evaluation is."""
    return score.selection is not None or (score.run.is_stopped_early and score.is_of_final_weights)


def groups_of(runs: Sequence[ComparedRun], differing_keys: Iterable[str]) -> list[Group]:
    """Sort the runs that have trained, and have a config, into groups. A group may have a single run."""
    keys = [key for key in differing_keys if not _is_incidental(key)]
    groups: list[Group] = []
    by_numbers: dict[tuple[float, ...], list[Group]] = {}  # Spares a sweep from comparing every pair.
    for run in runs:
        recipe = Recipe(run, keys)
        if not recipe.trainings or not recipe.config:
            continue
        numbers = tuple(value for value in recipe.settings.values() if isinstance(value, int | float))
        candidates = by_numbers.setdefault(numbers, [])
        group = next((each for each in candidates if each.accepts(recipe)), None)
        if group is None:
            namesakes = (each for each in candidates if recipe.has_config_of(each.recipes[0]))
            group = Group(next(namesakes, None))
            candidates.append(group)
            groups.append(group)
        group.add(recipe)
    with_seeds = [group for group in groups if len(group.seeds) > 1]
    for number, group in enumerate(with_seeds, 1):
        group.number = number
    return groups
