"""What a journal's lines can say. Changing a field here changes the format."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict, cast

from .clock import now

Status = Literal["running", "completed", "failed", "stopped"]
Role = Literal["training", "evaluation"]
FindingKind = Literal["hang", "non_finite", "out_of_memory", "bad_sample", "slow_rank", "slow_data"]
Cell = str | int | float | None

HANG_REPORT = "hang report"  # The name of such a `Text`. In older journals, nothing else marks it a finding.
PER_CLASS = "/per class"  # Ends the name of a table that has a row for each class.
LOG_LENGTH = 50_000  # The log is cut into `Log` records of about this many characters at most.
_OWN_TABLE = re.compile(
    r"evaluations|config/changes from defaults|training data/instances per class"
    r"|.*/.*(bbox|segm|keypoints|sem_seg|panoptic_seg).*"
    r"/(per class|errors|suspect labels|precision-recall|confusion matrix)"
)


class ProcessId(TypedDict):
    """Enough to tell later, on the same machine, whether this very process still runs."""

    host: str
    boot: str
    pid: int
    started: str


class TrackerSettings(TypedDict, total=False):
    """What the training process knows about one tracker. Never a credential."""

    project: str
    name: str
    tags: list[str]
    id: str  # The tracker's run exists already: report to it.
    adopted: bool  # The user opened that run, so its status is not ours to set.
    extra: dict[str, str]  # Known to that tracker's backend alone.


def naming_of(settings: TrackerSettings) -> TrackerSettings:
    """The part that suits any tracker."""
    return cast(
        TrackerSettings, {key: value for key, value in settings.items() if key in ("project", "name", "tags")}
    )


class Box(TypedDict):
    xyxy: list[float]  # In pixels of the overlay's picture.
    class_id: int
    label: str
    score: float | None


class Overlay(TypedDict):
    """An image with nothing drawn on it, for trackers that draw boxes themselves."""

    path: str
    layers: dict[str, list[Box]]


class Curve(TypedDict):
    """Counts at ascending score thresholds. Precision is tp / (tp + fp); recall is tp / positives."""

    label: str
    positives: int
    thresholds: list[float]
    tp: list[int]
    fp: list[int]


@dataclass(frozen=True, kw_only=True)
class Record:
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
    root: str = ""  # Of the git checkout that holds the script. It and the next three are empty without one.
    repository: str = ""
    branch: str = ""
    commit: str = ""
    diff: str = ""  # Without a checkout, the script's whole text. Empty if it holds a secret.
    # Where this attempt ran, by short names such as `hosts`, `torch` or `scheduler_job`.
    environment: dict[str, str] = field(default_factory=dict)
    module: str = ""  # The script's name as a module, if `python -m` started it.
    launcher: list[str] = field(default_factory=list)  # Python's arguments for torchrun, with its options.


@dataclass(frozen=True, kw_only=True)
class Config(Record):
    kind = "config"
    text: str  # The whole config, as YAML.
    parameters: dict[str, Any]  # Its leaves, by dotted key.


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
    """Belongs to one iteration, so a resume from an earlier one abandons it."""

    iteration: int


@dataclass(frozen=True, kw_only=True)
class Scalars(IterationRecord):
    kind = "scalars"
    values: dict[str, float]  # NaN and infinities included.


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
    threshold: float | None = None  # Detections count from this score on. Older journals lack it.


@dataclass(frozen=True, kw_only=True)
class Text(IterationRecord):
    """Plain text that deserves a place of its own, such as a hang report."""

    kind = "text"
    name: str
    text: str
    finding: FindingKind | None = None  # Set if it says what is wrong with the training,
    rank: int | None = None  # and if that is one rank's doing.


@dataclass(frozen=True, kw_only=True)
class File(IterationRecord):
    """Stands for a file. `path` is relative to the run's folder."""

    name: str
    path: str


@dataclass(frozen=True, kw_only=True)
class Image(File):
    """A PNG."""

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
    """A record and its place. Within a segment, `offset` (where its line ends) only grows."""

    segment: int
    offset: int
    record: Record


def per_class_table(dataset: str, task: str) -> str:
    """The name of the `Table` that `Run.per_class` reads."""
    return f"{dataset}/{task}{PER_CLASS}"


def is_own_table(name: str) -> bool:
    """Whether the library gives this name to one of its tables or charts. No user's table gets it."""
    return _OWN_TABLE.fullmatch(name) is not None
