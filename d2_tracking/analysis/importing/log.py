"""Reading `log.txt` into attempts."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .attempts import Attempt, LoggedResult, LoggedSave, Message, Print, likely_start, numbered_iteration
from .dates import Stamp, following, parse_stamp
from .growing_file import GrowingFile, to_text

_HEADER = re.compile(r"\[(\d\d/\d\d \d\d:\d\d:\d\d)\] (\S+) [A-Z]+: ?(.*)")
_NOT_TEXT = re.compile(r"\x1b\[[0-9;]*m|^\x00+")  # Colours, and the holes that a crashed machine leaves.
_PROCESS = re.compile(r"Rank of current process: \d+\. World size: (\d+)")
_STARTING = re.compile(r"Starting training from iteration (\d+)")
_PRINT = re.compile(r"\s*(?:eta: (?:\d+ days?, )?[\d:]+\s+)?iter: (\d+)(?:/\d+)?\s(.*)")
_PRINTED_VALUE = re.compile(r"(\S*loss\S*|\blr): (-?(?:nan|inf|\d+(?:\.\d+)?(?:e[+-]\d+)?))(?!\S)")
_TOTAL_LOSS = re.compile(r"(?<!\S)total_loss: (\S+)")
_LOADING = re.compile(r"(?:\[\w*Checkpointer\] Loading|Loading checkpoint) from (.*?)(?: \.\.\.)?")
_SCALING = re.compile(r"Auto-scaling the config to batch_size=(\d+), .*max_iter=(\d+),.*")
_DATASET = re.compile(r"Evaluation results for (.*) in csv format:")
_PER_CLASS = re.compile(r"Per-category (\S+) AP:")
_MOST_LINES = 100_000  # Of a message that is kept in memory.
_MOST_MARKS = 3


class Header(NamedTuple):
    """The first line of a message."""

    time: str
    stamp: Stamp  # In the first year.
    logger: str
    text: str

    @property
    def mark(self) -> str:
        """What the log and a tracked job's journal agree on. They spell the logger differently."""
        return f"{self.time} {self.text[:60]}"


def line_of(data: bytes) -> str:
    return _NOT_TEXT.sub("", to_text(data)).rstrip("\r\n")


def header_of(line: str) -> Header | None:
    found = _HEADER.match(line)
    if "Rank of current process" in line:  # It may continue a line that a killed job left unfinished.
        found = _HEADER.search(line, max(0, line.rfind("[", 0, line.index("Rank of current process"))))
    with suppress(ValueError):
        return found and Header(found[1], parse_stamp(found[1]), found[2], found[3].rstrip())
    return None


def printed_values(header: Header) -> tuple[int, dict[str, float]] | None:
    """Return the iteration of a line of `CommonMetricPrinter`, with its losses and learning rate."""
    found = _PRINT.fullmatch(header.text)
    return found and (int(found[1]), {name: float(text) for name, text in _PRINTED_VALUE.findall(found[2])})


class LogReader:
    """Keeps what the log says, and not its text. Attempts that it has found grow with the file."""

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.attempts: list[Attempt] = []
        self.last: Stamp | None = None
        self._current = Attempt("")
        self._training: Attempt | None = None  # The latest. Another process may evaluate while it runs.
        self._kept: Message | None = None  # The message whose further lines are wanted.
        self._names: Counter[str] = Counter()
        self._offset = 0
        self._dataset: str | None = None
        self._per_class: dict[str, Message] = {}
        self._columns: list[str] | None = None
        self._is_counted = False  # Whether the latest inference is among the `final_evaluations`.

    def read(self) -> None:
        for offset, data in self.file.new_lines():
            self._offset, line = offset, line_of(data)
            if header := header_of(line):
                self.last = header.stamp if self.last is None else following(header.stamp, self.last)
                self._kept = None
                self._take(header, self.last)
            elif self._kept and len(self._kept.lines) < _MOST_LINES:
                self._kept.lines.append(line)
            if self._current.spans:
                self._current.spans[-1][1] = self.file.offset

    def lines(self, attempt: Attempt, begin: int) -> Iterator[str]:
        """Yield an attempt's lines from an offset on."""
        for first, end in attempt.spans:
            yield from map(line_of, self.file.lines(max(first, begin), end))

    def _take(self, header: Header, stamp: Stamp) -> None:
        text = header.text
        if not self.attempts or _PROCESS.fullmatch(text):
            self._begin(header, stamp, is_new_process=True)
        elif text == "Model:" and self._current.trains:
            self._begin(header, stamp)
        if self._current.saves:
            self._current.saves[-1].is_finished = True
        if found := _PRINT.fullmatch(text):
            self._take_print(header, stamp, int(found[1]))
        elif found := _STARTING.fullmatch(text):
            self._start_training(header, stamp, int(found[1]))
            self._current.has_hooks = header.logger.endswith("train_loop")
            self._mark(header)
        else:
            self._take_setup(text, stamp)
            self._take_training(text, stamp)
            self._take_evaluation(header, stamp)
        attempt = self._current
        attempt.mentions_tracking |= header.logger in ("d2.tracking", "detectron2.tracking")
        attempt.longest_pause, attempt.last = max(attempt.longest_pause, stamp - attempt.last), stamp

    def _begin(self, header: Header, stamp: Stamp, is_new_process: bool = False) -> None:
        self._names[header.time] += 1
        attempt = Attempt(f"{header.time} #{self._names[header.time]}", stamp, stamp)
        if not is_new_process:
            attempt.setup, attempt.loaded = self._current.setup, self._current.loaded
        attempt.spans.append([self._offset if self.attempts else 0, self._offset])
        self.attempts.append(attempt)
        self._current = attempt

    def _start_training(self, header: Header, stamp: Stamp, iteration: int) -> None:
        if self._current.trains or self._current.has_evaluated:
            self._begin(header, stamp)
        self._training = self._current
        self._current.start, self._current.started = iteration, stamp

    def _take_print(self, header: Header, stamp: Stamp, iteration: int) -> None:
        current, training = self._current, self._training
        is_visitor = not current.trains and (current.has_evaluated or current.setup.argument("eval_only"))
        if training is None or iteration < training.iteration or not (current.trains or is_visitor):
            saved = numbered_iteration(current.loaded)
            is_resumed = saved is not None and saved < iteration and current.setup.argument("resume")
            self._start_training(header, stamp, (saved or 0) + 1 if is_resumed else likely_start(iteration))
            training = self._current
        elif is_visitor and current.results:  # The evaluation is over, and the log is the training's again.
            training.spans.append([self._offset, self._offset])
            self._current = training
        loss = _TOTAL_LOSS.search(header.text)
        training.prints.append(Print(iteration, stamp, loss[1] if loss else ""))
        training.inferences, training.is_evaluating = 0, False
        if self._current is training:
            self._mark(header)
        else:
            training.last = stamp

    def _take_setup(self, text: str, stamp: Stamp) -> None:
        attempt, setup = self._current, self._current.setup
        if found := _PROCESS.fullmatch(text):
            setup.ranks = found[1]
        elif text == "Environment info:":
            self._kept = setup.environment = Message(stamp, text)
        elif text.startswith("Command line arguments: "):
            setup.arguments = text.partition(": ")[2]
        elif text.startswith("Contents of args.config_file="):
            self._kept = setup.source = Message(stamp, text)
        elif text == "Running with full config:":
            self._kept = setup.config = Message(stamp, text)
        elif text.startswith("Unable to serialize the config"):
            setup.could_not_save = True
        elif text.startswith("Full config saved to "):
            setup.directory = str(PurePosixPath(text.removeprefix("Full config saved to ")).parent)
        elif found := _SCALING.fullmatch(text):
            attempt.scaled_batch, attempt.max_iteration = int(found[1]), int(found[2])
        elif (found := _LOADING.fullmatch(text)) and not attempt.trains:
            attempt.loaded = found[1]

    def _take_training(self, text: str, stamp: Stamp) -> None:
        if (training := self._training) is None:
            return
        if text.startswith("Saving checkpoint to "):
            path = PurePosixPath(text.removeprefix("Saving checkpoint to "))
            training.has_saved_final |= path.stem.endswith("_final")
            training.saves.append(LoggedSave(path, training.position(stamp)))
        elif text == "Exception during training:":
            self._kept = Message(stamp, text)
            training.error = training.error or self._kept
        elif text.startswith("Total training time: "):
            training.has_left_loop = True

    def _take_evaluation(self, header: Header, stamp: Stamp) -> None:
        attempt, text = self._current, header.text
        if text.startswith("Start inference on "):
            attempt.has_evaluated = attempt.is_evaluating = True
            attempt.inferences += 1
            self._dataset, self._per_class, self._is_counted = None, {}, False
            if not attempt.trains:
                self._mark(header)
        elif text.startswith("Evaluating predictions with "):
            attempt.is_evaluating = True
        elif text.startswith(("Total inference time", "Evaluation results for ", "No predictions from")):
            attempt.is_evaluating = False
            self._dataset = found[1] if (found := _DATASET.fullmatch(text)) else self._dataset
        elif text.startswith("No evaluator found"):
            attempt.final_evaluations += attempt.position(stamp).is_after_loop
        elif found := _PER_CLASS.fullmatch(text):
            self._kept = self._per_class[found[1]] = Message(stamp, text)
        elif text.startswith("copypaste: "):
            self._take_result(text.removeprefix("copypaste: "), stamp)

    def _take_result(self, text: str, stamp: Stamp) -> None:
        """Take one of three lines: the task, the names of its scores, and their values."""
        attempt = self._current
        if text.startswith("Task: "):
            task, position = text.removeprefix("Task: "), attempt.position(stamp)
            result = LoggedResult(position, self._dataset, task, attempt.loaded, self._per_class.get(task))
            attempt.results.append(result)
            attempt.has_evaluated, self._columns = True, []
        elif self._columns == [] and attempt.results:
            self._columns = text.split(",")
        elif self._columns and attempt.results:
            result = attempt.results[-1]
            with suppress(ValueError):
                result.values = dict(zip(self._columns, map(float, text.split(",")), strict=True))
            attempt.final_evaluations += result.position.is_after_loop and not self._is_counted
            attempt.is_evaluating, self._is_counted, self._columns = False, True, None

    def _mark(self, header: Header) -> None:
        if len(self._current.marks) < _MOST_MARKS:
            self._current.marks.append(header.mark)
