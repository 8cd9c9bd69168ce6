"""The records that a tracked job would have made of an attempt."""

import heapq
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice

from ...journal.checkpoints import is_offered
from ...journal.fingerprint import fingerprint
from ...journal.folder import Save
from ...journal.records import LOG_LENGTH, Checkpoint, Config, Dropped, End, Log, Origin, Record, Scalars
from ...journal.redaction import redact
from ...journal.segment import JOB_METRICS
from ...journal.series import THROUGHPUT
from . import checkpoints
from .attempts import Attempt, LoggedResult, Position, Setup
from .checkpoints import SavedFile
from .dates import following
from .history import History, is_in_rows, per_class
from .job_files import JobFiles
from .log import header_of, printed_values
from .writing import AttemptWriter

DAMAGED = f"damaged lines in {JOB_METRICS}"
_VERSIONS = {"Python": "python", "PyTorch": "torch", "detectron2": "detectron2"}


class Transcript:
    """Follows one attempt as it grows. `writer` is None for a tracked one, whose results only take names.

    `weights_at` gives the iteration of a checkpoint that an evaluation has loaded.
    """

    def __init__(
        self,
        files: JobFiles,
        attempt: Attempt,
        history: History,
        writer: AttemptWriter | None,
        weights_at: Callable[[str], int],
        policy: str,
    ) -> None:
        self.history, self.writer = history, writer
        self._files, self._attempt, self._weights_at, self._policy = files, attempt, weights_at, policy
        self._rows = self._results = self._saves = self._log_offset = 0  # How far it has come.
        self._stamp, self._printed = (
            attempt.began,
            attempt.start or weights_at(attempt.loaded) * (not attempt.trains),
        )
        self._lines_held = writer.log_lines if writer else 0
        self._found: list[SavedFile] = []
        self._is_described = self._has_searched = False

    def update(self, end: End | None) -> None:
        """Record what the files have gained. With an `end`, nothing waits for what may follow it."""
        results = list(self._logged_results(end))
        if writer := self.writer:
            streams = (
                self._description(),
                self._log(),
                self._scalars(),
                results,
                self._checkpoints(writer, end),
            )
            writer.add(heapq.merge(*streams, self._damage(writer), key=lambda record: record.time), end)

    def _description(self) -> Iterator[Record]:
        attempt, began = self._attempt, self._files.began(self._attempt)
        if not self._is_described and (attempt.trains or not self.history.trainings):
            self._is_described = True
            if config := attempt.config:
                yield Config(time=began, text=config.text, parameters=config.parameters)
            if environment := _environment(attempt.setup):
                yield Origin(time=began, command=[], environment=environment)

    def _log(self) -> Iterator[Record]:
        """Yield a record for each second of the log. For an attempt without rows, it has the losses too."""
        attempt, files = self._attempt, self._files
        lacks_rows = not attempt.rows and (not files.metrics.file.path.exists() or files.is_silent(attempt))
        lines: list[str] = []
        length = 0
        for line in files.log.lines(attempt, self._log_offset):
            header = header_of(line)
            stamp = following(header.stamp, self._stamp) if header else self._stamp
            if lines and (stamp != self._stamp or length + len(line) > LOG_LENGTH):
                yield self._log_record(lines)
                lines, length = [], 0
            self._stamp = stamp
            if header and attempt.trains and (printed := printed_values(header)):
                self._printed, values = printed
                if lacks_rows and values:
                    yield Scalars(time=files.time_of(stamp), iteration=self._printed, values=values)
            if self._lines_held:
                self._lines_held -= 1
            else:
                lines.append(line)
                length += len(line) + 1
        if lines:
            yield self._log_record(lines)
        self._log_offset = files.log.file.offset

    def _log_record(self, lines: list[str]) -> Log:
        """It keeps the number of lines, by which a later import knows where to go on."""
        hidden = redact("\n".join(lines)).split("\n")
        cut = [line if len(line) <= LOG_LENGTH else f"{line[:LOG_LENGTH]} ..." for line in hidden]
        text = "\n".join(cut + [""] * (len(lines) - len(cut)))
        return Log(time=self._files.time_of(self._stamp), iteration=self._printed, text=text)

    def _scalars(self) -> Iterator[Scalars]:
        attempt = self._attempt
        rows, self._rows = attempt.rows[self._rows :], len(attempt.rows)
        batch = attempt.scaled_batch or (attempt.config and attempt.config.images_per_step)
        for row, values in self._files.metrics.values(rows):
            if batch and values.get("time", 0) > 0:
                values.setdefault(THROUGHPUT, batch / values["time"])
            if values:
                yield Scalars(
                    time=self._files.time_of_row(attempt, row), iteration=row.iteration, values=values
                )

    def _logged_results(self, end: End | None) -> Iterator[Scalars]:
        """Yield the results that `metrics.json` lacks, as those of `--eval-only` and of a plain loop."""
        attempt = self._attempt
        for result in attempt.results[self._results :]:
            is_read = result.values or result is not attempt.results[-1]
            if not (end or (is_read and self._is_behind(result.position))):
                return
            self._results += 1
            if result.values and not is_in_rows(attempt, result):
                iteration = self._iteration_of(result)
                values, meaning = self.history.add_result(attempt, result, iteration)
                if meaning and self.writer:
                    self._files.note(meaning)
                if values:
                    yield Scalars(
                        time=self._files.time_of(result.position.stamp), iteration=iteration, values=values
                    )

    def _iteration_of(self, result: LoggedResult) -> int:
        attempt = self._attempt
        return attempt.iteration_at(result.position) if attempt.trains else self._weights_at(result.weights)

    def _is_behind(self, position: Position) -> bool:
        """Return whether the writers have had their turn since a position."""
        attempt, (_, after) = self._attempt, self._attempt.between(position)
        if not attempt.trains or len(attempt.prints) > position.prints + 1:
            return True
        is_written = after is not None and any(row.iteration >= after for row in attempt.rows[-3:])
        return is_written and not position.is_after_loop

    def _checkpoints(self, writer: AttemptWriter, end: End | None) -> Iterator[Checkpoint]:
        attempt, folder = self._attempt, writer.folder
        new = list(self._saved_files(end))
        self._found += new
        noted = {save.name: save.fingerprint for save in folder.saves()} if new else {}
        for file in new:
            if noted.get(file.name) != (content := fingerprint(file.path)):
                writer.note_saved(Save(file.name, file.time, file.iteration, fingerprint=content))
        best = checkpoints.best_file(self._found, self.history) if end and self._policy == "best" else None
        offered = [file for file in new if is_offered(file.path, self._policy)]
        for file in filter(None, [best, *offered]):
            yield Checkpoint(
                time=file.time,
                iteration=file.iteration,
                name=file.path.stem,
                path=os.path.relpath(file.path.resolve(), folder.path),
                fingerprint=fingerprint(file.path),
                config=attempt.config.text if attempt.config else "",
                classes=next(filter(None, (list(per_class(each)) for each in attempt.results)), []),
                metrics=file.metrics(self.history),
            )

    def _saved_files(self, end: End | None) -> Iterator[SavedFile]:
        """Yield each file once its results are known, since it is often saved before its evaluation."""
        attempt = self._attempt
        for save in islice(attempt.saves, self._saves, None):
            if not (end or self._is_behind(save.position)):
                return
            self._saves += 1
            if file := checkpoints.logged_file(self._files, attempt, save):
                yield file
        if end and attempt.trains and not self._has_searched:
            self._has_searched = True
            yield from checkpoints.unlogged_files(
                self._files, attempt, self.history, end.status == "completed"
            )

    def _damage(self, writer: AttemptWriter) -> Iterator[Dropped]:
        if (count := self._attempt.damaged_rows - writer.dropped[DAMAGED]) > 0:
            yield Dropped(time=self._files.ended(self._attempt), counts={DAMAGED: count})


def _environment(setup: Setup) -> dict[str, str]:
    """Return what the log says about the job's machine, under the names that a tracked job uses."""
    facts = {"ranks": setup.ranks} if setup.ranks else {}
    gpus = []
    for line in setup.environment.lines if setup.environment else ():
        name, _, value = (part.strip() for part in line.partition("  "))
        if name in _VERSIONS and value:
            facts[_VERSIONS[name]] = value.split()[0]
        elif re.fullmatch(r"GPU [\d,]+", name):
            gpus.append(f"{name.count(',') + 1} x {value.partition(' (arch')[0]}")
    return facts | ({"gpus": ", ".join(gpus)} if gpus else {})
