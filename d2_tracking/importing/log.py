"""Reading `log.txt` into attempts."""

import re
from collections import Counter
from pathlib import Path, PurePath

from ..journal.checkpoints import is_final
from .attempts import (
    Attempt,
    Error,
    Line,
    LoadedCheckpoint,
    LoggedResult,
    LoggedSave,
    LogPosition,
    Stamp,
    following,
    likely_start,
    parse_stamp,
)
from .growing_file import GrowingFile

# The first line of a message. That of a new process may continue one that a killed job left unfinished.
_HEADER = re.compile(
    r"(?:.*(?=\[[^\[]*Rank of current process))?"
    r"\[(?P<time>\d\d/\d\d \d\d:\d\d:\d\d)\] (?P<logger>\S+) [A-Z]+: ?(?P<text>.*)"
)
_PRINT = re.compile(
    r"\s*(?:eta: (?:\d+ days?, )?[\d:]+\s+)?iter: (\d+)(?:/\d+)?\s(?:.*?\btotal_loss: (\S+))?"
)
# The other messages that matter. The name of the group that matches says which one it is.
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
_MOST_LINES = 100_000  # Of a message that is kept in memory.
_MOST_MARKS = 3


class LogReader:
    """Splits a log into attempts: one for each process, and one for each further training in a process."""

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.attempts: list[Attempt] = []
        self.saves: dict[PurePath, LoggedSave] = {}  # The latest of each file.
        self.last: Stamp = 0  # Of the latest message.
        self._current = self._training = Attempt()  # They differ while another process evaluates.
        self._kept: list[str] | None = None  # Collects the further lines of a message that is wanted.
        self._names: Counter[str] = Counter()
        self._dataset = ""
        self._per_class: dict[str, list[str]] = {}

    def read(self) -> None:
        """Add the file's new lines to the attempts."""
        for offset, text in self.file.new_lines():
            header = _HEADER.match(text)
            if header and (stamp := parse_stamp(header["time"])) is not None:
                self.last = following(stamp, self.last if self.attempts else stamp)
                self._kept = None
                self._take(header, offset)
            elif self._kept is not None and len(self._kept) < _MOST_LINES:
                self._kept.append(text)
            self._current.lines.append(Line(self._current.printed, offset, self.last))

    def _take(self, header: re.Match[str], offset: int) -> None:
        text = header["text"]
        if not self.attempts or text.startswith("Rank of current process: "):
            self._begin(header, Attempt())
        elif text == "Model:" and self._current.trains:
            self._begin(header, self._current)
        printed = _PRINT.match(text)
        if printed:
            self._take_print(header, Line(int(printed[1]), offset, self.last, printed[2] or ""))
        elif found := _MESSAGE.fullmatch(text.rstrip()):
            self._take_message(header, found)
        attempt = self._current
        attempt.mentions_tracking |= header["logger"] in ("d2.tracking", "detectron2.tracking")
        attempt.longest_pause = max(attempt.longest_pause, self.last - attempt.last)
        attempt.last = self.last

    def _begin(self, header: re.Match[str], process: Attempt) -> None:
        """Begin an attempt that shares its set-up and its weights with `process`."""
        self._names[header["time"]] += 1
        name = f"{header['time']} #{self._names[header['time']]}"
        attempt = Attempt(name, self.last, self.last, process.setup, weights=process.weights)
        if not self.attempts:
            attempt.lines = self._current.lines  # Those before the first message.
        self.attempts.append(attempt)
        self._current = attempt

    def _start_training(self, header: re.Match[str], iteration: int) -> None:
        if self._current.trains or self._current.has_evaluated:
            self._begin(header, self._current)
        self._training = attempt = self._current
        attempt.trains = True
        attempt.start = iteration
        attempt.printed = iteration - 1
        attempt.started = self.last
        attempt.has_hooks = header["logger"].endswith("train_loop")
        _mark(attempt, header)

    def _take_print(self, header: re.Match[str], line: Line) -> None:
        current = self._current
        may_be_beside = current.trains or current.has_evaluated or "eval_only=True" in current.setup.arguments
        if not (may_be_beside and self._training.trains and line.iteration >= self._training.printed):
            self._start_training(header, likely_start(line.iteration))  # A loop that does not log its start.
        elif current.results:  # The evaluation is over, and the log is the training's again.
            self._current = self._training
        training = self._training
        training.prints.append(line)
        training.printed = line.iteration
        training.inferences = 0
        training.is_evaluating = False
        _mark(training, header)
        if training is not self._current:
            training.last = self.last

    def _take_message(self, header: re.Match[str], found: re.Match[str]) -> None:
        attempt = self._current
        setup = attempt.setup
        training = self._training
        value = found[found.lastindex or 0]
        match found.lastgroup:
            case "ranks":
                setup.ranks = value
            case "environment":
                self._kept = setup.environment
            case "arguments":
                setup.arguments = value
            case "config":
                self._kept = setup.config
            case "could_not_save":
                setup.could_not_save = True
            case "config_file":
                setup.directory = PurePath(value).parent
            case "scaled":
                attempt.scaled = {"SOLVER.IMS_PER_BATCH": int(found["batch"]), "SOLVER.MAX_ITER": int(value)}
            case "loaded" if not attempt.trains:
                own = _within(setup.directory, value)
                attempt.weights = LoadedCheckpoint(
                    PurePath(value), not own, self.saves.get(own or PurePath())
                )
            case "start":
                self._start_training(header, int(value))
            case "saved":
                path = _within(training.setup.directory, value) or PurePath(PurePath(value).name)
                training.has_saved_final |= is_final(path)
                self.saves.pop(path, None)
                self.saves[path] = LoggedSave(training, path, self._position(training), len(training.lines))
            case "error" if not training.error:
                self._kept = []
                training.error = Error(self.last, self._kept)
            case "left_loop":
                training.has_left_loop = True
            case "inference":
                attempt.has_evaluated = attempt.is_evaluating = True
                attempt.inferences += 1
                self._dataset = ""
                self._per_class = {}
                if not attempt.trains:  # Any training logs the same text, perhaps within the same second.
                    _mark(attempt, header)
            case "no_evaluator":
                attempt.lacks_evaluator = True
            case "scoring":
                attempt.is_evaluating = True
            case "dataset" | "evaluated":
                attempt.is_evaluating = False
                self._dataset = found["dataset"] or self._dataset
            case "per_class":
                self._kept = self._per_class[value] = []
            case "task":
                table = self._per_class.get(value, [])
                result = LoggedResult(
                    self._position(attempt), self._dataset, value, attempt.weights, table, []
                )
                attempt.results.append(result)
                attempt.has_evaluated = True
                attempt.is_evaluating = False
            case "csv" if attempt.results:
                attempt.results[-1].csv.append(value)

    def _position(self, attempt: Attempt) -> LogPosition:
        is_after_loop = attempt.has_left_loop or attempt.has_saved_final or not attempt.trains
        return LogPosition(self.last, attempt.printed, attempt.inferences, is_after_loop)


def _mark(attempt: Attempt, header: re.Match[str]) -> None:
    """Note a line's time and text. A tracked job's journal spells the logger between them differently."""
    if len(attempt.marks) < _MOST_MARKS:
        attempt.marks.append(f"{header['time']}.*{re.escape(header['text'][:60])}")


def _within(directory: PurePath | None, logged: str) -> PurePath | None:
    """Return a logged path from the output directory on, if it lies there. Either may be relative."""
    path = PurePath(logged)
    if directory is None:
        return PurePath(path.name)
    if path.is_relative_to(directory):
        return path.relative_to(directory)
    shared = min(len(path.parent.parts), len(directory.parts))
    if path.parent.parts[-shared:] == directory.parts[-shared:]:
        return PurePath(path.name)
    return None
