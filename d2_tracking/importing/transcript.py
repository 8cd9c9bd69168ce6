"""Makes the records that tracking would have made of an attempt, leaving out those that its run has."""

import heapq
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ..journal.checkpoints import (
    cached_fingerprint,
    extra_best,
    is_final,
    is_named_best,
    is_offered,
    save_name,
)
from ..journal.folder import Save
from ..journal.records import (
    LOG_LENGTH,
    Checkpoint,
    Config,
    Dropped,
    End,
    Log,
    Origin,
    Record,
    Scalars,
    Table,
)
from ..journal.redaction import redact
from ..journal.rules import (
    THROUGHPUT,
    best,
)
from ..journal.segment import JOB_METRICS
from .attempts import Attempt, LoggedSetup, numbered_iteration, scalars_key
from .directory import JobDirectory
from .growing_file import to_text
from .metrics import parse_row
from .results import AttemptResults, RunResults, per_class
from .writing import AttemptWriter

_DAMAGED = f"damaged lines in {JOB_METRICS}"

# A loss or the learning rate, in a line of `CommonMetricPrinter`.
_PRINTED_VALUE = re.compile(r"(\S*loss\S*|\blr): (-?(?:nan|inf|\d+(?:\.\d+)?(?:e[+-]\d+)?))(?!\S)")
# Lines of `collect_env_info`.
_VERSION = re.compile(r"^(?:Py(?=Torch))?(Python|Torch|detectron2)  +(\S+)", re.MULTILINE)
_GPUS = re.compile(r"^GPU ([\d,]+)  +(.*?)(?: \(arch.*)?$", re.MULTILINE)


def lacking_records(
    job: JobDirectory,
    attempt: Attempt,
    end: End | None,
    writer: AttemptWriter,
    own: AttemptResults,
    results: RunResults,
    policy: str,
) -> Iterator[Record]:
    """Yield the records of an attempt that its writer has not recorded yet, in the order of their times.

    `own` is what `results.add` has returned for the attempt, and `policy` is the option `checkpoints`.
    """
    recorded = writer.recorded
    seen: Counter[Hashable] = Counter()

    def lacks(key: Hashable) -> bool:
        """Count one more record with this key, and return whether the journal has fewer than that."""
        seen[key] += 1
        return seen[key] > recorded[key]

    takes_steps = attempt.trains and not attempt.has_no_step_left
    if takes_steps or not writer.folder.has_training():  # A run's config is that of its steps.
        began = job.began(attempt)
        if attempt.config and lacks(Config.kind):
            yield Config(time=began, text=attempt.config.text, parameters=attempt.config.parameters)
        if attempt.setup.ranks and lacks(Origin.kind):
            yield Origin(time=began, command=[], environment=_environment(attempt.setup))
    further = [each for each in own.further if lacks(scalars_key(each.iteration, each.values))]
    yield from heapq.merge(
        _log(job, attempt, recorded[Log.kind], writer.start.iteration),
        _scalars(job, attempt, end, recorded, own) if takes_steps else (),
        further,
        _checkpoints(job, attempt, end, writer, results, policy, lacks),
        key=lambda record: record.time,
    )
    if further or (any(own.numbers.values()) and lacks(Table.kind)):
        table = results.names.table(max([attempt.start, *(each.iteration for each in further)]))
        if table:
            yield replace(table, time=job.ended(attempt))
    damaged = job.damaged_lines(attempt) - recorded[_DAMAGED]
    if damaged > 0:
        yield Dropped(time=job.ended(attempt), counts={_DAMAGED: damaged})


def _log(job: JobDirectory, attempt: Attempt, lines_recorded: int, first_iteration: int) -> Iterator[Record]:
    """Yield the log's new lines, in a record for each second.

    The records have exactly as many lines as the log, since a later import counts them to find its place.
    """
    new_lines = job.log.file.texts(attempt.lines[lines_recorded:])
    for stamp, group in groupby(new_lines, lambda pair: pair[0].stamp):
        lines, texts = zip(*group, strict=True)
        redacted = redact("\n".join(texts)).split("\n")
        redacted += [""] * (len(lines) - len(redacted))  # A hidden secret may have spanned several lines.
        whole = "".join(f"{text[:LOG_LENGTH]}\n" for text in redacted)
        for piece in re.findall(rf"(.{{0,{LOG_LENGTH}}})\n", whole, re.DOTALL):  # As many lines as fit.
            yield Log(
                time=job.time_of(stamp), iteration=max(lines[-1].iteration, first_iteration), text=piece
            )


def _scalars(
    job: JobDirectory, attempt: Attempt, end: End | None, recorded: Counter[Hashable], own: AttemptResults
) -> Iterator[Record]:
    """Yield the new rows of `metrics.json`. For an attempt that has no rows, yield the losses in its log."""
    batch = attempt.parameter("SOLVER.IMS_PER_BATCH", "dataloader.train.total_batch_size")
    for row, text in job.metrics.file.texts(row for row in attempt.rows if row.key not in recorded):
        _, values, _ = parse_row(text)
        if batch and values.get("time", 0) > 0:
            values.setdefault(THROUGHPUT, batch / values["time"])
        yield Scalars(time=job.time_of_row(attempt, row), iteration=row.iteration, values=own.renamed(values))
    # While the attempt runs and `metrics.json` exists, its rows may yet come.
    if not attempt.rows and (end or not job.metrics.file.path.exists()):
        lacking = (each for each in attempt.prints if each.loss and each.iteration not in recorded)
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
    """Yield a record for each checkpoint to upload, and add every new one to `writer.saves`.

    No checkpoint is ever loaded.
    """
    files = [each for each in _saved_files(job, attempt, end, results) if each[0].is_file()]
    metrics = {path: results.of_checkpoint(iteration, is_final(path)) for path, iteration, _ in files}
    best_scoring = None
    if end and policy == "best":
        headline, _ = results.headline()
        best_scoring = extra_best({path: scores.get(headline, 0) for path, scores in metrics.items()})
    noted = {save.name: save.fingerprint for save in writer.folder.saves()}
    for path, iteration, time in files:
        name = save_name(path, path.parent == job.path)
        fingerprint = cached_fingerprint(path)
        if noted.get(name) != fingerprint:
            writer.saves.append(Save(name, time, iteration, fingerprint=fingerprint))
        if (path == best_scoring or is_offered(path, policy)) and lacks((path.stem, fingerprint)):
            config = attempt.config.text if attempt.config else ""
            yield Checkpoint(
                time=time,
                iteration=iteration,
                name=path.stem,
                path=os.path.relpath(path.resolve(), writer.folder.path),
                fingerprint=fingerprint,
                config=config,
                classes=_class_names(attempt),
                metrics=metrics[path],
            )


def _class_names(attempt: Attempt) -> list[str]:
    """Return the classes in the first table of classes that an attempt has logged."""
    tables = filter(None, map(per_class, attempt.results))
    return list(next(tables, {}))


def _saved_files(
    job: JobDirectory, attempt: Attempt, end: End | None, results: RunResults
) -> Iterator[tuple[Path, int, float]]:
    """Yield the path, the iteration and the time of each whole checkpoint that no later save has replaced."""
    for save in job.log.saves.values():
        path = job.path / save.path
        # A checkpoint is often saved before its evaluation, so it waits for its results.
        is_due = save.attempt is attempt and (end or attempt.has_written_since(save.position))
        # The log announces a save before it is written. It is whole once another line follows.
        if is_due and (save.line + 1 < len(attempt.lines) or _is_tagged(path)):
            yield path, save.iteration, job.time_of(save.position.stamp)
    if job.log.saves or not (end and attempt.trains) or job.later_training(attempt):
        return
    # No log tells of any save. The files go to the last training, and their names tell their iterations.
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
    """Return whether the file `last_checkpoint` names a checkpoint. fvcore writes that after the save."""
    tag = path.with_name("last_checkpoint")
    with suppress(OSError):
        return tag.stat().st_mtime >= path.stat().st_mtime - 1 and to_text(tag.read_bytes()) == path.name
    return False


def _environment(setup: LoggedSetup) -> dict[str, str]:
    """Return the job's ranks, versions and GPUs from the log, under the names that a tracked job uses."""
    text = "\n".join(setup.environment)
    facts = {"ranks": setup.ranks} | {name.lower(): version for name, version in _VERSION.findall(text)}
    gpus = ", ".join(f"{numbers.count(',') + 1} x {name}" for numbers, name in _GPUS.findall(text))
    if gpus:
        facts["gpus"] = gpus
    return facts
