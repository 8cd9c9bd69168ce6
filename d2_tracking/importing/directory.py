"""An untracked job's output directory: its attempts, their configs and their times.

A config is read without building any object in it.
"""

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
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{10})\.")
_OPTS = re.compile(r"""\bopts=(\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|, )*\])""")


class JobDirectory:
    """Reads an output directory and writes nothing. `note` is told what the user should know about it.

    `was_joined` is that of `MetricsReader.split`.
    """

    def __init__(
        self, path: Path, note: Callable[[str], None], was_joined: Callable[[str, int], bool]
    ) -> None:
        self.path = path
        self.note = note
        self._was_joined = was_joined
        self._written_at = 0.0
        self._start_over()

    def _start_over(self) -> None:
        self.log = LogReader(self.path / JOB_LOG)
        self.metrics = MetricsReader(self.path / JOB_METRICS)
        self.other_ranks: dict[str, LogReader] = {}
        self._first_year = 0
        self._size = 0
        self.attempts: list[Attempt] = []

    def read(self) -> bool:
        """Return whether the files have changed. Raise `ValueError` if `metrics.json` is not detectron2's."""
        if self.log.file.was_replaced() or self.metrics.file.was_replaced():
            self._start_over()
        self.metrics.read()  # First, since a row is written after its lines in the log.
        self.log.read()
        for path in sorted(self.path.glob(f"{JOB_LOG}.rank*")):
            self.other_ranks.setdefault(path.name.rpartition("rank")[2], LogReader(path)).read()
        if self.metrics.damaged and not self.metrics.rows:
            raise ValueError(
                f"{self.metrics.file.path} is not as detectron2 writes it: "
                'on each line one JSON object with an "iteration", in UTF-8.'
            )
        size = self.log.file.offset + self.metrics.file.offset
        if size == self._size:
            return False
        self._written_at = time.time()
        if not self._size:
            self._written_at = min(self._written_at, max(self.log.file.modified, self.metrics.file.modified))
        self._size = size
        if self.log.attempts and not self._first_year:
            self._find_year()
        self._split()
        self._find_configs()
        return True

    def note_unread_lines(self) -> None:
        """Name what could not be read, and why."""
        log = self.log
        for file in (log.file, self.metrics.file):
            if b"\r" in file.tail.strip() and not file.offset:
                self.note(
                    f"{file.path.name} is left out: its lines end in carriage returns, not in newlines."
                )
            elif file.tail.strip():
                self.note(f"the last line of {file.path.name} has no newline yet, and waits.")
        if log.file.offset and not log.attempts:
            self.note(f"{JOB_LOG} is left out: no line begins as detectron2's do, in UTF-8.")
        damaged = self.metrics.damaged
        if damaged:
            where = f"{JOB_METRICS}: {len(damaged)}, from line {damaged[0][0]} on"
            self.note(f"lines that are not JSON of numbers in {where}.")

    def damaged_lines(self, attempt: Attempt) -> int:
        """Return how many damaged lines of `metrics.json` lie among or after an attempt's rows."""
        writers = [each for each in self.attempts if each.rows]
        starts = [each.rows[0].offset for each in writers[1:]]
        return sum(writers[bisect(starts, offset)] is attempt for _, offset in self.metrics.damaged)

    def later_training(self, attempt: Attempt) -> Attempt | None:
        return next((each for each in self.attempts[self.attempts.index(attempt) + 1 :] if each.trains), None)

    def time_of(self, stamp: Stamp) -> float:
        return time_of(stamp, self._first_year)

    def began(self, attempt: Attempt) -> float:
        if attempt.name:
            return self.time_of(attempt.began)
        return self.time_of_row(attempt, attempt.rows[0])

    def ended(self, attempt: Attempt) -> float:
        if attempt.name:
            return self.time_of(attempt.last)
        return self.time_of_row(attempt, attempt.rows[-1])

    def time_of_row(self, attempt: Attempt, row: Row) -> float:
        """Return when the log printed a row's iteration, or else an estimate from the time of a step."""
        if attempt.prints:
            return self.time_of((attempt.print_from(row.iteration) or attempt.lines[-1]).stamp)
        if attempt.name:
            return self.time_of(attempt.started) + row.elapsed - attempt.rows[0].elapsed
        return self.metrics.file.modified - self.metrics.rows[-1].elapsed + row.elapsed

    def quiet_seconds(self, attempt: Attempt) -> float:
        """Return how long ago an attempt last wrote. The log may have gone on with another since."""
        seconds = time.time() - self._written_at
        if attempt.name:
            seconds += self.log.last - attempt.last
        return seconds

    def _split(self) -> None:
        """Make the attempts of the log's and of those that only `metrics.json` has, in their order."""
        self.attempts = list(self.log.attempts)
        for attempt in self.attempts:
            attempt.rows = []
            attempt.scores = {}
        # A training that has printed nothing, and began after the last row was written, has none of them.
        last_row = self.log.last + self.metrics.file.modified - self.log.file.modified + 2
        trainings = [
            each for each in self.attempts if each.prints or (each.trains and each.started <= last_row)
        ]
        place = sum((each.started or each.began) <= last_row for each in self.attempts)
        for attempt in reversed(self.metrics.split(trainings, self._was_joined)):
            if attempt.name:
                place = self.attempts.index(attempt)
            else:
                self.attempts.insert(place, attempt)
                self.note(
                    f"no {JOB_LOG} tells of some rows of {JOB_METRICS}, so their dates are assumed: "
                    "they are counted back from when that file was last modified or copied."
                )

    def _find_year(self) -> None:
        """Date the log by its modification time. In a copy, the name of TensorBoard's file has the year."""
        log = self.log
        self._first_year = first_year_of(log.last, log.file.modified)
        lag = log.file.modified - self.time_of(log.last)
        if abs(lag) <= SILENCE_SECONDS:
            return
        opened = _EVENT_FILE.findall(" ".join(path.name for path in self.path.iterdir()))
        started = [each.started for each in log.attempts if each.trains]
        if lag > DAY and opened and started:
            self._first_year = first_year_of(started[-1], int(max(opened)))
        # A copy is newer than the job's last line, in whichever time zone that was written.
        self._written_at = min(self._written_at, self.time_of(log.last) + DAY)
        self.note(
            f"{JOB_LOG} was copied or comes from another time zone, so its dates are assumed to begin in "
            f"{self._first_year} and to be in this machine's time zone. To use another zone, set TZ."
        )

    def _find_configs(self) -> None:
        """Give each attempt the config that it logged. `config.yaml` is only that of the last to save it."""
        saved = None
        try:
            saved = _config_in(to_text((self.path / _CONFIG_FILE).read_bytes()))
        except FileNotFoundError:
            pass
        except ValueError as error:
            self.note(f"{_CONFIG_FILE} is left out: {error}.")
        setups = [attempt.setup for attempt in self.attempts]
        savers = [each for each in setups if each.directory and not each.could_not_save] or setups
        for attempt in self.attempts:
            setup = attempt.setup
            with suppress(SyntaxError, ValueError):
                for opts in _OPTS.findall(setup.arguments):
                    redactor.arguments(ast.literal_eval(opts))  # Learns its secrets, to hide them in the log.
            attempt.config = saved if setup is savers[-1] else None
            if setup.config and (attempt.trains or attempt.has_evaluated):
                with suppress(ValueError):
                    attempt.config = _config_in("\n".join(setup.config))


class _ConfigLoader(yaml.SafeLoader):
    """Reads the Python objects of a LazyConfig as `upstream.configs.plain` gives them, and builds none."""


def _python_object(loader: _ConfigLoader, tag: str, node: yaml.Node) -> Any:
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
        return {"partial": function, **({"args": arguments} if arguments else {}), **keywords}
    elif kind == "object" and not any(str(key.value).startswith("_") for key, _ in node.value):
        # Most likely a dataclass, as `ShapeSpec` is on detectron2's main branch.
        with suppress(yaml.YAMLError):  # It holds itself.
            return loader.construct_mapping(cast(yaml.MappingNode, node), deep=True)
    return f"<{name.rpartition('.')[2]}>"


_ConfigLoader.add_multi_constructor("tag:yaml.org,2002:python/", _python_object)


def parse_config(text: str) -> dict[str, Any]:
    """Return a config in JSON's types. Raise `ValueError`, without quoting it, if the text is none."""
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
    """Parse a config, whose secrets are hidden in every text from then on."""
    return RedactedConfig(parse_config(text))
