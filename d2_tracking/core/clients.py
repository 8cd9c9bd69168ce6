"""Who has asked for recording, with which trackers and options, and what the script has set up."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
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
    """A writer, a `track` block or a call of `init_clearml`, as `Job` knows it."""

    trackers: dict[str, TrackerSettings]
    options: dict[str, Any] = field(default_factory=dict)
    directory: str | None = None  # None for a block, which records in whichever directory the script uses.
    cfg: Config | None = None
    wrapper: tuple[str, ...] = ()  # See `Origin`.
    writer: weakref.ref[EventWriter] | None = None
    trainer: weakref.ref[TrainerBase] | None = None
    keeps_run_open: bool = False
    is_spent: bool = False  # Whether the training that a writer was made for has ended.
    is_closed: bool = False
    pid: int = field(default_factory=os.getpid)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the weak references, which would keep a trainer with our writer from being pickled."""
        return vars(self) | {"writer": None, "trainer": None}

    def serves(self, trainer: TrainerBase) -> bool:
        """Return whether this is one of the trainer's writers."""
        writer = self.writer() if self.writer else None
        is_source = self.trainer is not None and self.trainer() is trainer
        return is_source or any(each is writer for each in trainers.writers(trainer))

    def replaces(self, earlier: "Client") -> bool:
        """Return whether `earlier` was for another training in this directory, as when a cell runs again."""
        if earlier is self or earlier.writer is None or earlier.directory != self.directory:
            return False
        return earlier.is_spent or bool(self.trainer and earlier.trainer and self.trainer != earlier.trainer)


class Clients:
    """Holds them weakly, so that a writer which the script has dropped asks for nothing more."""

    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[Client, None] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._members))

    def add(self, client: Client) -> None:
        """Raises ValueError if its options contradict another client's."""
        kept = [other for other in self if not client.replaces(other)]
        for other in kept:
            if None in (client.directory, other.directory) or client.directory == other.directory:
                merge_options(other.options, client.options)
        self._members = weakref.WeakKeyDictionary(dict.fromkeys([*kept, client]))

    def remove(self, client: Client) -> None:
        self._members.pop(client, None)

    @property
    def block(self) -> Client | None:
        return next((client for client in self if client.directory is None), None)

    @property
    def keep_runs_open(self) -> bool:
        return any(client.keeps_run_open for client in self)

    @property
    def wrapper(self) -> tuple[str, ...]:
        return self.block.wrapper if self.block else ()

    def waiting_writers(self) -> list[Client]:
        return [client for client in self if client.writer and not client.is_spent]

    def of(self, directory: str | None) -> list[Client]:
        """Return the block, if there is one, and then the directory's own clients."""
        chosen = (client for client in self if client.directory in (None, directory))
        return sorted(chosen, key=lambda client: client.directory is not None)

    def options(self, directory: str | None) -> Options:
        return Options.resolve(reduce(merge_options, (client.options for client in self.of(directory)), {}))

    def output_dir(self, directory: str) -> OutputDir:
        return OutputDir(directory, self.options(directory).journal_dir or journal_under_agent(directory))

    def trackers(self, directory: str) -> dict[str, TrackerSettings]:
        found: dict[str, TrackerSettings] = {}
        for client in self.of(directory):
            for tracker, naming in client.trackers.items():
                found[tracker] = found.get(tracker, TrackerSettings()) | naming
        return found


class Setup:
    """What the script has asked for and made so far, which says whether and where its work is recorded."""

    def __init__(self) -> None:
        self.clients = Clients()
        self.adoption = Adoption()
        self.ranks = Ranks()
        self.directory: str | None = None  # The output directory that the script has named last,
        self.cfg: Config | None = None  # and its config.
        self.latest: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # Model, loader.
        self.is_worker = False  # Whether this process was forked in a training, as loader workers are.

    def records(self, directory: str | None = None) -> bool:
        """Return whether this process records what is done in a directory."""
        return not self.is_worker and self.ranks.is_main and not self.clients.options(directory).disabled

    def directory_in_use(self) -> str:
        return self.directory or normal_form("output")

    def config_of(self, directory: str, loop: Loop | None = None) -> Config | None:
        """Return the trainer's config, else the one set up for the directory, else the latest writer's."""
        found = [loop and configs.of(loop.trainer)]
        if directory == self.directory:
            found.append(self.cfg)
        found += [client.cfg for client in reversed(self.clients.of(directory))]
        return next((cfg for cfg in found if cfg is not None), None)

    def model_of(self, loop: Loop) -> Module | None:
        return self.latest.get("model") if loop.model is None else loop.model

    def loader_of(self, loop: Loop) -> DataLoader | None:
        return getattr(loop.trainer, "data_loader", self.latest.get("loader"))


def normal_form(directory: str | os.PathLike[str]) -> str:
    """Resolve a local directory. A "~" stays, since detectron2 makes a folder of that name."""
    return str(directory) if "://" in str(directory) else os.path.realpath(directory)


def directory_of(cfg: Config | None) -> str | None:
    directory = configs.output_dir(cfg)
    return normal_form(directory) if directory else None


def examine(source: Source) -> tuple[str, Config | None]:
    """Return the output directory of a trainer, a config or a path, and its config if it has one."""
    if isinstance(source, str | os.PathLike):
        if not str(source):
            raise ValueError("source is an empty path. Give a trainer, a config or an output directory.")
        return normal_form(os.path.expanduser(source)), None
    cfg = source if configs.is_config(source) else configs.of(source)
    if directory := directory_of(cfg):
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
