"""What is worth knowing once about a job: its config, its model's size and its training data."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from detectron2.data import DatasetFromList, Metadata, MetadataCatalog
from torch.nn import Module
from torch.utils.data import DataLoader

from ..analysis.redacted_config import RedactedConfig, flatten
from ..journal.records import Cell, Config, Record, Summary, Table
from ..upstream import configs, loaders


class ConfigSnapshot(RedactedConfig):
    """A yacs config or a LazyConfig as it was at one moment, with its secrets removed."""

    def __init__(self, cfg: configs.Config) -> None:
        tree = configs.plain(cfg)
        # A LazyConfig's script hands the built model to the optimizer so. That is no setting.
        with suppress(KeyError, TypeError):
            if tree["optimizer"]["params"]["model"][:1] == "<":
                del tree["optimizer"]["params"]["model"]
        super().__init__(tree)
        self._has_defaults = configs.is_yacs(cfg)

    def records(self, iteration: int) -> Iterator[Record]:
        yield Config(text=self.text, parameters=self.parameters)
        if self._has_defaults:
            defaults = dict(flatten(configs.yacs_defaults()))
            rows: list[list[Cell]] = [
                [key, str(defaults[key]) if key in defaults else None, str(value)]
                for key, value in sorted(self.parameters.items())
                if key not in defaults or defaults[key] != value
            ]
            name = "config/changes from defaults"
            yield Table(iteration=iteration, name=name, columns=["key", "default", "value"], rows=rows)


def class_names(datasets: Sequence[str]) -> list[str]:
    """Return the names that a model's class ids index, from the first data set that is registered."""
    for name in datasets:
        if name in MetadataCatalog:
            metadata = MetadataCatalog.get(name)
            things, stuff = (
                list(map(str, metadata.get(f"{kind}_classes", ()))) for kind in ("thing", "stuff")
            )
            return stuff if stuff and (not things or _indexes_stuff(metadata, things, stuff)) else things
    return []


def _indexes_stuff(metadata: Metadata, things: list[str], stuff: list[str]) -> bool:
    """Cityscapes and COCO give both lists to all their data sets, whichever task each is for."""
    task = str(metadata.get("evaluator_type", ""))
    if "panoptic" in task or metadata.get("panoptic_json"):
        # A model such as Mask2Former numbers things and stuff together. Panoptic FPN has a list for each.
        return "sem_seg" in task or set(things) <= set(stuff)
    return "sem_seg" in task or bool(metadata.get("sem_seg_root") and not metadata.get("json_file"))


def parameter_count(model: Module) -> Summary:
    parameters = list(model.parameters())
    return Summary(
        values={
            "parameters": sum(each.numel() for each in parameters),
            "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        }
    )


def instances_per_class(loader: DataLoader, classes: Sequence[str], iteration: int) -> list[Table]:
    """Count in the list that the loader already holds, since the catalog would parse the files again."""
    dataset = loaders.innermost_dataset(loader)
    if not isinstance(dataset, DatasetFromList | list):
        return []
    instances: Counter[int] = Counter()
    images: Counter[int] = Counter()
    for index in range(len(dataset)):
        item = dataset[index]
        annotations = item.get("annotations", ()) if isinstance(item, dict) else ()
        found = [int(each["category_id"]) for each in annotations if not each.get("iscrowd")]
        instances.update(found)
        images.update(set(found))
        if index % 20 == 19:
            time.sleep(0.0001)  # Hands the interpreter back to the training thread.
    if not instances:
        return []
    names = dict(enumerate(classes))
    rows: list[list[Cell]] = [
        [names.get(index, str(index)), instances[index], images[index]]
        for index in sorted({*names, *instances})
    ]
    name, columns = "training data/instances per class", ["class", "instances", "images"]
    return [Table(iteration=iteration, name=name, columns=columns, rows=rows)]
