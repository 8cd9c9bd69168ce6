"""The kinds of record that a journal holds, one to a line. Changing a field here changes the format."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict, cast

from .clock import now

Status = Literal["running", "completed", "failed", "stopped"]
Role = Literal["training", "evaluation"]
Split = Literal["train", "test"]
FindingKind = Literal["hang", "non_finite", "out_of_memory", "bad_sample", "slow_rank", "slow_data", "setup"]
Cell = str | int | float | None

HANG_REPORT = "hang report"  # Names a hang's `Text`. In older journals, only this marks it as a finding.
PER_CLASS = "/per class"  # Ends the name of a table that has a row for each class.
THRESHOLDS = "/thresholds"  # Ends the name of a table that has a row for each score threshold.
CONFIG_CHANGES = "config/changes from defaults"  # Names the table of a yacs config's changed keys.
DATA_SETS = "config/data sets"  # Names the table of a run's `Dataset`s.
SET_UP = "config/set-up"  # Names the table of facts about a training.
LOG_LENGTH = 50_000  # The log is cut into `Log` records of about this many characters at most.
_OWN_TABLE = re.compile(
    rf"evaluations|{CONFIG_CHANGES}|{DATA_SETS}|{SET_UP}|training data/instances per class"
    r"|.*/.*(bbox|segm|keypoints|sem_seg|panoptic_seg).*"
    r"/(per class|thresholds|errors|suspect labels|precision-recall|confusion matrix)"
)


class ProcessId(TypedDict):
    """Identifies a process, so that `process.is_alive` can later tell whether it still runs."""

    host: str
    boot: str
    pid: int
    started: str


class TrackerSettings(TypedDict, total=False):
    """The settings that the training process passes to one tracker's uploader. They hold no credential."""

    project: str
    name: str
    tags: list[str]
    id: str  # An existing run in the tracker to report to.
    adopted: bool  # The user opened that run, so its status is not ours to set.
    extra: dict[str, str]  # Settings that only this tracker's backend understands.


def naming_of(settings: TrackerSettings) -> TrackerSettings:
    """Return only the project, name and tags, which apply to any tracker."""
    naming = {key: value for key, value in settings.items() if key in ("project", "name", "tags")}
    return cast(TrackerSettings, naming)


class Box(TypedDict):
    """One box of an `Overlay`."""

    xyxy: list[float]  # In pixels of the overlay's picture.
    class_id: int
    label: str
    score: float | None


class Overlay(TypedDict):
    """An image with nothing drawn on it, and its boxes by layer, for trackers that draw boxes themselves."""

    path: str
    layers: dict[str, list[Box]]


class Curve(TypedDict):
    """A precision-recall curve, as counts at ascending score thresholds.

    Precision is tp / (tp + fp), and recall is tp / positives.
    """

    label: str
    positives: int
    thresholds: list[float]
    tp: list[int]
    fp: list[int]


@dataclass(frozen=True, kw_only=True)
class Record:
    """The base of all records. `kind` names the subclass in the journal, and `time` is in epoch seconds."""

    kind: ClassVar[str]
    time: float = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class Start(Record):
    """The first line of a segment."""

    kind = "start"
    role: Role = "training"
    iteration: int = 0
    max_iteration: int | None = None
    rewind: int | None = None  # What earlier segments hold from this iteration on is abandoned.
    trackers: dict[str, TrackerSettings] = field(default_factory=dict)
    output_dir: str = ""
    process: ProcessId | None = None


@dataclass(frozen=True, kw_only=True)
class End(Record):
    """The last line of a segment, unless its process was killed."""

    kind = "end"
    status: Status
    reason: str = ""
    iteration: int | None = None


@dataclass(frozen=True, kw_only=True)
class Origin(Record):
    """How the job was started, and from which code."""

    kind = "origin"
    command: list[str]  # The script and its arguments.
    wrapper: list[str] = field(default_factory=list)  # Python's arguments before the script, if any.
    cwd: str = ""
    python: str = ""
    script: str = ""  # Absolute; empty in a notebook.
    root: str = ""  # The root of the script's git checkout. Without one, this and the next three are empty.
    repository: str = ""
    branch: str = ""
    commit: str = ""
    # The uncommitted changes or, without a checkout, the script's whole text. Empty if that holds a secret.
    diff: str = ""
    # Where this attempt ran, by short names such as `hosts`, `torch` or `scheduler_job`.
    environment: dict[str, str] = field(default_factory=dict)
    module: str = ""  # The script's name as a module, if `python -m` started it.
    launcher: list[str] = field(default_factory=list)  # Python's arguments for torchrun, with its options.
    omission: str = ""  # A sentence on the code that ran, and that is neither in `commit` nor in `diff`.

    def command_line(self) -> str:
        """Return the shell command that repeats the job in `cwd`. Without a script, it is empty."""
        if not self.script:
            return ""
        script, *arguments = self.command
        program = ["-m", self.module] if self.module else [script]
        return shlex.join(["python", *self.launcher, *self.wrapper, *program, *arguments])


@dataclass(frozen=True, kw_only=True)
class Config(Record):
    kind = "config"
    text: str  # The whole config, as YAML.
    parameters: dict[str, Any]  # Its leaves, by dotted key.


@dataclass(frozen=True, kw_only=True)
class Loaded(Record):
    """Says that the model which is trained or evaluated has loaded its weights from a URL."""

    kind = "loaded"
    url: str  # Without its login and its query.


@dataclass(frozen=True, kw_only=True)
class Log(Record):
    """Lines of the training log."""

    kind = "log"
    iteration: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Summary(Record):
    """Numbers that describe the whole run. A later value replaces an earlier one."""

    kind = "summary"
    values: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Dropped(Record):
    """Counts what a limit or a full disk kept out of the journal."""

    kind = "dropped"
    counts: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class IterationRecord(Record):
    """A record that belongs to one iteration. A resume from that iteration or an earlier one abandons it."""

    iteration: int


@dataclass(frozen=True, kw_only=True)
class Scalars(IterationRecord):
    kind = "scalars"
    values: dict[str, float]  # NaN and infinities included.


@dataclass(frozen=True, kw_only=True)
class Dataset(IterationRecord):
    """A data set that the run has trained or tested on, from this iteration on."""

    kind = "dataset"
    name: str
    split: Split
    images: int
    objects: int
    classes: list[str]  # In the order of the model's class ids.
    digest: str  # Of its images' names and its labels, whatever their order and wherever the images lie.


@dataclass(frozen=True, kw_only=True)
class Evaluated(IterationRecord):
    """Says which weights gave an evaluation's results, so that a later evaluation of them finds those."""

    kind = "evaluated"
    weights: str  # A digest of a few of them, as in `Save`.


@dataclass(frozen=True, kw_only=True)
class Histogram(IterationRecord):
    kind = "histogram"
    name: str
    minimum: float
    maximum: float
    sum: float
    sum_squares: float
    edges: list[float]  # Each bucket's right edge.
    counts: list[float]


@dataclass(frozen=True, kw_only=True)
class Table(IterationRecord):
    kind = "table"
    name: str
    columns: list[str]
    rows: list[list[Cell]]  # None stands for "not defined".


@dataclass(frozen=True, kw_only=True)
class PrecisionRecall(IterationRecord):
    kind = "precision_recall"
    name: str
    curves: list[Curve]


@dataclass(frozen=True, kw_only=True)
class Confusion(IterationRecord):
    kind = "confusion"
    name: str
    labels: list[str]  # In a matrix of detections, the last is the background.
    counts: list[list[int]]  # counts[true][predicted]
    threshold: float | None = None  # Detections count above this score. Older journals lack it.


@dataclass(frozen=True, kw_only=True)
class Text(IterationRecord):
    """Plain text that deserves a place of its own, such as a hang report."""

    kind = "text"
    name: str
    text: str
    finding: FindingKind | None = None  # Set if the text says what is wrong with the training.
    rank: int | None = None  # Set if the finding blames one rank.


@dataclass(frozen=True, kw_only=True)
class File(IterationRecord):
    """A record that refers to a file to upload. `path` is relative to the run's folder."""

    name: str
    path: str


@dataclass(frozen=True, kw_only=True)
class Image(File):
    """A PNG or a JPEG, as the suffix of `path` says."""

    kind = "image"
    width: int
    height: int
    overlay: Overlay | None = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint(File):
    """One of the user's checkpoints, to be uploaded. `name` is its file name without the suffix."""

    kind = "checkpoint"
    fingerprint: str
    config: str = ""
    classes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Artifact(File):
    """The run's own copy of a file that was given to `put_file`. `path` ends with the original's name."""

    kind = "artifact"
    size: int
    sha256: str


@dataclass(frozen=True)
class Entry:
    """A record and its place in the run: its segment's number, and the byte offset where its line ends."""

    segment: int
    offset: int
    record: Record


def per_class_table(dataset: str, task: str) -> str:
    """Return the name of the `Table` that `Run.per_class` reads."""
    return f"{dataset}/{task}{PER_CLASS}"


def is_own_table(name: str) -> bool:
    """Return whether a name is reserved for the library's own tables and charts."""
    return _OWN_TABLE.fullmatch(name) is not None
