"""What is known about a job, and is recorded once for each attempt."""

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
    """Must be made before anything is recorded, since it teaches the redactor the job's secrets."""

    def __init__(self, cfg: Config | None, wrapper: Sequence[str]) -> None:
        self.config = config = None if cfg is None else ConfigSnapshot(cfg)
        self.classes = facts.class_names(config.datasets("train") + config.datasets("test")) if config else []
        self.origin = origin.command_line(wrapper)
        self.gpus: list[str] = []

    def locate(self, hosts: Sequence[str]) -> None:
        """Add where the job runs."""
        self.origin = replace(self.origin, environment=describe_environment(hosts))
        self.gpus = gpu_identities(gpus_in_use())

    def record(self, segment: SegmentWriter, iteration: int) -> None:
        if config := self.config:
            segment.append_later("record the config", lambda: config.records(iteration))
        segment.append_later("record the code", lambda: [origin.with_code(self.origin)])

    def record_sizes(
        self, segment: SegmentWriter, iteration: int, model: Module | None, loader: DataLoader | None
    ) -> None:
        if hasattr(model, "parameters"):
            segment.append(facts.parameter_count(model))
        if loader is not None:
            segment.append_later(
                "count the instances", lambda: facts.instances_per_class(loader, self.classes, iteration)
            )
