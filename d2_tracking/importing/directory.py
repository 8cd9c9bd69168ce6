"""Reads an untracked job's output directory into attempts, and finds their configs and dates."""

import ast
import json
import re
import time
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, cast

import yaml

from ..analysis.redacted_config import RedactedConfig
from ..journal.redaction import redactor
from ..journal.segment import JOB_LOG, JOB_METRICS, SILENCE_SECONDS
from .attempts import DAY, Attempt, Row, Stamp, first_year_of, time_of
from .growing_file import to_text
from .log import LogReader
from .metrics import MetricsReader

_CONFIG_FILE = "config.yaml"
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{10})\.")  # The number is the time of its creation.
# The list of config overrides in a printed `argparse.Namespace`.
_OPTS = re.compile(r"""\bopts=(\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|, )*\])""")


class JobDirectory:
    """The attempts in a job's output directory, as of the last `read`. It never writes to the directory.

    `notify` shows a message to the user. `was_joined` is passed on to `MetricsReader.split`.
    """

    def __init__(
        self, path: Path, notify: Callable[[str], None], was_joined: Callable[[str, int], bool]
    ) -> None:
        self.path = path
        self.notify = notify
        self._was_joined = was_joined
        self._written_at = 0.0  # When the job last wrote to the log or to `metrics.json`.
        self._start_over()

    def _start_over(self) -> None:
        self.log = LogReader(self.path / JOB_LOG)
        self.metrics = MetricsReader(self.path / JOB_METRICS)
        self.other_ranks: dict[str, LogReader] = {}  # By the rank's number.
        self._first_year = 0  # The year in which the log begins, once it is known.
        self._size = 0  # The bytes that have been read of both files.
        self.attempts: list[Attempt] = []

    def read(self) -> bool:
        """Bring `attempts` up to date, and return whether the log or `metrics.json` has changed.

        Raise `ValueError` if `metrics.json` is not detectron2's.
        """
        if self.log.file.was_replaced() or self.metrics.file.was_replaced():
            self._start_over()
        self.metrics.read()  # First, so that the log has the print that comes before each row.
        self.log.read()
        for path in sorted(self.path.glob(f"{JOB_LOG}.rank*")):
            rank = path.name.rpartition("rank")[2]
            self.other_ranks.setdefault(rank, LogReader(path)).read()
        if self.metrics.damaged and not self.metrics.rows:
            raise ValueError(
                f"{self.metrics.file.path} is not as detectron2 writes it: "
                'on each line one JSON object with an "iteration", in UTF-8.'
            )
        size = self.log.file.offset + self.metrics.file.offset
        if size == self._size:
            return False
        self._written_at = time.time()
        if not self._size:  # At the first read, what the files hold may be old.
            self._written_at = min(self._written_at, max(self.log.file.modified, self.metrics.file.modified))
        self._size = size
        if self.log.attempts and not self._first_year:
            self._find_year()
        self._join_files()
        self._find_configs()
        return True

    def report_unread_lines(self) -> None:
        """Tell the user which files and lines could not be read, and why."""
        log = self.log
        for file in (log.file, self.metrics.file):
            if b"\r" in file.tail.strip() and not file.offset:
                self.notify(
                    f"{file.path.name} is left out: its lines end in carriage returns, not in newlines."
                )
            elif file.tail.strip():
                self.notify(f"the last line of {file.path.name} has no newline yet, and waits.")
        if log.file.offset and not log.attempts:
            self.notify(f"{JOB_LOG} is left out: no line begins as detectron2's do, in UTF-8.")
        damaged = self.metrics.damaged
        if damaged:
            self.notify(
                f"lines that are not JSON of numbers in {JOB_METRICS}: {len(damaged)}, "
                f"from line {damaged[0][0]} on."
            )

    def damaged_lines(self, attempt: Attempt) -> int:
        """Return how many damaged lines of `metrics.json` lie among or directly after an attempt's rows."""
        writers = [each for each in self.attempts if each.rows]
        starts = [each.rows[0].offset for each in writers[1:]]
        return sum(writers[bisect(starts, offset)] is attempt for _, offset in self.metrics.damaged)

    def later_training(self, attempt: Attempt) -> Attempt | None:
        """Return the first training that follows an attempt, or None."""
        later = self.attempts[self.attempts.index(attempt) + 1 :]
        return next((each for each in later if each.trains), None)

    def time_of(self, stamp: Stamp) -> float:
        """Return a stamp of the log as seconds since the epoch."""
        return time_of(stamp, self._first_year)

    def began(self, attempt: Attempt) -> float:
        """Return the time of an attempt's first line, or without a log, of its first row."""
        if attempt.name:
            return self.time_of(attempt.first_stamp)
        return self.time_of_row(attempt, attempt.rows[0])

    def ended(self, attempt: Attempt) -> float:
        """Return the time of an attempt's latest line, or without a log, of its latest row."""
        if attempt.name:
            return self.time_of(attempt.last_stamp)
        return self.time_of_row(attempt, attempt.rows[-1])

    def time_of_row(self, attempt: Attempt, row: Row) -> float:
        """Return when a row was written, which is when the log printed its iteration.

        Without prints, the time is estimated from the duration of the steps. It is counted on from the
        training's start, or without a log, back from when `metrics.json` was last modified.
        """
        if attempt.prints:
            return self.time_of((attempt.print_from(row.iteration) or attempt.lines[-1]).stamp)
        if attempt.name:
            return self.time_of(attempt.start_stamp) + row.elapsed - attempt.rows[0].elapsed
        return self.metrics.file.modified - self.metrics.rows[-1].elapsed + row.elapsed

    def quiet_seconds(self, attempt: Attempt) -> float:
        """Return how long ago an attempt last wrote. Later attempts may have written to the log since."""
        seconds = time.time() - self._written_at
        if attempt.name:
            seconds += self.log.last_stamp - attempt.last_stamp
        return seconds

    def _join_files(self) -> None:
        """Give the log's attempts their rows, and insert the attempts that only `metrics.json` has."""
        self.attempts = list(self.log.attempts)
        for attempt in self.attempts:
            attempt.rows = []
            attempt.scores = {}
        # When the last row was written, as a stamp of the log, with two seconds to spare.
        last_row = self.log.last_stamp + self.metrics.file.modified - self.log.file.modified + 2
        # A training that has printed nothing, and began after that, cannot have written a row.
        trainings = [
            each for each in self.attempts if each.prints or (each.trains and each.start_stamp <= last_row)
        ]
        # An unlogged attempt goes before the next logged one with rows, or else before any that began later.
        place = sum((each.start_stamp or each.first_stamp) <= last_row for each in self.attempts)
        for attempt in reversed(self.metrics.split(trainings, self._was_joined)):
            if attempt.name:
                place = self.attempts.index(attempt)
            else:
                self.attempts.insert(place, attempt)
                self.notify(
                    f"no {JOB_LOG} tells of some rows of {JOB_METRICS}, so their dates are assumed: "
                    "they are counted back from when that file was last modified or copied."
                )

    def _find_year(self) -> None:
        """Find the year in which the log begins, from its modification time.

        Copying changes that time. The year then comes from the name of TensorBoard's event file, if any.
        """
        log = self.log
        self._first_year = first_year_of(log.last_stamp, log.file.modified)
        lag = log.file.modified - self.time_of(log.last_stamp)
        if abs(lag) <= SILENCE_SECONDS:
            return
        event_times = _EVENT_FILE.findall(" ".join(path.name for path in self.path.iterdir()))
        start_stamps = [each.start_stamp for each in log.attempts if each.trains]
        if lag > DAY and event_times and start_stamps:
            self._first_year = first_year_of(start_stamps[-1], int(max(event_times)))
        # A fresh copy is no sign of life. In any time zone, the job last wrote within a day of this stamp.
        self._written_at = min(self._written_at, self.time_of(log.last_stamp) + DAY)
        self.notify(
            f"{JOB_LOG} was copied or comes from another time zone, so its dates are assumed to begin in "
            f"{self._first_year} and to be in this machine's time zone. To use another zone, set TZ."
        )

    def _find_configs(self) -> None:
        """Give each attempt its config, and teach the redactor the secrets in its command line.

        A yacs config is in the log. Every process overwrites `config.yaml`, so that file counts only for the
        last process that has saved it.
        """
        saved = None
        try:
            saved = _config_in(to_text((self.path / _CONFIG_FILE).read_bytes()))
        except FileNotFoundError:
            pass
        except ValueError as error:
            self.notify(f"{_CONFIG_FILE} is left out: {error}.")
        setups = [attempt.setup for attempt in self.attempts]
        savers = [each for each in setups if each.directory and not each.could_not_save] or setups
        for attempt in self.attempts:
            setup = attempt.setup
            with suppress(SyntaxError, ValueError):
                for opts in _OPTS.findall(setup.arguments):
                    redactor.arguments(ast.literal_eval(opts))
            attempt.config = saved if setup is savers[-1] else None
            if setup.config and (attempt.trains or attempt.has_evaluated):
                with suppress(ValueError):
                    attempt.config = _config_in("\n".join(setup.config))


class _ConfigLoader(yaml.SafeLoader):
    """Loads a saved LazyConfig without importing or building the Python objects that its tags name."""


def _python_object(loader: _ConfigLoader, tag: str, node: yaml.Node) -> Any:
    """Return the plain value of a `!!python/KIND:NAME` node, as `upstream.configs.plain` gives it live."""
    kind, _, name = tag.partition(":")
    if isinstance(node, yaml.ScalarNode):
        return name or node.value
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        if name.startswith("pathlib."):
            return str(PurePosixPath(*items))
        if name == "torch.device":
            return ":".join(map(str, items))
        if kind in ("tuple", "object/new"):  # The latter is a named tuple.
            return items
    elif name == "functools.partial" and isinstance(node, yaml.MappingNode):
        function, arguments, keywords, *_ = loader.construct_mapping(node, deep=True)["state"]
        if arguments:
            return {"partial": function, "args": arguments, **keywords}
        return {"partial": function, **keywords}
    elif kind == "object" and not any(str(key.value).startswith("_") for key, _ in node.value):
        # Most likely a dataclass, as `ShapeSpec` is on detectron2's main branch.
        with suppress(yaml.YAMLError):  # The object contains itself.
            return loader.construct_mapping(cast(yaml.MappingNode, node), deep=True)
    return f"<{name.rpartition('.')[2]}>"


_ConfigLoader.add_multi_constructor("tag:yaml.org,2002:python/", _python_object)


def parse_config(text: str) -> dict[str, Any]:
    """Parse a saved config into JSON's types.

    Raise `ValueError` if the text is no config. The message quotes none of it, since it may hold a secret.
    """
    try:
        tree = yaml.load(text, _ConfigLoader)
        tree = json.loads(json.dumps(tree, default=str), parse_constant=lambda word: str(float(word)))
    except yaml.MarkedYAMLError as error:
        where = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not valid YAML{where}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("it is not YAML in UTF-8") from None
    if not isinstance(tree, dict) or not tree:
        raise ValueError("it has no keys")
    return tree


@lru_cache(maxsize=256)
def _config_in(text: str) -> RedactedConfig:
    """Parse and redact a config. From then on, the redactor hides its secrets in every text."""
    return RedactedConfig(parse_config(text))
