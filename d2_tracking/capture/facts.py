"""The facts that a run records once: its config, class names, command, environment and sizes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from detectron2.data import Metadata, MetadataCatalog
from torch.nn import Module

from ..analysis.redacted_config import RedactedConfig, flatten
from ..journal.records import CONFIG_CHANGES, Cell, Config, Record, Summary, Table
from ..upstream import configs
from . import origin
from .machine import describe_environment, gpu_identities, gpus_in_use


class Description:
    """A job's config, class names, command and environment, as they were when its run was opened.

    It must be made before anything is recorded, since it teaches the redactor the job's secrets.
    """

    def __init__(self, cfg: configs.Config | None, wrapper: Sequence[str]) -> None:
        self.config: ConfigSnapshot | None = None
        self.classes: list[str] = []
        if cfg is not None:
            self.config = ConfigSnapshot(cfg)
            self.classes = class_names(self.config.datasets("train") + self.config.datasets("test"))
        self.origin = origin.command_line(wrapper)
        self.gpus: list[str] = []

    def add_environment(self, hosts: Sequence[str]) -> None:
        """Add the hosts, versions and GPUs on which the job runs."""
        self.origin = replace(self.origin, environment=describe_environment(hosts))
        self.gpus = gpu_identities(gpus_in_use())


class ConfigSnapshot(RedactedConfig):
    """A yacs config or a LazyConfig as it was at one moment, with its secrets removed."""

    def __init__(self, cfg: configs.Config) -> None:
        tree = configs.plain(cfg)
        # A LazyConfig's script puts the built model under this key, for the optimizer. It is not a setting.
        with suppress(KeyError, TypeError):
            if tree["optimizer"]["params"]["model"][:1] == "<":
                del tree["optimizer"]["params"]["model"]
        super().__init__(tree)
        self._has_defaults = configs.is_yacs(cfg)
        self.is_lazy = configs.is_lazy(cfg)
        self.weights_key = "train.init_checkpoint" if self.is_lazy else "MODEL.WEIGHTS"
        self.rate_key = "optimizer.lr" if self.is_lazy else "SOLVER.BASE_LR"

    def records(self, iteration: int) -> Iterator[Record]:
        """Yield the config's record, and for a yacs config a table of its changes from the defaults."""
        yield Config(text=self.text, parameters=self.parameters)
        if not self._has_defaults:
            return
        defaults = dict(flatten(configs.yacs_defaults()))
        rows: list[list[Cell]] = []
        for key, value in sorted(self.parameters.items()):
            if key not in defaults:
                rows.append([key, None, str(value)])
            elif defaults[key] != value:
                rows.append([key, str(defaults[key]), str(value)])
        yield Table(iteration=iteration, name=CONFIG_CHANGES, columns=["key", "default", "value"], rows=rows)


def class_names(datasets: Sequence[str]) -> list[str]:
    """Return a model's class names in the order of their ids, from the first registered data set."""
    for name in datasets:
        if name in MetadataCatalog:
            metadata = MetadataCatalog.get(name)
            things = list(map(str, metadata.get("thing_classes", ())))
            stuff = list(map(str, metadata.get("stuff_classes", ())))
            if things and stuff and _indexes_stuff(metadata, things, stuff):
                return stuff
            return things or stuff
    return []


def _indexes_stuff(metadata: Metadata, things: list[str], stuff: list[str]) -> bool:
    """Return whether class ids index `stuff_classes`, in a data set that has `thing_classes` too.

    Cityscapes and COCO give both lists to all their data sets, whichever task each is for.
    """
    task = str(metadata.get("evaluator_type", ""))
    if "panoptic" in task or metadata.get("panoptic_json"):
        # A model such as Mask2Former numbers things and stuff together. Panoptic FPN has a list for each.
        return "sem_seg" in task or set(things) <= set(stuff)
    return "sem_seg" in task or bool(metadata.get("sem_seg_root") and not metadata.get("json_file"))


def parameter_count(model: Module) -> Summary:
    """Return the number of a model's parameters, and of those that are trained."""
    parameters = list(model.parameters())
    return Summary(
        values={
            "parameters": sum(each.numel() for each in parameters),
            "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        }
    )
