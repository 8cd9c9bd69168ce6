"""Parses detectron2's `log.txt` into attempts.

A *message* is one call of a logger: a line with a time stamp, and any lines without one that follow it.
A *print* is a message of `CommonMetricPrinter`, which has the iteration and the losses.
"""

import re
from collections import Counter
from pathlib import Path, PurePath

from ..journal.checkpoints import is_final
from .attempts import (
    Attempt,
    Line,
    LoadedCheckpoint,
    LoggedError,
    LoggedResult,
    LoggedSave,
    LogPosition,
    Stamp,
    likely_start,
    parse_stamp,
    stamp_after,
)
from .growing_file import GrowingFile

# The first line of a message. A new process's first message may follow the half line that a killed job left.
_HEADER = re.compile(
    r"(?:.*(?=\[[^\[]*Rank of current process))?"
    r"\[(?P<time>\d\d/\d\d \d\d:\d\d:\d\d)\] (?P<logger>\S+) [A-Z]+: ?(?P<text>.*)"
)
_PRINT = re.compile(
    r"\s*(?:eta: (?:\d+ days?, )?[\d:]+\s+)?iter: (\d+)(?:/\d+)?\s(?:.*?\btotal_loss: (\S+))?"
)
# The other messages that matter. `_parse_event` tells them apart by the name of the last group that matches.
_MESSAGE = re.compile(
    r"Rank of current process: \d+\. World size: (?P<ranks>\d+)"
    r"|(?P<environment>Environment info:)"
    r"|Command line arguments: (?P<arguments>.*)"
    r"|(?P<config>Running with full config:)"
    r"|(?P<could_not_save>Unable to serialize the config).*"
    r"|Full config saved to (?P<config_file>.*)"
    r"|Auto-scaling the config to batch_size=(?P<batch>\d+), .*max_iter=(?P<scaled>\d+),.*"
    r"|(?:\[\w*Checkpointer\] Loading|Loading checkpoint) from (?P<loaded>.*?)(?: \.\.\.)?"
    r"|Starting training from iteration (?P<start>\d+)"
    r"|Saving checkpoint to (?P<saved>.*)"
    r"|(?P<error>Exception during training:)"
    r"|(?P<left_loop>Total training time: ).*"
    r"|(?P<inference>Start inference on ).*"
    r"|(?P<no_evaluator>No evaluator found).*"
    r"|(?P<scoring>Evaluating predictions with ).*"
    r"|Evaluation results for (?P<dataset>.*) in csv format:"
    r"|(?P<evaluated>Total inference time|Evaluation results for |No predictions from).*"
    r"|Per-category (?P<per_class>\S+) AP:"
    r"|copypaste: Task: (?P<task>.*)"
    r"|copypaste: (?P<csv>.*)"
)
_MOST_LINES = 100_000  # Of one message that is kept in memory, such as a config or a traceback.
_MOST_PATTERNS = 3


class LogReader:
    """Splits a log into attempts: one for each process, and one for each further training in a process.

    An `--eval-only` process may write into the log of a training that still runs. Their lines are then mixed.
    """

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.attempts: list[Attempt] = []
        self.saves: dict[PurePath, LoggedSave] = {}  # Each file's latest save, in the order of the log.
        self.last_stamp: Stamp = 0  # Of the latest message.
        self._current = Attempt()  # The attempt that new lines belong to.
        self._training = self._current  # The latest training, which gets the prints, saves and errors.
        self._continuation: list[str] | None = None  # Where a message's further lines go, if they are needed.
        self._begun_at: Counter[str] = Counter()  # The number of attempts that began in each second.
        self._dataset = ""  # Of the latest evaluation.
        self._per_class: dict[str, list[str]] = {}  # The latest evaluation's tables of classes, by task.

    def read(self) -> None:
        """Add the file's new lines to the attempts."""
        for offset, text in self.file.new_lines():
            header = _HEADER.match(text)
            stamp = parse_stamp(header["time"]) if header else None
            if header and stamp is not None:
                self.last_stamp = stamp_after(stamp, self.last_stamp) if self.attempts else stamp
                self._continuation = None
                self._parse_message(header, offset)
            elif self._continuation is not None and len(self._continuation) < _MOST_LINES:
                self._continuation.append(text)
            self._current.lines.append(Line(self._current.printed, offset, self.last_stamp))

    def _parse_message(self, header: re.Match[str], offset: int) -> None:
        text = header["text"]
        if not self.attempts or text.startswith("Rank of current process: "):
            self._begin(header, Attempt())
        elif text == "Model:" and self._current.trains:  # The process builds a model after its training.
            self._begin(header, self._current)
        printed = _PRINT.match(text)
        if printed:
            self._add_print(header, Line(int(printed[1]), offset, self.last_stamp, printed[2] or ""))
        else:
            self._parse_event(header)
        attempt = self._current
        attempt.mentions_tracking |= header["logger"] in ("d2.tracking", "detectron2.tracking")
        attempt.longest_pause = max(attempt.longest_pause, self.last_stamp - attempt.last_stamp)
        attempt.last_stamp = self.last_stamp

    def _begin(self, header: re.Match[str], process: Attempt) -> None:
        """Begin a new attempt. It takes its set-up and weights from `process`, the attempt that led to it."""
        time = header["time"]
        self._begun_at[time] += 1
        name = f"{time} #{self._begun_at[time]}"
        attempt = Attempt(name, self.last_stamp, self.last_stamp, process.setup, weights=process.weights)
        if not self.attempts:
            attempt.lines = self._current.lines  # Any lines before the first message.
        self.attempts.append(attempt)
        self._current = attempt

    def _start_training(self, header: re.Match[str], iteration: int) -> None:
        """Make the current attempt a training, or begin a new one if it has trained or evaluated already."""
        if self._current.trains or self._current.has_evaluated:
            self._begin(header, self._current)
        attempt = self._current
        self._training = attempt
        attempt.trains = True
        attempt.start = iteration
        attempt.printed = iteration - 1
        attempt.start_stamp = self.last_stamp
        attempt.has_hooks = header["logger"].endswith("train_loop")
        _add_pattern(attempt, header)

    def _add_print(self, header: re.Match[str], line: Line) -> None:
        """Give a print to the latest training if that can have made it, and else to a new training."""
        current = self._current
        # A process that has neither trained nor evaluated yet is about to train, unless it only evaluates.
        has_role = current.trains or current.has_evaluated or "eval_only=True" in current.setup.arguments
        if not (has_role and self._training.trains and line.iteration >= self._training.printed):
            self._start_training(header, likely_start(line.iteration))  # A loop that does not log its start.
        elif current.results:  # An evaluation beside the training is over.
            self._current = self._training
        training = self._training
        training.prints.append(line)
        training.printed = line.iteration
        training.inferences = 0
        training.is_evaluating = False
        _add_pattern(training, header)
        if training is not self._current:
            training.last_stamp = self.last_stamp

    def _parse_event(self, header: re.Match[str]) -> None:
        """Update the attempts by a message, if it is one of those in `_MESSAGE`."""
        found = _MESSAGE.fullmatch(header["text"].rstrip())
        if not found:
            return
        attempt = self._current
        setup = attempt.setup
        training = self._training
        value = found[found.lastindex or 0]
        match found.lastgroup:
            case "ranks":
                setup.ranks = value
            case "environment":
                self._continuation = setup.environment
            case "arguments":
                setup.arguments = value
            case "config":
                self._continuation = setup.config
            case "could_not_save":
                setup.could_not_save = True
            case "config_file":
                setup.directory = PurePath(value).parent
            case "scaled":
                attempt.scaled = {"SOLVER.IMS_PER_BATCH": int(found["batch"]), "SOLVER.MAX_ITER": int(value)}
            case "loaded" if not attempt.trains:
                path = _within(setup.directory, value)
                save = self.saves.get(path or PurePath())
                attempt.weights = LoadedCheckpoint(PurePath(value), is_foreign=not path, save=save)
            case "start":
                self._start_training(header, int(value))
            case "saved":
                path = _within(training.setup.directory, value) or PurePath(PurePath(value).name)
                training.has_saved_final |= is_final(path)
                self.saves.pop(path, None)  # So that the new save comes last.
                self.saves[path] = LoggedSave(training, path, self._position(training), len(training.lines))
            case "error" if not training.error:
                self._continuation = []
                training.error = LoggedError(self.last_stamp, self._continuation)
            case "left_loop":
                training.has_left_loop = True
            case "inference":
                attempt.has_evaluated = True
                attempt.is_evaluating = True
                attempt.inferences += 1
                self._dataset = ""
                self._per_class = {}
                if not attempt.trains:  # Any training logs the same text, perhaps within the same second.
                    _add_pattern(attempt, header)
            case "no_evaluator":
                attempt.lacks_evaluator = True
            case "scoring":
                attempt.is_evaluating = True
            case "dataset" | "evaluated":
                attempt.is_evaluating = False
                self._dataset = found["dataset"] or self._dataset
            case "per_class":
                self._continuation = []
                self._per_class[value] = self._continuation
            case "task":
                table = self._per_class.get(value, [])
                attempt.results.append(
                    LoggedResult(self._position(attempt), self._dataset, value, attempt.weights, table, [])
                )
                attempt.has_evaluated = True
                attempt.is_evaluating = False
            case "csv" if attempt.results:
                attempt.results[-1].csv.append(value)

    def _position(self, attempt: Attempt) -> LogPosition:
        is_after_loop = attempt.has_left_loop or attempt.has_saved_final or not attempt.trains
        return LogPosition(self.last_stamp, attempt.printed, attempt.inferences, is_after_loop)


def _add_pattern(attempt: Attempt, header: re.Match[str]) -> None:
    """Remember a pattern that finds a message in the journal, if the job was tracked while it ran.

    The pattern has the time and the text. The journal may spell the logger's name between them differently.
    """
    if len(attempt.line_patterns) < _MOST_PATTERNS:
        attempt.line_patterns.append(f"{header['time']}.*{re.escape(header['text'][:60])}")


def _within(directory: PurePath | None, logged: str) -> PurePath | None:
    """Return a logged path relative to the output directory, or None if it lies elsewhere.

    The log may give either of them as an absolute or a relative path. If it does not name the directory,
    every path is taken to lie there.
    """
    path = PurePath(logged)
    if directory is None:
        return PurePath(path.name)
    if path.is_relative_to(directory):
        return path.relative_to(directory)
    shared = min(len(path.parent.parts), len(directory.parts))
    if path.parent.parts[-shared:] == directory.parts[-shared:]:
        return PurePath(path.name)
    return None
