"""What a tracker's backend implements, and what it may rely on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..journal.records import Entry, Status

# For a tracker that does not acknowledge: says whether the data has arrived by now, and raises if it
# never will. It is asked several times a second, oldest first, so it must limit its own requests.
Receipt = Callable[[], bool]


class Unavailable(Exception):
    """Try again later. The message goes to the training log: give the cause and the cure."""


class Busy(Unavailable):
    """The server has asked for a pause. The loop waits that long, and does not call `open` again."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Refused(Exception):
    """Something in this batch will never be accepted. The loop finds the record and sets it aside."""


class Gone(Exception):
    """The tracker's run was deleted or locked for good. Delivery to it ends."""


@dataclass
class Target:
    """The tracker's side of one run. `id`, `url` and `memory` outlive the uploader."""

    run_id: str
    directory: Path  # The run's folder in the journal.
    project: str | None  # None if the user gave none: the tracker's own setting, else DEFAULT_PROJECT.
    name: str
    tags: list[str]
    key: str  # The same until `sync --new-run`: finds a run again whose creation went unanswered.
    id: str | None = None
    url: str | None = None
    adopted: bool = False  # The user's own run: never set its status, name or project.
    offline: bool = False  # Set by `open`: what is sent stays on this machine, so a server must get it again.
    emptied: bool = False  # Set by `open`: the run has lost what it was sent, so everything goes again.
    in_process: bool = False  # Delivery runs on a thread of the training process.
    hurried: bool = True  # False while training goes on, when nobody waits for a confirmation.
    extra: dict[str, str] = field(default_factory=dict)  # See `TrackerSettings`.
    # The backend's own. JSON; keep it small. A list of texts under "notices" goes to the training log.
    memory: dict[str, Any] = field(default_factory=dict)
    save: Callable[[], None] = lambda: None  # Stores them now. Each confirmed batch does too.
    refuse: Callable[[str, int], None] = lambda why, count: None  # Counts parts of a record left out.
    # For a call that makes many requests: after each answer, so that it is not taken for stuck.
    answered: Callable[[], None] = lambda: None


DEFAULT_PROJECT = "detectron2"


class Backend(ABC):
    """Talks to one tracker about one run. Without its threads and retries, the uploader's loop is:

        backend = MyBackend(target)
        backend.open()
        backend.set_status("running", "")
        for entries in batches_of_the_journal:
            backend.send(entries)
            backend.poll()
        for entry, file in images_artifacts_and_checkpoints:
            backend.upload(entry, file)
        backend.set_status("completed", "")
        backend.close()

    Calls may block, but every request needs a time limit and none may be retried: the loop retries.
    After a crash or a lost reply the same entries come again, with the same times but perhaps in other
    batches, and must not show twice. Any exception but `Refused` and `Gone` counts as `Unavailable`.
    """

    batch_points = 1000  # `send` gets at most this many scalars, unless one record holds more.
    request_seconds = 60.0  # The time limit of a request. A call is not taken for stuck before it has passed.

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def open(self) -> None:
        """Connect, and set `target.id` and `target.url`. With no id yet, create a running run.

        Called first, and again after any failure but an upload's. It leaves an existing run's status alone.
        """

    @abstractmethod
    def send(self, entries: Sequence[Entry]) -> Receipt | None:
        """Deliver any records but `File`s, in order. Returning None confirms them.

        The run may have ended, as when a checkpoint is evaluated later; its status then stays.
        """

    @abstractmethod
    def upload(self, entry: Entry, file: Path) -> Receipt | None:
        """Deliver an `Image`, an `Artifact` or a `Checkpoint`. Copy no checkpoint: `file` is the user's own.

        Images have one thread and the rest another, beside the other calls, so that a slow or broken file
        store holds nothing else back. It may follow the final `set_status`, which is then repeated.
        """

    def upload_document(self, entry: Entry) -> None:  # noqa: B027
        """Deliver as a file a record that `send` gets too, if `TRACKERS` lists its kind under "documents".

        It has a thread of its own, like `upload`.
        """

    @abstractmethod
    def set_status(self, status: Status, reason: str) -> None:
        """Reopen or end the run. Any status may follow any other, or itself.

        Also called for an adopted run, whose status must stay: flush, and note the reason at most.
        """

    def poll(self) -> bool:
        """Called every few seconds while training runs. Return True if a user has aborted the run."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of whatever `open` started, and leave the run's status as it is."""
