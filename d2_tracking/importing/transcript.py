"""The records that a tracked job would have made of an attempt, and that its run still lacks."""

import heapq
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from ..analysis.redacted_config import RedactedConfig, differences_in_testing
from ..journal.checkpoints import (
    cached_fingerprint,
    extra_best,
    is_final,
    is_named_best,
    is_offered,
    save_name,
)
from ..journal.folder import Save
from ..journal.records import LOG_LENGTH, Checkpoint, Config, Dropped, End, Log, Origin, Record, Scalars
from ..journal.redaction import redact
from ..journal.rules import (
    THROUGHPUT,
    Points,
    Values,
    as_series,
    best,
    checkpoint_metrics,
    contradicts,
    evaluation_suffixes,
    headlines_of,
    iterations_of_weights,
    rewind_at,
)
from ..journal.segment import JOB_METRICS
from .attempts import Attempt, LoggedResult, Setup, numbered_iteration, scalars_key
from .directory import JobDirectory
from .growing_file import to_text
from .metrics import parse_row
from .writing import AttemptWriter

_CELL = re.compile(r"(?<=\|) (.*?) *\| (-?\d+(?:\.\d+)?|nan) *(?=\|)")

_DAMAGED = f"damaged lines in {JOB_METRICS}"
_PRINTED_VALUE = re.compile(r"(\S*loss\S*|\blr): (-?(?:nan|inf|\d+(?:\.\d+)?(?:e[+-]\d+)?))(?!\S)")
_VERSION = re.compile(r"^(?:Py(?=Torch))?(Python|Torch|detectron2)  +(\S+)", re.MULTILINE)
_GPUS = re.compile(r"^GPU ([\d,]+)  +(.*?)(?: \(arch.*)?$", re.MULTILINE)


class RunResults:
    """The evaluations of one run. They come from the job's files alone, so every import names them alike."""

    def __init__(self) -> None:
        self.test_sets: list[str] = []
        self._finished_at: set[int | None] = set()  # Each `max_iteration` that has been reached.
        self._config: RedactedConfig | None = None
        self._scores: dict[int, Values] = {}
        self._meanings: dict[str, str] = {}  # For each name, how the config of its evaluations differs.

    def rewind_for(self, training: Attempt) -> int:
        """Return the iteration from which a training abandons what earlier ones have recorded."""
        return rewind_at(training.start, self._finished_at)

    def add(self, job: JobDirectory, attempt: Attempt, end: End | None) -> list[Scalars]:
        """Take the run's next attempt, and return those of its logged results that `metrics.json` lacks."""
        if attempt.trains:
            rewind = self.rewind_for(attempt)
            self._scores = {at: values for at, values in self._scores.items() if at < rewind} | attempt.scores
            self._config = attempt.config or self._config
            self.test_sets = attempt.test_sets() or self.test_sets
            if attempt.has_trained_to_the_end:
                self._finished_at.add(attempt.max_iteration)
        logged = []
        for result in attempt.results:
            is_due = end or attempt.has_written_since(result.position)
            if is_due and _scores_of(result) and not _is_in_rows(attempt, result):
                iteration = result.weights.iteration
                if attempt.trains:
                    iteration = attempt.iteration_at(result.position)
                values = self._name(job, attempt, result, iteration)
                if values:
                    logged.append(
                        Scalars(time=job.time_of(result.position.stamp), iteration=iteration, values=values)
                    )
        return logged

    def _name(self, job: JobDirectory, attempt: Attempt, result: LoggedResult, iteration: int) -> Values:
        """Name a logged result as a tracked job would, and return those of its series that are new."""
        self.test_sets = self.test_sets or attempt.test_sets() or [result.dataset]
        dataset = result.dataset or next(iter(attempt.test_sets()), "")
        plain = result.task
        if dataset and self.test_sets != [dataset]:
            plain = f"{dataset}/{plain}"
        differences = ""
        if self._config and attempt.config:
            differences = differences_in_testing(self._config.parameters, attempt.config.parameters, False)
        held = self._scores.get(iteration, {})
        as_logged = {series: round(value, 4) for series, value in held.items()}
        # The plain name is for evaluations with the run's own config.
        for suffix in itertools.islice(evaluation_suffixes(), bool(differences), None):
            name = plain + suffix
            values = {f"{name}/{score}": value for score, value in _scores_of(result).items()}
            if contradicts(values, as_logged):
                continue
            if self._meanings.setdefault(name, differences) == differences:
                break
        values |= {f"{name}/AP-{label}": value for label, value in _per_class(result).items()}
        self._scores[iteration] = values | held
        if name != plain:
            how = differences and f", with {differences}"
            job.note(f"At iteration {iteration}, {name} is a further evaluation{how}.")
        return {series: value for series, value in values.items() if series not in held}

    def of_checkpoint(self, iteration: int, is_final: bool) -> Values:
        scores: Values = {}
        for evaluated in iterations_of_weights(iteration, is_final):
            scores |= self._scores.get(evaluated, {})
        return checkpoint_metrics(scores)

    def headline(self) -> tuple[str, Points]:
        series = as_series(Scalars(iteration=at, values=values) for at, values in self._scores.items())
        return next(((name, series[name]) for name in headlines_of(series)), ("", []))


def _per_class(result: LoggedResult) -> Values:
    """Return each class's AP from the table that `COCOEvaluator` logs, in the order of the classes."""
    cells = (cell for line in result.per_class[2:] for cell in _CELL.findall(line))
    return {label: float(text) for label, text in cells}


def _scores_of(result: LoggedResult) -> Values:
    with suppress(ValueError):
        names, values = (line.split(",") for line in result.csv[:2])
        return dict(zip(names, map(float, values), strict=True))
    return {}


def _as_logged(scores: Values) -> set[str]:
    return {f"{value:.4f}" for value in scores.values()}


def _is_in_rows(attempt: Attempt, result: LoggedResult) -> bool:
    """Return whether `metrics.json` has a logged result too, under whatever name."""
    printed = result.position.printed
    after = attempt.print_from(printed + 1)
    last = after.iteration + 1 if after else math.inf
    written = (scores for iteration, scores in attempt.scores.items() if printed <= iteration <= last)
    return any(_as_logged(_scores_of(result)) <= _as_logged(scores) for scores in written)


def lacking_records(
    job: JobDirectory,
    attempt: Attempt,
    end: End | None,
    writer: AttemptWriter,
    logged: list[Scalars],
    results: RunResults,
    policy: str,
) -> Iterator[Record]:
    """Yield what a writer does not hold yet, in the order of time. `logged` has the results from the log."""
    held = writer.held
    seen: Counter[Hashable] = Counter()

    def lacks(key: Hashable) -> bool:
        """Count one record with this key, and return whether the journal has fewer."""
        seen[key] += 1
        return seen[key] > held[key]

    if attempt.trains or not writer.folder.has_training():
        began = job.began(attempt)
        if attempt.config and lacks(Config.kind):
            yield Config(time=began, text=attempt.config.text, parameters=attempt.config.parameters)
        if attempt.setup.ranks and lacks(Origin.kind):
            yield Origin(time=began, command=[], environment=_environment(attempt.setup))
    yield from heapq.merge(
        _log(job, attempt, held[Log.kind], writer.start.iteration),
        _scalars(job, attempt, end, held),
        (each for each in logged if lacks(scalars_key(each.iteration, each.values))),
        _checkpoints(job, attempt, end, writer, results, policy, lacks),
        key=lambda record: record.time,
    )
    damaged = job.damaged_lines(attempt) - held[_DAMAGED]
    if damaged > 0:
        yield Dropped(time=job.ended(attempt), counts={_DAMAGED: damaged})


def _log(job: JobDirectory, attempt: Attempt, lines_held: int, first_iteration: int) -> Iterator[Record]:
    """Yield a record for each second. Their number of lines tells a later import where to go on."""
    for stamp, group in groupby(job.log.file.texts(attempt.lines[lines_held:]), lambda pair: pair[0].stamp):
        lines, texts = zip(*group, strict=True)
        hidden = redact("\n".join(texts)).split("\n")
        hidden += [""] * (len(lines) - len(hidden))
        whole = "".join(f"{text[:LOG_LENGTH]}\n" for text in hidden)
        for piece in re.findall(rf"(.{{0,{LOG_LENGTH}}})\n", whole, re.DOTALL):  # As many lines as fit.
            yield Log(
                time=job.time_of(stamp), iteration=max(lines[-1].iteration, first_iteration), text=piece
            )


def _scalars(
    job: JobDirectory, attempt: Attempt, end: End | None, held: Counter[Hashable]
) -> Iterator[Record]:
    """Yield the rows of `metrics.json`. An attempt that gets none has its losses from the log."""
    batch = attempt.parameter("SOLVER.IMS_PER_BATCH", "dataloader.train.total_batch_size")
    for row, text in job.metrics.file.texts(row for row in attempt.rows if row.key not in held):
        _, values, _ = parse_row(text)
        if batch and values.get("time", 0) > 0:
            values.setdefault(THROUGHPUT, batch / values["time"])
        yield Scalars(time=job.time_of_row(attempt, row), iteration=row.iteration, values=values)
    if not attempt.rows and (end or not job.metrics.file.path.exists()):
        lacking = (each for each in attempt.prints if each.loss and each.iteration not in held)
        for line, text in job.log.file.texts(lacking):
            values = {name: float(number) for name, number in _PRINTED_VALUE.findall(text)}
            yield Scalars(time=job.time_of(line.stamp), iteration=line.iteration, values=values)


def _checkpoints(
    job: JobDirectory,
    attempt: Attempt,
    end: End | None,
    writer: AttemptWriter,
    results: RunResults,
    policy: str,
    lacks: Callable[[Hashable], bool],
) -> Iterator[Record]:
    """Note each checkpoint that an attempt has left, and yield those to upload. None is ever loaded."""
    files = [each for each in _saved_files(job, attempt, end, results) if each[0].is_file()]
    metrics = {path: results.of_checkpoint(iteration, is_final(path)) for path, iteration, _ in files}
    extra = None
    if end and policy == "best":
        headline, _ = results.headline()
        extra = extra_best({path: scores.get(headline, 0) for path, scores in metrics.items()})
    noted = {save.name: save.fingerprint for save in writer.folder.saves()}
    for path, iteration, time in files:
        name = save_name(path, path.parent == job.path)
        content = cached_fingerprint(path)
        if noted.get(name) != content:
            writer.saves.append(Save(name, time, iteration, fingerprint=content))
        if (path == extra or is_offered(path, policy)) and lacks((path.stem, content)):
            yield Checkpoint(
                time=time,
                iteration=iteration,
                name=path.stem,
                path=os.path.relpath(path.resolve(), writer.folder.path),
                fingerprint=content,
                config=attempt.config.text if attempt.config else "",
                classes=list(next(filter(None, map(_per_class, attempt.results)), [])),
                metrics=metrics[path],
            )


def _saved_files(
    job: JobDirectory, attempt: Attempt, end: End | None, results: RunResults
) -> Iterator[tuple[Path, int, float]]:
    """Yield the path, the iteration and the time of each whole checkpoint that no later save has replaced."""
    for save in job.log.saves.values():
        path = job.path / save.path
        # A checkpoint is often saved before its evaluation, so it waits for its results.
        is_due = save.attempt is attempt and (end or attempt.has_written_since(save.position))
        if is_due and (save.line + 1 < len(attempt.lines) or _is_tagged(path)):
            yield path, save.iteration, job.time_of(save.position.stamp)
    if job.log.saves or not (end and attempt.trains) or job.later_training(attempt):
        return
    # No log tells of saves, so the last training's are known by their names.
    top = best(results.headline()[1])
    for path in sorted(job.path.glob("*.pth")):
        iteration = numbered_iteration(path)
        if is_final(path) and end.status == "completed":
            iteration = attempt.iteration
        elif iteration is None and is_named_best(path) and top:
            iteration = top[0]
        if iteration is not None and iteration <= attempt.iteration + 1:
            yield path, iteration, end.time


def _is_tagged(path: Path) -> bool:
    """Return whether `last_checkpoint` names a checkpoint, which it does only once that is whole."""
    tag = path.with_name("last_checkpoint")
    with suppress(OSError):
        return tag.stat().st_mtime >= path.stat().st_mtime - 1 and to_text(tag.read_bytes()) == path.name
    return False


def _environment(setup: Setup) -> dict[str, str]:
    """Return what the log says about the job's machine, under the names that a tracked job uses."""
    text = "\n".join(setup.environment)
    facts = {"ranks": setup.ranks} | {name.lower(): version for name, version in _VERSION.findall(text)}
    gpus = ", ".join(f"{numbers.count(',') + 1} x {name}" for numbers, name in _GPUS.findall(text))
    if gpus:
        facts["gpus"] = gpus
    return facts
