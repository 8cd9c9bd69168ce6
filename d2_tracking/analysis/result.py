"""The result of a run: the checkpoint to use, the facts that `show` gives, and the lines that end a log."""

import math
import shlex
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ..backends import TRACKERS
from ..backends.display import format_iteration, format_number, reason_line, shortened
from ..journal.checkpoints import existing_checkpoints, is_named_best
from ..journal.folder import RunFolder
from ..journal.output_dir import directory_of, name_of, own_runs, tags_of
from ..journal.overview import Overview, findings_in
from ..journal.progress import urls_of
from ..journal.records import Scalars, Text
from ..journal.rules import (
    Values,
    best,
    is_loss,
    is_validation_total,
    iterations_of_same_weights,
    iterations_of_weights,
)
from ..util import printable
from .evaluations import RecordedEvaluation, evaluations_of

_LONGEST_REASON = 300
_MOST_WEAK_CLASSES = 5
_PACE_SECONDS = 3600  # The time left is estimated from the pace over about so long.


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


def facts_of(result: Result) -> dict[str, Any]:
    """Return all that `show` says about a run, but for its curves. `show --json` prints this dict."""
    run = result.run
    folder = run.folder
    run_status = folder.run_status()
    trainings = folder.trainings()
    live_points = []  # Those of the attempt that is running now.
    if trainings and run_status.status == "running":
        live_points = run.records(Scalars, trainings[-1])
    silence = max(0, time.time() - live_points[-1].time) if live_points else None
    return {
        "id": folder.id,
        "name": name_of(folder),
        "tags": tags_of(folder),
        "directory": str(directory_of(folder)),
        "status": run_status.status,
        "reason": run_status.reason,
        "iteration": run.iteration,
        "max_iteration": run.max_iteration,
        "seconds_left": _seconds_left(live_points, run.max_iteration),
        "seconds_since_last_point": silence,
        "metrics": _metrics(run),
        "evaluations": [_evaluation(each, result.iteration_to_show(each)) for each in result.evaluations],
        "findings": findings_in(run.records(Text)),
        "checkpoint": result.checkpoint,
        "checkpoints": result.checkpoints,
        "urls": urls_of(folder),
    }


def _seconds_left(points: list[Scalars], max_iteration: int | None) -> float | None:
    """Estimate the time to the end of training, or return None if the points do not tell.

    The pace comes from the points' timestamps, not from the step time, so that evaluations and saves count.
    """
    if not points or not max_iteration:
        return None
    last = max(points, key=lambda point: point.iteration)
    earlier = [point for point in points if point.iteration < last.iteration]
    if not earlier:
        return None
    first = next((point for point in earlier if last.time - point.time < _PACE_SECONDS), earlier[-1])
    if last.time <= first.time:
        return None
    seconds_per_step = (last.time - first.time) / (last.iteration - first.iteration)
    return seconds_per_step * max(0, max_iteration - 1 - last.iteration)


def _metrics(run: Overview) -> dict[str, dict[str, Any]]:
    """Return the last and the best point of the losses, of each headline, and of any AP50 beside it."""
    names = [run.loss, *run.validation_losses]
    for headline in run.headlines:
        names += [headline, f"{headline}50"]
    return {name: _best_and_last(run, name) for name in names if name in run.series}


def _best_and_last(run: Overview, name: str) -> dict[str, Any]:
    points = run.series[name]
    # The training loss gets no best value. Only a sample of it is read, and its lowest value is luck anyway.
    best_point = None if name == run.loss else best(points, is_validation_total(name))
    best_iteration, best_value = best_point or (None, None)
    last_iteration, last_value = points[-1]
    return {
        "last": last_value,
        "last_iteration": last_iteration,
        "best": best_value,
        "best_iteration": best_iteration,
    }


def _evaluation(evaluation: RecordedEvaluation, iteration: int) -> dict[str, Any]:
    """Return what a task's name stands for, and its weakest classes, error kinds and best threshold."""
    weakest = sorted(evaluation.per_class(iteration).items(), key=lambda pair: pair[1])[:_MOST_WEAK_CLASSES]
    return {
        "dataset": evaluation.dataset,
        "task": evaluation.task,
        "name": evaluation.name,
        "stands_for": evaluation.explanation,
        "iteration": iteration,
        "weakest_classes": [{"class": name, evaluation.class_metric: value} for name, value in weakest],
        "errors": evaluation.rows("errors", iteration),
        "threshold": evaluation.best_threshold(iteration),
    }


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
