"""`Description`: the config, command, code and environment that a run records once for each attempt."""

from collections.abc import Sequence
from dataclasses import replace

from torch.nn import Module
from torch.utils.data import DataLoader

from ..capture import facts, origin
from ..capture.facts import ConfigSnapshot
from ..capture.machine import describe_environment, gpu_identities, gpus_in_use
from ..upstream.configs import Config
from .segment_writer import SegmentWriter


class Description:
    """A job's config, class names, command and environment, as they were when its run was opened.

    It must be made before anything is recorded, since it teaches the redactor the job's secrets.
    """

    def __init__(self, cfg: Config | None, wrapper: Sequence[str]) -> None:
        self.config: ConfigSnapshot | None = None
        self.classes: list[str] = []
        if cfg is not None:
            self.config = ConfigSnapshot(cfg)
            self.classes = facts.class_names(self.config.datasets("train") + self.config.datasets("test"))
        self.origin = origin.command_line(wrapper)
        self.gpus: list[str] = []

    def add_environment(self, hosts: Sequence[str]) -> None:
        """Add the hosts, versions and GPUs on which the job runs."""
        self.origin = replace(self.origin, environment=describe_environment(hosts))
        self.gpus = gpu_identities(gpus_in_use())

    def record(self, segment: SegmentWriter, iteration: int) -> None:
        """Record the config and the state of the code, on the segment's encoder thread."""
        config = self.config
        if config:
            segment.append_later("record the config", lambda: config.records(iteration))
        segment.append_later("record the code", lambda: [origin.with_code(self.origin)])

    def record_sizes(
        self, segment: SegmentWriter, iteration: int, model: Module | None, loader: DataLoader | None
    ) -> None:
        """Record the model's number of parameters, and the training set's instances per class."""
        if hasattr(model, "parameters"):
            segment.append(facts.parameter_count(model))
        if loader is not None:
            segment.append_later(
                "count the instances", lambda: facts.instances_per_class(loader, self.classes, iteration)
            )
