"""What is known about a job, and is recorded once for each attempt."""

import weakref
from collections.abc import Sequence
from typing import Any

from ..journal.redaction import Redactor
from . import facts, origin
from .config import ConfigSnapshot
from .recording import Recording


class Description:
    def __init__(self) -> None:
        self.cfg: Any = None
        self.wrapper: Sequence[str] = ()  # See `Origin`.
        self.redactor = Redactor()
        self.config: ConfigSnapshot | None = None
        self.classes: list[str] = []
        # Weak, so that a finished run keeps no model in GPU memory.
        self._parts: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def note(self, **parts: Any) -> None:
        """Takes a `model` and a training `loader`."""
        self._parts.update({name: part for name, part in parts.items() if hasattr(part, "__weakref__")})

    def refresh(self) -> None:
        """Must come before anything is recorded: it teaches the redactor the job's secrets."""
        if self.cfg is not None:
            self.config = ConfigSnapshot(self.cfg, self.redactor)
            self.classes = facts.class_names([*self.config.datasets("train"), *self.config.datasets("test")])
        self._origin = origin.command_line(self.wrapper, self.redactor)

    def record(self, recording: Recording, iteration: int, is_first: bool) -> None:
        config, command, classes = self.config, self._origin, self.classes
        if config:
            recording.jobs.submit("record the config", lambda: recording.append(*config.records(iteration)))
        recording.jobs.submit(
            "record the code", lambda: recording.append(origin.with_code(command, self.redactor))
        )
        if iteration > 0 and not is_first:
            return
        if (model := self._parts.get("model")) is not None and hasattr(model, "parameters"):
            recording.append(facts.parameter_count(model))
        if (loader := self._parts.get("loader")) is not None:
            recording.jobs.submit(
                "count the instances",
                lambda: recording.append(
                    *filter(None, [facts.instances_per_class(loader, classes, iteration)])
                ),
            )
