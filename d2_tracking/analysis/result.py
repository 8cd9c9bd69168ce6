"""The result of a run: the checkpoint to use, its evaluations, and the lines that end a training's log."""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ..backends import TRACKERS
from ..backends.display import format_iteration, format_number, reason_line, shortened
from ..journal.checkpoints import existing_checkpoints, is_named_best
from ..journal.folder import RunFolder
from ..journal.output_dir import directory_of, name_of, own_runs
from ..journal.overview import Overview, findings_in
from ..journal.progress import urls_of
from ..journal.records import Text
from ..journal.rules import Values, best, is_loss, iterations_of_same_weights, iterations_of_weights
from ..util import printable
from .evaluations import RecordedEvaluation, evaluations_of

_LONGEST_REASON = 300


@dataclass(frozen=True)
class Result:
    """What a run has to hand over. `show`, its page and the end of the log all go by this."""

    run: Overview

    @cached_property
    def evaluations(self) -> list[RecordedEvaluation]:
        """The run's evaluations. The first has the headline metric."""
        return evaluations_of(self.run)

    @cached_property
    def checkpoints(self) -> list[dict[str, Any]]:
        return existing_checkpoints(self.run)

    @cached_property
    def checkpoint(self) -> dict[str, Any] | None:
        """The checkpoint to use: the training's own choice, else the highest-scoring, else the latest."""

        def merit(checkpoint: dict[str, Any]) -> tuple[bool, float, bool]:
            score = checkpoint["metrics"].get(self._headline, -math.inf)
            return self._is_own_choice(checkpoint), score, is_named_best(PurePath(checkpoint["path"]))

        return max(reversed(self.checkpoints), key=merit, default=None)

    def why_this_checkpoint(self) -> str:
        """Return the reason for the choice of the checkpoint, as words that follow its name."""
        assert self.checkpoint
        if len(self.checkpoints) == 1:
            return "the only one on disk"
        if self._is_own_choice(self.checkpoint):
            return "which the training saved as its best"
        if self._headline in self.checkpoint["metrics"]:
            return f"which has the highest {self._headline} of the evaluated ones"
        return "the likeliest, since none has a score"

    def iteration_of_checkpoint(self, evaluation: RecordedEvaluation) -> int | None:
        """Return the iteration at which the checkpoint to use has had this evaluation, or None."""
        evaluated_at = dict(self.run.series[evaluation.series])
        return next((each for each in self._checkpoint_iterations if each in evaluated_at), None)

    def iteration_to_show(self, evaluation: RecordedEvaluation) -> int:
        """Return the iteration of the report to show: the checkpoint's if the run has ended, or the last."""
        iteration = self.iteration_of_checkpoint(evaluation)
        if iteration is None or self.run.folder.run_status().status == "running":
            iteration, _ = self.run.series[evaluation.series][-1]
        return iteration

    def _is_own_choice(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether the training has saved a checkpoint as its best, by whichever metric.

        A resumed job need not have kept a best model. So one from before the latest resume is outdated if a
        checkpoint from after it has no worse result.
        """
        if not is_named_best(PurePath(checkpoint["path"])):
            return False
        start = max((segment.start.iteration for segment in self.run.folder.trainings()[-1:]), default=0)
        if checkpoint["iteration"] > start:
            return True
        later = [each["metrics"] for each in self.checkpoints if each["iteration"] > start]
        return not any(_is_nowhere_worse(metrics, checkpoint["metrics"]) for metrics in later)

    @property
    def _headline(self) -> str:
        return self.evaluations[0].series if self.evaluations else ""

    @cached_property
    def _checkpoint_iterations(self) -> list[int]:
        """The iterations at which the run's series are of the checkpoint's weights.

        They are found by the checkpoint's score, since a resume may have trained its iteration again.
        """
        if self.checkpoint is None or not self._headline:
            return []
        score = self.checkpoint["metrics"].get(self._headline)
        ends = {segment.start.max_iteration for segment in self.run.folder.trainings()}
        for iteration in iterations_of_weights(self.checkpoint["iteration"], is_final=True):
            if (iteration, score) in self.run.series[self._headline]:
                return iterations_of_same_weights(iteration, ends)
        return []


def _is_nowhere_worse(results: Values, others: Values) -> bool:
    """Return whether two checkpoints have results in common, and the first is at least as good in each."""
    gains = []
    for name in results.keys() & others.keys():
        gain = results[name] - others[name]
        gains.append(-gain if is_loss(name) else gain)
    return min(gains, default=-1) >= 0


def describe_checkpoint(run: Overview, checkpoint: dict[str, Any] | None) -> str:
    """Return a text such as "/out/model_final.pth (iteration 599, bbox/AP 42.69)", or "" for None."""
    if checkpoint is None:
        return ""
    details = f"iteration {checkpoint['iteration']:,}"
    for headline in run.headlines[:1]:
        if headline in checkpoint["metrics"]:
            details += f", {headline} {format_number(checkpoint['metrics'][headline])}"
    return f"{checkpoint['path']} ({details})"


def metrics_grid(metrics: dict[str, dict[str, Any]], order: tuple[str, str]) -> list[list[str]]:
    """Return the facts' `metrics` as a table with headings. `order` is that of "best" and "last"."""
    grid = [["", order[0], "at", order[1], "at"]]
    for name, values in metrics.items():
        row = [name]
        for which in order:
            row += [format_number(values[which]), format_iteration(values[f"{which}_iteration"])]
        grid.append(row)
    return grid


def closing_lines(folder: RunFolder) -> list[str]:
    """Return the lines that end a training's log: how it ended, what it gave, and where to see more."""
    if not folder.segments():
        return [f"Run {folder.id} has ended, and has been moved or deleted from {folder.path.parent}."]
    run = Overview(folder)
    result = Result(run)
    run_status = folder.run_status()
    ending = f"Run {name_of(folder)}: {run_status.status}"
    if run_status.reason:
        ending += f" ({shortened(reason_line(run_status.reason), _LONGEST_REASON)})"
    facts = {
        "Score": _describe_score(result),
        "Checkpoint": describe_checkpoint(run, result.checkpoint) or "none",
        "Findings": str(len(findings_in(run.records(Text))) or "none"),
        **{TRACKERS[tracker].label: url for tracker, url in urls_of(folder).items()},
        "See more": show_command(folder),
    }
    lines = [ending, *(f"  {title + ':':<13}{fact}" for title, fact in facts.items())]
    return list(map(printable, lines))


def show_command(folder: RunFolder) -> str:
    """Return the shell command that shows a run. It stays right when the directory gains other runs."""
    directory = directory_of(folder)
    if folder.id not in {run.id for run in own_runs(directory)}:  # The output directory may be remote.
        directory = folder.path.parent
    return f"d2-tracking show {shlex.quote(str(directory))} --run {folder.id}"


def _describe_score(result: Result) -> str:
    """Return the headline's best and last value, as "bbox/AP, best 31 at 199, last 29.5 at 399"."""
    if not result.evaluations:
        return "none"
    evaluation = result.evaluations[0]
    points = result.run.series[evaluation.series]
    text = evaluation.series
    if evaluation.explanation:
        text += f" ({evaluation.explanation})"
    for which, point in (("best", best(points)), ("last", points[-1])):
        if point:
            iteration, value = point
            text += f", {which} {format_number(value)} at {iteration:,}"
    return text
