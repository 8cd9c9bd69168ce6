"""The content of a run's page, for `show --html` and for notebooks. `templates/run.html` lays it out."""

import base64
import io
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

import PIL.Image

from ..backends import TRACKERS, display
from ..journal.folder import RunFolder
from ..journal.overview import Overview
from ..journal.records import CONFIG_CHANGES, Cell, Image, Origin, Table, per_class_table
from ..journal.rules import is_per_class, is_training_loss, stem_of
from .charts import COLOURS, Chart
from .evaluations import RecordedEvaluation
from .pages import Grid, Page
from .result import Result, describe_checkpoint, facts_of, metrics_grid

_PICTURE_BYTES = 5_000_000  # Of all pictures on a page. As text they take a third more.
_JPEG_QUALITY = 80
_MOST_MIX_UPS = 10

# The key of the score threshold in a yacs config, by `MODEL.META_ARCHITECTURE`.
_THRESHOLD_KEYS = {
    "GeneralizedRCNN": "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "PanopticFPN": "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "RetinaNet": "MODEL.RETINANET.SCORE_THRESH_TEST",
}
_ERROR_KINDS = {
    "location": "The right class, in the wrong place or size",
    "class": "The right place, with the wrong class",
    "both": "Near an object of another class",
    "duplicate": "A second detection of a found object",
    "background": "A detection where there is no object",
    "missed": "An object with no detection near it",
}


def run_page(folder: RunFolder) -> Page:
    run = Overview(folder)
    result = Result(run)
    facts = facts_of(result)
    pictures = _Pictures(folder)
    return Page.render(
        "run.html",
        facts["name"],
        facts=facts,
        result=result,
        began=_as_date(folder.segments()[0].start.time),
        now=_as_date(time.time()),
        time_left=timedelta(seconds=round(facts["seconds_left"] or 0)),
        has_trained=folder.has_training(),
        has_random_seed=-1 in (run.config.get("SEED"), run.config.get("train.seed")),
        is_imported=any(segment.start.process is None for segment in folder.trainings()),
        reason=display.reason_line(facts["reason"]),
        traceback=display.reason_details(facts["reason"]),
        links={TRACKERS[tracker].label: url for tracker, url in facts["urls"].items()},
        checkpoint=describe_checkpoint(run, result.checkpoint),
        scores=metrics_grid(facts["metrics"], order=("best", "last")),
        threshold_key=_THRESHOLD_KEYS.get(str(run.config.get("MODEL.META_ARCHITECTURE"))),
        failing_batch=pictures.embed(run.find(Image, "failing batch")),
        charts=list(_charts(run)),
        reports=[_Report(each, result, pictures) for each in result.evaluations],
        attempts=_attempts(run),
        environment=folder.origin().environment,
        datasets=_datasets(run),
        config_changes=_grid(run.find(Table, CONFIG_CHANGES)),
        config=run.config_record.text,
    )


class _Pictures:
    """Turns a run's pictures into `data:` URLs, until they have filled the room that a page has for them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._bytes = 0

    def embed(self, image: Image | None) -> str | None:
        """Return a picture's URL. None if there is no room, or its file is gone or damaged."""
        if image is None or self._bytes > _PICTURE_BYTES:
            return None
        try:
            jpeg = _as_jpeg((self._folder.path / image.path).read_bytes())
        except OSError:
            return None
        self._bytes += len(jpeg)
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _as_jpeg(content: bytes) -> bytes:
    picture = PIL.Image.open(io.BytesIO(content))
    if picture.format == "JPEG":
        return content
    jpeg = io.BytesIO()
    picture.convert("RGB").save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return jpeg.getvalue()


class _Report:
    """The parts of one evaluation's section, all of one iteration. A part that the run lacks is empty."""

    def __init__(self, evaluation: RecordedEvaluation, result: Result, pictures: _Pictures) -> None:
        self.evaluation = evaluation
        self.iteration = iteration = result.iteration_to_show(evaluation)
        self.weights = self._weights(result)
        self.has_report = evaluation.table("per class", iteration) is not None
        self.score = dict(evaluation.run.series[evaluation.series])[iteration]
        datasets = evaluation.run.datasets.values()
        self.test_set = next((each for each in datasets if each.digest == evaluation.labels), None)
        self.scores = self._scores()
        self.classes = _grid(self._classes())
        self.errors = self._errors()
        self.threshold = evaluation.best_threshold(iteration)
        self.thresholds = _grid(evaluation.table("thresholds", iteration))
        self.suspects = _grid(evaluation.table("suspect labels", iteration))
        self.confusion = evaluation.confusion(iteration)
        self.shares = display.row_shares(self.confusion) if self.confusion else []
        self.pictures = {
            kind: list(map(pictures.embed, evaluation.pictures(kind, iteration)))
            for kind in ("predictions", "worst images", "suspect labels")
        }

    @cached_property
    def mix_ups(self) -> Grid:
        """The largest cells of the confusion matrix in which one class is taken for another."""
        assert self.confusion
        rows = []
        for true, predicted, count in display.confusions(self.confusion):
            if true != predicted and "background" not in (true, predicted):
                rows.append([true, predicted, f"{count:,}"])
        return [["true", "predicted", "count"], *rows[:_MOST_MIX_UPS]]

    def _weights(self, result: Result) -> str:
        """Name what was evaluated, or return "" if only the iteration is known."""
        evaluation = self.evaluation
        if evaluation.other_model:  # The checkpoint of that iteration need not hold it.
            return evaluation.other_model
        if result.checkpoint and self.iteration == result.iteration_of_checkpoint(evaluation):
            return str(result.checkpoint["name"])
        evaluated = {definition.weights for definition in evaluation.names.uses_of(evaluation.name)}
        if len(evaluated) == 1 and "unknown" not in evaluated and not evaluation.run.folder.has_training():
            return evaluated.pop()
        return ""

    def _scores(self) -> Grid:
        """Return the results over all classes, such as AP and AP50, as a table of one row."""
        name = self.evaluation.name
        scores = {
            series.removeprefix(f"{name}/"): display.format_number(value)
            for series, value in self.evaluation.run.values_at(self.iteration).items()
            if stem_of(series) == name and not is_per_class(series)
        }
        return [list(scores), list(scores.values())]

    def _classes(self) -> Table:
        """Return the table of classes, the weakest first. Without a report, it is made from series."""
        evaluation = self.evaluation
        scores = evaluation.per_class(self.iteration)
        table = evaluation.table("per class", self.iteration) or Table(
            iteration=self.iteration,
            name=per_class_table(str(evaluation.dataset), evaluation.task),
            columns=["class", evaluation.class_metric],
            rows=[[name, score] for name, score in scores.items()],
        )
        return replace(table, rows=sorted(table.rows, key=lambda row: scores.get(str(row[0]), math.inf)))

    def _errors(self) -> Grid:
        """Return the kinds of error, the costliest first."""
        errors = self.evaluation.rows("errors", self.iteration)
        if not errors:
            return []
        grid = [["error", "AP50 lost", "count", "meaning"]]
        for row in sorted(errors, key=lambda row: -(row["dAP"] or 0)):
            lost = "" if row["dAP"] is None else f"{row['dAP']:.1f}"
            grid.append([row["error"], lost, f"{row['count']:,}", _ERROR_KINDS.get(row["error"], "")])
        return grid


def _grid(table: Table | None) -> Grid:
    """Return one of the library's tables as text, with units in its headings. Without rows, it is empty."""
    if table is None or not table.rows:
        return []
    headings = display.table(table).columns
    return [headings, *(list(map(_format_cell, headings, row)) for row in table.rows)]


def _format_cell(heading: str, cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str) or "threshold" in heading:  # A threshold needs all its digits.
        return str(cell)
    if isinstance(cell, int):
        return f"{cell:,}"
    if heading.endswith("(0-1)") or heading == "score":
        return f"{cell:.3f}"
    return f"{cell:.1f}"


def _charts(run: Overview) -> Iterator[Chart]:
    terms = [name for name in run.series if is_training_loss(name) and name != run.loss]
    run.read_extremes(terms[: len(COLOURS)])
    names_by_title: dict[str, list[str]] = {
        "Loss": [run.loss or "", *run.validation_losses],
        "Score": [*run.headlines, *(f"{headline}50" for headline in run.headlines)],
        "Terms of the loss": terms,
        "Learning rate": ["lr"],
    }
    for title, names in names_by_title.items():
        yield Chart(title, {name: run.series[name] for name in names if name in run.series})


def _attempts(run: Overview) -> list[tuple[int, Origin]]:
    """Return the iteration and origin of the first start, and of each resume with another command or code."""
    attempts = []
    previous = None
    for segment in run.folder.trainings() or run.folder.segments()[:1]:
        origin = next(iter(run.records(Origin, segment)), None)
        if origin is None:
            continue
        recipe = (origin.command_line(), origin.commit, origin.diff)
        if recipe != previous:
            attempts.append((segment.start.iteration, origin))
        previous = recipe
    return attempts


def _datasets(run: Overview) -> Grid:
    rows = [
        [name, each.split, f"{each.images:,}", f"{each.objects:,}", f"{len(each.classes):,}", each.digest]
        for name, each in run.datasets.items()
    ]
    return [["data set", "use", "images", "objects", "classes", "digest of the labels"], *rows]


def _as_date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
