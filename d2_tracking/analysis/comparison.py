"""The public function `compare`, and its `Comparison`: as a dict, in a terminal, as HTML and as CSV."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding

from ..backends.display import format_iteration, format_number
from ..journal.meanings import DIGEST_LENGTH
from ..journal.output_dir import Directory
from ..journal.overview import Overview
from ..journal.records import Dataset
from ..journal.rules import VALIDATION, Points
from ..util import no_formula, printable, strict_json
from .charts import COLOURS, Chart
from .compared_runs import At, ComparedRun
from .comparison_data import ComparisonData
from .differences import Difference
from .intervals import Change
from .measurements import Score
from .pages import Grid, Page
from .run import Run
from .show import plain_text, wrapping_table
from .wording import details, from_to, heading, image_lines, legend, meaning_of, notes, verdict

_MOST_CONFIG_COLUMNS = 4  # So many differing keys always fit beside the results.
_COLUMN_GAP = 2


def compare(*runs: Run | Directory, at: At = "last") -> "Comparison":
    """Compare runs with the first of them, at each one's "last" or "best" evaluation.

    A directory stands for its latest run and for every run below it. Given alone, it stands for its earlier
    runs too. Trainings that differ only in their seed are compared as groups. The result displays in a
    notebook, prints, and has `to_dict()`.
    """
    if at not in ("last", "best"):
        raise ValueError(f'`at` must be "last" or "best", not {at!r}.')
    if not runs:
        raise ValueError("Give the runs or directories to compare.")
    if any(isinstance(run, list | tuple) for run in runs):
        raise TypeError("Give each run as an argument of its own, as in compare(*runs).")
    return Comparison(runs, at)


class Comparison(ComparisonData):
    """The result of `compare`. It displays in a notebook, prints, and has `to_dict()`."""

    def to_dict(self) -> dict[str, Any]:
        """Return `runs`, `config`, `data`, `groups`, `differences` and `notes` in JSON's types.

        NaN becomes None.
        """
        groups = self.groups
        differences = self.differences
        content = {
            "runs": self.runs,
            "config": self.config,
            "data": {name: list(map(_digest_of, datasets)) for name, datasets in self.data.items()},
            "groups": list(map(_group_as_dict, groups)),
            "differences": list(map(_difference_as_dict, differences)),
            "notes": [*legend(self), *notes(self, [*groups, *differences])],
        }
        return dict(strict_json(content))

    def __repr__(self) -> str:
        stream = io.StringIO()
        print_comparison(self, Console(file=stream, width=100, force_jupyter=False, force_terminal=False))
        return stream.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return page_of(self).fragment


def _digest_of(dataset: Dataset | None) -> str | None:
    return dataset.digest if dataset else None


def _group_as_dict(difference: Difference) -> dict[str, Any]:
    evaluation = difference.evaluation
    return {
        "runs": [score.run.overview.folder.id for score in difference.other.scores],
        "baseline": [score.run.overview.folder.id for score in difference.baseline.scores],
        "dataset": evaluation.dataset,
        "task": evaluation.task,
        **_change_as_dict(difference.change),
        "verdict": verdict(difference),
    }


def _difference_as_dict(difference: Difference) -> dict[str, Any]:
    evaluation = difference.evaluation
    run = difference.other.scores[0].run
    per_class = [{"class": name, **_change_as_dict(change)} for name, change in difference.per_class.items()]
    return {
        "run": run.overview.folder.id,
        "label": run.label,
        "dataset": evaluation.dataset,
        "task": evaluation.task,
        "metric": evaluation.metric,
        **_change_as_dict(difference.change),
        "per_class": per_class,
        "images": list(map(asdict, difference.images)),
        "verdict": verdict(difference),
    }


def _change_as_dict(change: Change) -> dict[str, float | None]:
    return {"AP": change.value, "low": change.low, "high": change.high}


def _grids(comparison: ComparisonData) -> list[Grid]:
    """Return the table of runs, with a column for each config key and data set that differs.

    If there are many of those, they get a second table instead, with a row for each.
    """
    runs = comparison.runs
    labels = [run["label"] for run in runs]
    columns = [["run", *labels]]
    if any(run["tags"] for run in runs):
        columns.append(["tags", *(", ".join(run["tags"]) for run in runs)])
    numbers = comparison.group_numbers
    if numbers:
        columns.append(["group", *(str(numbers.get(run, "")) for run in comparison.compared_runs)])
    columns.append(["status", *(run["status"] for run in runs)])
    columns.append(["iteration", *(format_iteration(run["iteration"]) for run in runs)])
    for loss in dict.fromkeys(run.loss for run in comparison.compared_runs if run.loss):
        columns.append([loss, *(format_number(run["metrics"].get(loss)) for run in runs)])
    for measurement in comparison.measurements:
        scores = map(measurement.scores.get, comparison.compared_runs)
        columns.append([measurement.heading, *map(_format_score, scores)])
    sorting = comparison.sorting
    if sorting and sorting.series not in (column[0] for column in columns):
        values = map(sorting.values.get, comparison.compared_runs)
        columns.append([sorting.series, *map(format_number, values)])

    config_rows = [[key, *map(_format_setting, values)] for key, values in comparison.config.items()]
    for name, datasets in comparison.data.items():
        config_rows.append([f"data: {name}", *map(_format_dataset, datasets)])
    if len(config_rows) > max(_MOST_CONFIG_COLUMNS, len(runs)):
        return [_transposed(columns), [["config", *labels], *config_rows]]
    return [_transposed(columns + config_rows)]


def _transposed(columns: Grid) -> Grid:
    return list(map(list, zip(*columns, strict=True)))


def _format_setting(value: Any) -> str:
    """Format a config's value. None, as for a missing key, gives an empty text."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _format_dataset(dataset: Dataset | None) -> str:
    if dataset is None:
        return ""
    return f"{dataset.digest[:DIGEST_LENGTH]} ({dataset.images:,} images, {dataset.objects:,} objects)"


def _format_score(score: Score | None) -> str:
    """Format a score, and add its iteration if that is before the run's last."""
    if score is None:
        return ""
    text = format_number(score.value)
    if not score.is_of_final_weights:
        text += f" at {score.iteration:,}"
    return text


def print_comparison(comparison: ComparisonData, console: Console) -> None:
    """Print the tables first, and then each difference as soon as it has been computed."""
    grids = [part for grid in _grids(comparison) for part in _split_to_fit(grid, console.width)]
    for number, (headings, *rows) in enumerate(grids):
        if number > 0:
            console.line()
        console.print(wrapping_table(headings, rows), soft_wrap=False)
    _print_sentences(legend(comparison), console)
    shown = []
    for difference in comparison.shown():
        shown.append(difference)
        console.line()
        console.print(plain_text(heading(difference), "bold"), soft_wrap=False)
        for detail in (*details(difference), *image_lines(difference)):
            console.print(Padding(plain_text(detail), (0, 0, 0, 2), expand=False), soft_wrap=False)
    _print_sentences(notes(comparison, shown), console)


def _print_sentences(sentences: list[str], console: Console) -> None:
    if sentences:
        console.line()
    for sentence in sentences:
        console.print(plain_text(sentence, "dim"), soft_wrap=False)


def _split_to_fit(grid: Grid, width: int) -> Iterator[Grid]:
    """Split a table that is wider than `width` into several, each of which repeats the first column."""
    widths = []
    for cells in zip(*grid, strict=True):
        longest = max(cell_len(printable(cell)) for cell in cells)
        widths.append(min(longest, width // 2))  # A longer cell is wrapped.
    parts = [[0]]  # Each part's columns.
    for column in range(1, len(widths)):
        used = sum(widths[each] + _COLUMN_GAP for each in parts[-1])
        if len(parts[-1]) > 1 and used + widths[column] > width:
            parts.append([0])
        parts[-1].append(column)
    for columns in parts:
        yield [[row[column] for column in columns] for row in grid]


def page_of(comparison: ComparisonData) -> Page:
    """Return a comparison as HTML, for `compare --html` and for notebooks."""
    shown = list(comparison.shown())
    return Page.render(
        "comparison.html",
        f"Runs compared with {comparison.baseline.label}",
        grids=_grids(comparison),
        legend=legend(comparison),
        charts=list(_charts(comparison)),
        undrawn_runs=max(0, len(comparison.compared_runs) - len(COLOURS)),
        differences=[(heading(each), list(details(each)), _images(each)) for each in shown],
        notes=notes(comparison, shown),
    )


def _images(difference: Difference) -> Grid:
    rows = [
        [image.file, f"{round(image.change, 1):+g}", from_to(image.missed), from_to(image.false)]
        for image in difference.images
    ]
    return [["image", "mistakes", "missed", "false"], *rows]


def _charts(comparison: ComparisonData) -> Iterator[Chart]:
    """Yield a chart for each loss and measurement, with the runs overlaid. A run has one colour in all."""
    drawn = comparison.compared_runs[: len(COLOURS)]
    losses: dict[str, dict[ComparedRun, Points]] = {}
    for run in drawn:
        whole = Overview(run.overview.folder)  # The brief overview lacks these curves.
        for name in filter(None, (whole.loss, *whole.validation_losses)):
            losses.setdefault(_loss_title(comparison, run, name), {})[run] = whole.series[name]
    results = {
        measurement.heading: {run: score.curve for run, score in measurement.scores.items()}
        for measurement in comparison.measurements
    }
    for title, curves in (losses | results).items():
        yield Chart(title, {run.label: curves.get(run, []) for run in drawn})


def _loss_title(comparison: ComparisonData, run: ComparedRun, loss: str) -> str:
    """Return the title of a loss's chart. That of a named evaluation goes by its measurement."""
    for measurement in comparison.measurements:
        score = measurement.scores.get(run)
        if score and loss == f"{VALIDATION}{score.evaluation.name}/total_loss":
            return f"validation loss with {measurement.heading}"
    return loss


def write_csv(comparison: ComparisonData, stream: TextIO) -> None:
    """Write a comparison as CSV, with a row for each run."""
    rows = [strict_json(_csv_row(comparison, index)) for index in range(len(comparison.runs))]
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    for row in rows:
        writer.writerow(_csv_cell(row.get(column)) for column in columns)


def _csv_row(comparison: ComparisonData, index: int) -> dict[str, Any]:
    """Return one run's values by column: its facts, scores, config keys, data and differences."""
    run = comparison.compared_runs[index]
    facts = comparison.runs[index]
    row = {"run": run.label, "id": facts["id"], "status": facts["status"], "iteration": facts["iteration"]}
    if run.loss:
        row[run.loss] = facts["metrics"][run.loss]
    for measurement in comparison.measurements:
        score = measurement.scores.get(run)
        if score:
            row[measurement.heading] = score.value
            meaning = meaning_of(score, measurement)
            if meaning:
                row[f"{measurement.heading} meaning"] = meaning
    if comparison.sorting:
        row.setdefault(comparison.sorting.series, comparison.sorting.values.get(run))
    if any(each["tags"] for each in comparison.runs):
        row["tags"] = ", ".join(facts["tags"])
    if comparison.group_numbers:
        row["group"] = comparison.group_numbers.get(run)
    taken = set(row)
    for key, values in comparison.config.items():
        column = f"config.{key}" if key in taken else key
        row[column] = values[index]
    for name, datasets in comparison.data.items():
        row[f"data: {name}"] = _digest_of(datasets[index])
    for difference in comparison.groups:
        if any(score.run is run for score in difference.other.scores):
            row |= _csv_change(f"{difference.measurement.heading} group", difference.change)
    for difference in comparison.differences_of(run):
        row |= _csv_change(difference.measurement.heading, difference.change)
    return row


def _csv_change(name: str, change: Change) -> dict[str, float | None]:
    return {f"{name} difference": change.value, f"{name} low": change.low, f"{name} high": change.high}


def _csv_cell(value: Any) -> Any:
    """Return a number as it is, and any other value as text that a spreadsheet will not compute."""
    if type(value) in (int, float):
        return value
    return no_formula(printable(_format_setting(value)))
