"""Finding a model's classification heads, and the mistakes in how many classes they have and in their order.

Counts are read from the layers and not from the config, whose keys a model need not use.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from detectron2.data import MetadataCatalog
from detectron2.modeling import FastRCNNOutputLayers, ProposalNetwork, RetinaNet
from detectron2.modeling.meta_arch.fcos import FCOS
from torch.nn import Conv2d, Linear, Module

from ...capture.facts import ConfigSnapshot, class_names
from ...core.findings import EVERY_TEST_SET, Mistake
from ...core.placement import Load
from ...upstream import evaluators, models
from ...util import counted, joined
from .labels import Labels

# What torch's losses say of a class id beyond the head's, on a CPU and on a GPU.
_ID_OUT_OF_RANGE = r"Target -?\d+ is out of bounds|Class values must be|device-side assert"
_UNKNOWN_PREDICTION = r"A prediction has class="  # `COCOEvaluator`'s assertion.
_UNKNOWN_PIXELS = r"cannot reshape array of size \d+ into shape \((\d+),\1\)"  # From `SemSegEvaluator`.
_MOST_NAMES = 6


@dataclass(frozen=True)
class Head:
    """A layer that chooses among a fixed number of classes."""

    path: str  # That of the module which has its `num_classes`, such as "roi_heads". Empty for the model.
    yacs_key: str
    classifier: Linear | Conv2d
    count: int
    classifies: Literal["objects", "pixels", "either"]
    ignored: int | None = None  # The label of pixels that no loss counts.

    def key(self, config: ConfigSnapshot) -> str:
        """Return the config's key for the number of classes. A LazyConfig may have several."""
        if not config.is_lazy:
            return self.yacs_key
        prefix = f"model.{self.path}".rstrip(".") + "."
        keys = [key for key in config.parameters if key.startswith(prefix) and key.endswith(".num_classes")]
        return joined([key for key in keys if config.parameters[key] == self.count]) or f"{prefix}num_classes"

    def fitting_counts(self, dataset: str) -> list[int]:
        """Return the numbers of classes that would suit a data set, the usual one first."""
        metadata = MetadataCatalog.get(dataset) if dataset in MetadataCatalog else {}
        things = list(metadata.get("thing_classes") or ())
        stuff = list(metadata.get("stuff_classes") or ())
        counts = []
        if self.classifies != "objects" and stuff:
            # Panoptic models number things and stuff together, or give all things one more class.
            counts += [
                len(stuff),
                len({*things, *stuff}),
                len(things) + len(stuff),
                len(stuff) + bool(things),
            ]
        if self.classifies != "pixels" and things:
            counts.append(len(things))
        usual = len(class_names([dataset]))
        if self.classifies == "either" and usual:
            counts.insert(0, usual)
        return counts


def heads_of(model: Module) -> list[Head]:
    """Return the heads with a fixed set of classes. A frozen or custom classifier may hold any vocabulary."""
    by_kind = defaultdict(list)
    for path, part in model.named_modules():
        head = _head_in(path, part)
        if head and head.classifier.weight.requires_grad:
            by_kind[head.classifies].append(head)
    # A model with heads of several sizes has one for each data set, and we cannot tell which.
    return [heads[0] for _, heads in sorted(by_kind.items()) if len({head.count for head in heads}) == 1]


def _head_in(path: str, part: Module) -> Head | None:
    if isinstance(part, FastRCNNOutputLayers) and type(part).forward is FastRCNNOutputLayers.forward:
        layer: Any = getattr(part, "cls_score", None)
        if type(layer) is Linear:
            owner = path.partition(".box_predictor")[0]
            return Head(owner, "MODEL.ROI_HEADS.NUM_CLASSES", layer, layer.out_features - 1, "objects")
    if isinstance(part, RetinaNet | FCOS):
        layer = getattr(part.head, "cls_score", None)
        if type(layer) is Conv2d:
            return Head(path, "MODEL.RETINANET.NUM_CLASSES", layer, part.num_classes, "objects")
    if path.endswith("sem_seg_head"):
        key = "MODEL.SEM_SEG_HEAD.NUM_CLASSES"
        layer = getattr(part, "predictor", None)
        if isinstance(layer, Conv2d) and _is_detectron2s(part):
            return Head(path, key, layer, layer.out_channels, "pixels", vars(part).get("ignore_value"))
        layer = getattr(layer, "class_embed", None)  # MaskFormer's, with one more output for "no object".
        if type(layer) is Linear and layer.out_features - 1 == vars(part).get("num_classes"):
            return Head(path, key, layer, layer.out_features - 1, "either")
    return None


def is_stock(model: Module) -> bool:
    """Return whether all but the backbone is detectron2's own code, so that labels have their usual use."""
    parts = (part for path, part in model.named_modules() if not path.startswith("backbone"))
    return all(_is_detectron2s(part) or type(part).__module__.startswith("torch.") for part in parts)


def _is_detectron2s(part: Module) -> bool:
    return type(part).__module__.startswith("detectron2.")


def count_mistake(head: Head, dataset: str, labels: Labels | None, config: ConfigSnapshot) -> Mistake | None:
    """Hold a head against its training set's class names, and the labels that are known to reach it.

    A head with fewer classes than the data is only suspected until a label proves it too small, since a
    mapper or a model may merge classes on purpose.
    """
    fitting = head.fitting_counts(dataset)
    examples = labels.examples[head.classifies] if labels else {}
    seen = {class_id: file for class_id, file in examples.items() if class_id != head.ignored}
    subject = f"classes of {head.classifies}"
    if not all(0 <= class_id < head.count for class_id in seen):
        text, is_in_labels = _ids_out_of_range(head, dataset, seen, config)
        return Mistake(subject, text, _ID_OUT_OF_RANGE, EVERY_TEST_SET, is_in_labels)
    # A head that has only a panoptic set's things is suspected too, since its mapper may give it stuff.
    may_lack_stuff = head.classifies == "either" and head.count < len(class_names([dataset]))
    if not fitting or (head.count in fitting and not may_lack_stuff):
        return None
    if seen and max(seen) >= max(fitting):
        return None  # The names are not those of these labels.
    text = f"{_counts(head, dataset, fitting[0])}. Set {head.key(config)} to {fitting[0]}."
    if head.count > fitting[0]:
        return Mistake(subject, text, f"{_UNKNOWN_PREDICTION}|{_UNKNOWN_PIXELS}", EVERY_TEST_SET)
    # MaskFormer's matcher indexes the scores by class id before any loss sees it.
    beyond_scores = rf"index \d+ is out of bounds for dimension \d with size {len(head.classifier.weight)}\b"
    return Mistake(subject, text, f"{_ID_OUT_OF_RANGE}|{beyond_scores}", EVERY_TEST_SET, is_certain=False)


def _ids_out_of_range(
    head: Head, dataset: str, seen: dict[int, str], config: ConfigSnapshot
) -> tuple[str, bool]:
    """Describe class ids that a head lacks. Also return whether the labels are at fault, and not the head.

    `seen` has a file for each id. One is named only if the labels may be at fault.
    """
    wrong = min(seen) if min(seen) < 0 else max(seen)
    place = "outside its range"
    if wrong == head.count and head.classifies == "objects":
        place = "its background"
    key = head.key(config)
    fitting = head.fitting_counts(dataset)
    needed = next((count for count in fitting if count > wrong), None)
    otherwise = ""
    if sorted(seen) == list(range(1, head.count + 1)) and needed in (None, head.count + 1):
        otherwise = ", or number the classes from 0"

    if wrong >= 0 and needed and head.count not in fitting:
        evidence = f"{_counts(head, dataset, needed)}, so labels with the class id {wrong} are {place}."
        return f"{evidence} Set {key} to {needed}{otherwise}.", False
    evidence = (
        f"{dataset} has labels with the class id {wrong}, as in {seen[wrong]}. "
        f"The model has {_classes(head.count)}, so that id is {place}."
    )
    if wrong >= 0 and head.count not in fitting:
        return f"{evidence} Set {key} to {wrong + 1}{otherwise}.", False
    cure = f"Number the classes from 0 to {head.count - 1}"
    if head.classifies == "pixels":
        ignore_key = key.replace("NUM_CLASSES", "IGNORE_VALUE").replace("num_classes", "ignore_value")
        cure += f", or set {ignore_key} to {wrong} if that marks unlabelled pixels"
    return f"{evidence} {cure}.", True


def _counts(head: Head, dataset: str, count: int) -> str:
    return f"The model has {_classes(head.count)} and {dataset} has {count:,}"


def evaluator_mistake(heads: list[Head], evaluator: Any, config: ConfigSnapshot) -> Mistake | None:
    """Find a COCO evaluator that knows fewer classes than the model predicts, and so will raise."""
    dataset = evaluators.dataset_name(evaluator)
    known = len(evaluators.class_of_category(evaluator))
    for head in heads:
        if head.classifies == "objects" and 0 < known < head.count:
            text = (
                f"{_counts(head, str(dataset), known)}. List all of the model's classes in {dataset}, "
                f"or train with {head.key(config)} set to {known}."
            )
            return Mistake(f"classes of {dataset}", text, _UNKNOWN_PREDICTION, str(dataset))
    return None


def order_mistake(model: Module, learnt: list[str], dataset: str, evaluator: Any) -> Mistake | None:
    """Find a test set that gives one of the model's classes another id than it was trained with.

    A script may map the model's classes onto other lists of names. So a list that lacks some, or has more,
    counts only where detectron2's own model and `COCOEvaluator` are known to use the ids as they are.
    """
    names = class_names([dataset])
    if not _share_a_vocabulary(names, learnt):
        return None
    if set(names) != set(learnt) and not _are_ids_used_as_they_are(model, evaluator):
        return None
    return _moved_class(model, learnt, "the model's training set", dataset, misnumbers=dataset)


def checkpoint_order_mistake(model: Module, load: Load, dataset: str) -> Mistake | None:
    """Find a training set that has the very classes of the loaded checkpoint, in another order."""
    if set(class_names([dataset])) != set(load.classes):  # A second stage may teach the head other classes.
        return None
    return _moved_class(model, load.classes, load.file.name, dataset, misnumbers=EVERY_TEST_SET)


def _moved_class(
    model: Module, learnt: list[str], source: str, dataset: str, misnumbers: str
) -> Mistake | None:
    """Find a class whose id in a data set is not the one learnt from `source`, if that matters."""
    heads = heads_of(model)
    if isinstance(model, ProposalNetwork) or [head.count for head in heads] == [1]:
        return None  # It tells no classes apart.
    if not heads and models.class_count(model) is not None:
        return None  # It may change its vocabulary for each data set.
    names = class_names([dataset])
    uses = Counter([*names, *learnt])
    for index, name in enumerate(names):
        if name in learnt and uses[name] == 2 and learnt.index(name) != index:
            text = (
                f"{dataset} has its classes in another order than {source}: {name!r} is class {index} "
                f"there, but was trained as {learnt.index(name)}. Give {dataset} the "
                f"{_key_of(dataset, names)} [{_listed(learnt)}], and number its labels to match."
            )
            return Mistake(f"order of {dataset}", text, misnumbers=misnumbers)
    return None


def untaught_mistake(trained: Labels, tested: Labels, learnt: list[str]) -> Mistake | None:
    """Find the classes of which a test set has objects, and the whole training set has none."""
    names = class_names([tested.name])
    taught = {name for index, name in enumerate(learnt) if trained.objects[index]}
    counts = {name: tested.objects[index] for index, name in enumerate(names)}
    untaught = [name for name, count in counts.items() if count and name not in taught]
    if not (_share_a_vocabulary(names, learnt) and taught and untaught):
        return None
    objects = counted(sum(counts[name] for name in untaught), "object")
    text = (
        f"{tested.name} has {objects} of {_listed(untaught)}, and {trained.name} has none, so none "
        "will be found. Add such objects to the training set, or leave them out of the test set."
    )
    return Mistake(f"untrained classes of {tested.name}", text)


def _share_a_vocabulary(names: list[str], others: list[str]) -> bool:
    """Return whether one list of class names contains the other."""
    return set(names) <= set(others) or set(others) <= set(names)


def _are_ids_used_as_they_are(model: Module, evaluator: Any) -> bool:
    has_stock_coco = any(map(evaluators.is_stock_coco, evaluators.members(evaluator)))
    return has_stock_coco and is_stock(model) and bool(heads_of(model))


def _classes(count: int) -> str:
    return counted(count, "class", "classes")


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_MOST_NAMES]))
    return f"{shown}, ..." if len(names) > _MOST_NAMES else shown


def _key_of(dataset: str, names: list[str]) -> str:
    """Return the name of the metadata's list that holds these classes."""
    things = list(map(str, MetadataCatalog.get(dataset).get("thing_classes") or ()))
    return "thing_classes" if things == names else "stuff_classes"
