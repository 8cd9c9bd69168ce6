"""What the script has set up: who wants recording, with which trackers and options, and where."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventWriter
from torch.nn import Module
from torch.utils.data import DataLoader

from ..journal.output_dir import OutputDir
from ..journal.records import TrackerSettings
from ..ranks.membership import Ranks
from ..upstream import configs, trainers
from ..upstream.configs import Config
from ..upstream.events import Loop
from .adoption import Adoption, journal_under_agent
from .options import Options, merge_options

Source: TypeAlias = TrainerBase | Config | str | os.PathLike[str]


@dataclass(eq=False)
class Client:
    """A request for recording, made by a writer, a `track` block or a call of `init_clearml`."""

    trackers: dict[str, TrackerSettings]
    options: dict[str, Any] = field(default_factory=dict)
    directory: str | None = None  # None for a block, which records in whichever directory the script uses.
    cfg: Config | None = None
    wrapper: tuple[str, ...] = ()  # See `Origin`.
    writer: weakref.ref[EventWriter] | None = None
    trainer: weakref.ref[TrainerBase] | None = None  # Set if a writer was given a trainer as its source.
    keeps_run_open: bool = False  # Set by `init_clearml`, whose task lasts as long as the script.
    is_spent: bool = False  # Whether the training that a writer was made for has ended.
    is_closed: bool = False  # Whether the writer's `close` has been called.
    pid: int = field(default_factory=os.getpid)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the weak references, which would keep a trainer with our writer from being pickled."""
        return vars(self) | {"writer": None, "trainer": None}

    def serves(self, trainer: TrainerBase) -> bool:
        """Return whether this client's writer was made for the trainer, or is among its writers."""
        writer = self.writer() if self.writer else None
        is_source = self.trainer is not None and self.trainer() is trainer
        return is_source or any(each is writer for each in trainers.writers(trainer))

    def replaces(self, earlier: "Client") -> bool:
        """Return whether `earlier` is a writer for a past training in this client's directory.

        That happens when a notebook's cell is run again.
        """
        if earlier is self or earlier.writer is None or earlier.directory != self.directory:
            return False
        if earlier.is_spent:
            return True
        return bool(self.trainer and earlier.trainer and self.trainer != earlier.trainer)


class Clients:
    """The process's clients, and the trackers and options that they ask for together.

    They are held weakly, so that a writer which the script has dropped asks for nothing more.
    """

    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[Client, None] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._members))

    def __contains__(self, client: Client) -> bool:
        return client in self._members

    def add(self, client: Client) -> None:
        """Add a client in place of those it `replaces`. Raises ValueError if options contradict."""
        kept = [other for other in self if not client.replaces(other)]
        for other in kept:
            if None in (client.directory, other.directory) or client.directory == other.directory:
                merge_options(other.options, client.options)  # Only to raise.
        self._members = weakref.WeakKeyDictionary(dict.fromkeys([*kept, client]))

    def remove(self, client: Client) -> None:
        self._members.pop(client, None)

    @property
    def block(self) -> Client | None:
        """The client of the `track` block, or None outside one."""
        return next((client for client in self if client.directory is None), None)

    @property
    def keep_runs_open(self) -> bool:
        """Whether `init_clearml` wants a run to stay open when its work ends."""
        return any(client.keeps_run_open for client in self)

    @property
    def wrapper(self) -> tuple[str, ...]:
        """The arguments that come before the script under `d2-tracking run`. Otherwise it is empty."""
        return self.block.wrapper if self.block else ()

    def waiting_writers(self) -> list[Client]:
        """Return the writers whose training has not ended. It may not have begun either."""
        return [client for client in self if client.writer and not client.is_spent]

    def of(self, directory: str | None) -> list[Client]:
        """Return the block, if there is one, and then the directory's own clients."""
        chosen = (client for client in self if client.directory in (None, directory))
        return sorted(chosen, key=lambda client: client.directory is not None)

    def options(self, directory: str | None) -> Options:
        """Return the options that hold in an output directory."""
        given: dict[str, Any] = {}
        for client in self.of(directory):
            given = merge_options(given, client.options)
        return Options.resolve(given)

    def output_dir(self, directory: str) -> OutputDir:
        """Return a directory with the place of its journal. Raises ValueError if that would be remote."""
        return OutputDir(directory, self.options(directory).journal_dir or journal_under_agent(directory))

    def has_journal(self, directory: str) -> bool:
        """Return False for a remote directory, unless `journal_dir` gives it a local journal."""
        return "://" not in directory or bool(self.options(directory).journal_dir)

    def trackers(self, directory: str) -> dict[str, TrackerSettings]:
        """Return the trackers that are wanted in a directory. A writer's naming wins over the block's."""
        found: dict[str, TrackerSettings] = {}
        for client in self.of(directory):
            for tracker, naming in client.trackers.items():
                found[tracker] = found.get(tracker, TrackerSettings()) | naming
        return found


class Setup:
    """The clients, output directory, config and rank, which say whether and where work is recorded."""

    def __init__(self) -> None:
        self.clients = Clients()
        self.adoption = Adoption()
        self.ranks = Ranks()
        self.directory: str | None = None  # The output directory that the script has named last.
        self.cfg: Config | None = None  # The config for that directory.
        # The "model" and the "loader" that were seen last. They stand in for those of a plain loop.
        self.latest: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.is_worker = False  # Whether this process was forked in a training, as loader workers are.

    def records(self, directory: str | None = None) -> bool:
        """Return whether this process records what is done in a directory."""
        return not self.is_worker and self.ranks.is_main and not self.clients.options(directory).disabled

    def directory_in_use(self) -> str:
        """Return the output directory that the script has named last, or else detectron2's default."""
        return self.directory or normal_form("output")

    def config_of(self, directory: str, loop: Loop | None = None) -> Config | None:
        """Return the trainer's config, else the one set up for the directory, else the latest writer's."""
        found = []
        if loop:
            found.append(configs.of(loop.trainer))
        if directory == self.directory:
            found.append(self.cfg)
        found += [client.cfg for client in reversed(self.clients.of(directory))]
        return next((cfg for cfg in found if cfg is not None), None)

    def model_of(self, loop: Loop) -> Module | None:
        """Return the loop's model, or else the one that was seen last."""
        return self.latest.get("model") if loop.model is None else loop.model

    def loader_of(self, loop: Loop) -> DataLoader | None:
        """Return the trainer's data loader, or else the training loader that was built last."""
        return getattr(loop.trainer, "data_loader", self.latest.get("loader"))


def normal_form(directory: str | os.PathLike[str]) -> str:
    """Return a local directory's real path, or a URL as it is.

    A "~" is not expanded, since detectron2 makes a folder of that name.
    """
    if "://" in str(directory):
        return str(directory)
    return os.path.realpath(directory)


def directory_of(cfg: Config | None) -> str | None:
    """Return a config's output directory in normal form, or None if it names none."""
    directory = configs.output_dir(cfg)
    return normal_form(directory) if directory else None


def resolve_source(source: Source) -> tuple[str, Config | None]:
    """Return the output directory of a trainer, a config or a path, and its config if it has one."""
    if isinstance(source, str | os.PathLike):
        if not str(source):
            raise ValueError("source is an empty path. Give a trainer, a config or an output directory.")
        return normal_form(os.path.expanduser(source)), None
    cfg = source if configs.is_config(source) else configs.of(source)
    directory = directory_of(cfg)
    if directory:
        return directory, cfg
    if cfg is not None:
        raise ValueError("The config names no output directory: set OUTPUT_DIR, or train.output_dir.")
    if isinstance(source, TrainerBase):
        raise ValueError(
            f"This {type(source).__name__} has no `cfg`. Give its config or output directory instead."
        )
    raise TypeError(
        f"source must be a trainer, a config or an output directory, not {type(source).__name__}."
    )
