"""Finding models among a script's objects, asking about them, and recognising their weights by a sample."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch.nn import Module, Parameter

from ..util import digest

Model: TypeAlias = Module | Callable[..., Any]  # `inference_on_dataset` takes any callable.

_WRITES_OF_AN_UNTRAINED = 4  # Initialising and loading write to a parameter too.

_SAMPLED_PARAMETERS = 16


def module_of(model: Model | None) -> Module | None:
    """Return the `nn.Module` behind a model, a predictor or a model's bound method, or else None."""
    holders = (model, getattr(model, "__self__", None), getattr(model, "model", None))
    return next((holder for holder in holders if isinstance(holder, Module)), None)


def unwrapped(model: Module) -> Module:
    """Return the model inside DDP, `torch.compile`, an EMA or test-time augmentation."""
    while len(model._modules) == 1:
        name, inner = next(iter(model._modules.items()))
        if name not in ("module", "_orig_mod") and not is_tta(model):
            break
        model = inner
    return model


def parameters_of(model: Model | None) -> list[Parameter]:
    """Return a model's parameters, without sharded ones, since reading those is a collective."""
    module = module_of(model)
    if module is None:
        return []
    return [each for each in module.parameters() if type(each) is Parameter and not each.is_meta]


def head(parameter: Parameter) -> torch.Tensor:
    """Return a parameter's first few values, on its own device."""
    return parameter.detach().reshape(-1)[:8]


def parameters_left_out(model: Module, missing: Collection[str]) -> dict[str, Parameter]:
    """Return the parameters whose keys are `missing`, by name. A shared one counts if all its keys are."""
    named: dict[str, Parameter] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        named |= module.named_parameters(path, recurse=False)
    given = {id(each) for name, each in named.items() if name not in missing}
    left_out = {id(each) for each in parameters_of(model)} - given
    return {name: each for name, each in model.named_parameters() if id(each) in left_out}


def is_part_of(part: Model | None, whole: Model | None) -> bool:
    """Return whether `whole` has the last parameter of `part`, as a DDP wrapper has its model's."""
    parameters = parameters_of(part)
    return bool(parameters) and any(each is parameters[-1] for each in parameters_of(whole))


def is_tta(model: Model | None) -> bool:
    """Return whether the model does test-time augmentation.

    detectron2 and its projects share no base class for that, so this goes by the names of the classes.
    """
    return any("TTA" in kind.__name__ for kind in type(getattr(model, "module", model)).__mro__)


def path_in(part: Model | None, whole: Module | None) -> str:
    """Return a model's name in an ensemble, such as "teacher". It is empty if the model is all of it."""
    if whole is None or len(parameters_of(part)) == len(parameters_of(whole)):
        return ""
    return next((name.removeprefix("module.") for name, each in whole.named_modules() if each is part), "")


def writes(model: Module) -> list[int]:
    """Return how often each parameter has been written, other than through `.data`. No tensor is read."""
    return [0 if each.is_inference() else each._version for each in parameters_of(model)]


def has_gradients(model: Module) -> bool:
    return any(each.grad is not None for each in parameters_of(model))


def was_updated(model: Module) -> bool:
    """Return whether a model's gradients or write counts show that an optimizer or an EMA has updated it."""
    return has_gradients(model) or max(writes(model), default=0) > _WRITES_OF_AN_UNTRAINED


def is_compiled(model: Module) -> bool:
    """Return whether the module is a wrapper that `torch.compile` has returned."""
    return "_orig_mod" in model._modules


def outermost(candidates: list[Module]) -> list[Module]:
    """Return the candidates that have a `forward` and parameters, without those that are parts of others."""
    whole = [model for model in candidates if type(model).forward is not Module.forward or is_compiled(model)]
    whole = [model for model in whole if next(model.parameters(), None) is not None]
    if len(whole) < 2:
        return whole
    parts = {id(part) for model in whole for part in model.modules() if part is not model}
    return [model for model in whole if id(model) not in parts]


def class_count(model: Module) -> int | None:
    """Return the `num_classes` of a model's ROI heads, or else of any of its parts. None if there is none."""
    heads = [part for name, part in model.named_modules() if name.endswith("roi_heads")]
    counts = [vars(part).get("num_classes") for part in heads or model.modules()]
    return max((count for count in counts if isinstance(count, int)), default=None)


def segmentation_labels(model: Module) -> tuple[int, int] | None:
    """Return the number of classes of a model's semantic segmentation, and the label that it ignores."""
    for head in (part for name, part in model.named_modules() if name.endswith("sem_seg_head")):
        count = getattr(getattr(head, "predictor", None), "out_channels", None)
        ignored = vars(head).get("ignore_value")
        if isinstance(count, int) and isinstance(ignored, int):
            return count, ignored
    return None


def takes_rgb(model: Module) -> bool:
    """Return whether the model's `input_format` is RGB. detectron2's default is BGR."""
    return any(vars(part).get("input_format") == "RGB" for part in model.modules())


def held_by(things: Iterable[object], depth: int = 0) -> list[Module]:
    """Return the models among these objects, and among their attributes down to this depth."""
    return instances_in(things, Module, depth)


def instances_in(things: Iterable[object], kind: Any, depth: int = 0) -> list[Any]:
    """Return the instances of a class, or of several, that `search` finds. Each is returned once."""
    return search(things, lambda thing: issubclass(type(thing), kind), depth)


def search(things: Iterable[object], is_wanted: Callable[[object], bool], depth: int) -> list[Any]:
    """Return the objects that `is_wanted` accepts, among these and their attributes down to this depth.

    Models, classes and Python modules are not looked into. The search reads only `type()` and `__dict__`,
    since `isinstance` or `getattr` would make a lazy proxy load its target. `is_wanted` must do the same.
    """
    found = []
    for thing in things:
        if is_wanted(thing):
            found.append(thing)
        elif depth and not issubclass(type(thing), type | ModuleType | Module):
            with suppress(AttributeError):
                attributes = list(object.__getattribute__(thing, "__dict__").values())
                found += search(attributes, is_wanted, depth - 1)
    return list({id(each): each for each in found}.values())


class Weights:
    """A sample of a model's present weights, on the host. Taking it waits for the device.

    `digest` is the same for a checkpoint and for a model that has loaded it, and is stored in journals. It
    is empty for a model with nothing to go by, such as a plain function.
    """

    def __init__(self, model: Model | None) -> None:
        parameters = parameters_of(model)
        chosen = [*parameters[:: max(1, len(parameters) // _SAMPLED_PARAMETERS)], *parameters[-1:]]
        self._values = [head(each).to("cpu", copy=True) for each in chosen]
        text = repr([values.tolist() for values in self._values])
        self.digest = digest(text) if chosen else ""

    def are_those_of(self, model: Model) -> bool:
        """Return whether the sampled model still has these weights, allowing for a cast such as `half()`."""
        now = Weights(model)
        pairs = zip(self._values, now._values, strict=False)
        return now.digest == self.digest or all(
            torch.equal(then.to(each.dtype), each) for then, each in pairs
        )
