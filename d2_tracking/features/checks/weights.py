"""Finding weights that were never loaded, that did not fit the model, or that fit only a part of it."""

import statistics
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch.nn import Module

from ...capture.facts import ConfigSnapshot
from ...core.findings import Mistake
from ...core.placement import Load
from ...upstream import models
from ...util import counted, joined
from .classes import Head, heads_of

# Random weights diverge within a few steps, above all behind frozen batch norms.
_DIVERGENCE = r"Loss became infinite or NaN|Predicted boxes or scores contain Inf/NaN"
_INITIAL_DEVIATION = 0.01  # Of the weights of detectron2's classifiers.
_USED_IN_INFERENCE = {"backbone", "proposal_generator", "roi_heads", "head", "sem_seg_head"}
_MOST_PARTS = 4


def is_untrained(model: Module) -> bool:
    """Return whether every normalisation layer, and most biases, still hold their initial constants.

    That shows in the values, however and whenever weights might have been loaded.
    """
    if _has_trained_norm(model):
        return False
    biases = [part._parameters.get("bias") for part in model.modules() if not _is_norm(part)]
    vectors = list(filter(_is_vector, biases))
    return sum(map(_is_constant, vectors)) > len(vectors) / 2


def _has_trained_norm(model: Module) -> bool:
    for part in filter(_is_norm, model.modules()):
        tensors = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
        if not all(map(_is_constant, filter(_is_vector, tensors))):
            return True
    return False


def _is_norm(part: Module) -> bool:
    return "Norm" in type(part).__name__


def is_new(head: Head) -> bool:
    """Return whether a head is as detectron2 has built it, and so holds no trained or embedded classes."""
    bias = head.classifier.bias
    if not (_is_vector(bias) and _is_constant(bias)):
        return False
    first_class: list[float] = head.classifier.weight[0].flatten().tolist()
    return statistics.pstdev(first_class) < 2 * _INITIAL_DEVIATION


def _is_vector(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # Reading a sharded one is a collective.
    return is_plain and not tensor.is_meta and tensor.dim() == 1 and len(tensor) > 1


def _is_constant(vector: Any) -> bool:
    return len(set(vector.tolist())) == 1


def training_mistake(model: Module, load: Load | None, config: ConfigSnapshot) -> Mistake | None:
    """Find a training that is meant to start from a file's weights, and has none of them."""
    if load:
        return _no_key_matches(model, load, config)
    key = config.weights_key
    if not (config.parameters.get(key) and is_untrained(model)):
        return None
    call = "checkpointer.resume_or_load(train.init_checkpoint)"
    if not config.is_lazy:
        call = "trainer.resume_or_load(resume=False)"
    text = (
        f"{key} names {config.parameters[key]}, but it was never loaded: the model still has its random "
        f'weights. Call {call} before training, or set {key} to "" to train from scratch.'
    )
    return Mistake("weights", text, _DIVERGENCE)


def evaluation_mistake(model: Module, load: Load | None, config: ConfigSnapshot) -> Mistake | None:
    """Find an evaluation of a model that is untrained, or of which a trainable part was not loaded."""
    if load:
        mistake = _no_key_matches(model, load, config) or _part_not_loaded(model, load, config)
        if mistake:
            return mistake
    if not is_untrained(model):
        return None
    key = config.weights_key
    cure = f"Set {key} to a trained checkpoint."
    if config.parameters.get(key) and not load:
        cure = (
            f"{key} names {config.parameters[key]}, but it was never loaded. "
            f"Call DetectionCheckpointer(model).load(cfg.{key}) first."
        )
    return Mistake("weights", f"The evaluated model is untrained: it still has its random weights. {cure}")


def _no_key_matches(model: Module, load: Load, config: ConfigSnapshot) -> Mistake | None:
    parameters = models.parameters_of(model)
    unfit = [*load.effects.unused, *load.effects.file_shapes]
    if not (unfit and parameters) or len(load.left_out) < len(parameters):
        return None
    text = (
        f"No weight was loaded from {load.file.name}: none of its keys, such as {unfit[0]}, fits one of the "
        f"model's, such as {next(iter(load.left_out))}. Set {config.weights_key} to a checkpoint of this "
        "architecture, or rename the file's keys."
    )
    return Mistake("weights", text, _DIVERGENCE)


def _part_not_loaded(model: Module, load: Load, config: ConfigSnapshot) -> Mistake | None:
    """Find trainable parameters that have another shape in the file, or that inference is known to need.

    A model may fetch a frozen part itself, as it does a text encoder. And it may have parts of its own that
    only training uses, such as a discriminator.
    """
    missing = {}
    for name, parameter in still_random(model, load).items():
        is_needed = name in load.effects.file_shapes or not _USED_IN_INFERENCE.isdisjoint(name.split("."))
        if parameter.requires_grad and is_needed:
            missing[name] = parameter
    if not missing:
        return None
    cure = f"Evaluate with the file's own config, or set {config.weights_key} to a checkpoint of this model."
    for head in heads_of(model):
        name = next((name for name in missing if missing[name] is head.classifier.weight), "")
        shape = load.effects.file_shapes.get(name)
        if shape and shape[1:] == head.classifier.weight.shape[1:]:
            count = _classes_with(head, shape[0])
            cure = (
                f"The file has {count} classes and the model {head.count}. Set {head.key(config)} to {count}."
            )
    parts = parts_named(model, missing.values())
    return Mistake("weights", f"A part of the model was not loaded from {load.file.name}: {parts}. {cure}")


def still_random(model: Module, load: Load) -> dict[str, torch.nn.Parameter]:
    """Return the parameters that a load has left out, except parts that came pretrained, as timm's do."""
    left_out = set(map(id, load.left_out.values()))
    for part in model.modules():
        own = set(map(id, part.parameters()))
        if own and own <= left_out and _has_trained_norm(part):
            left_out -= own
    return {name: each for name, each in load.left_out.items() if id(each) in left_out}


def _classes_with(head: Head, outputs: int) -> int:
    """Return how many classes a head of this kind has, if its classifier has so many outputs."""
    own = len(head.classifier.weight)
    if isinstance(head.classifier, torch.nn.Linear):
        return outputs - (own - head.count)  # Without the background.
    return outputs * head.count // own  # A dense head has each class once for each anchor.


def parts_named(model: Module, parameters: Iterable[torch.Tensor]) -> str:
    """Name the largest modules that hold only these parameters, as in "roi_heads.box_predictor"."""
    chosen = set(map(id, parameters))
    names = []
    of_others: set[str] = set()
    for name, parameter in model.named_parameters():
        if id(parameter) in chosen:
            names.append(name)
        else:
            of_others.update(_prefixes(name))
    outermost = (next(each for each in _prefixes(name) if each not in of_others) for name in names)
    parts = list(dict.fromkeys(outermost))
    if len(parts) > _MOST_PARTS:
        parts[_MOST_PARTS:] = [counted(len(parts) - _MOST_PARTS, "more part")]
    return joined(parts)


def _prefixes(name: str) -> Iterable[str]:
    """Return "a", "a.b" and "a.b.c" for "a.b.c"."""
    return accumulate(name.split("."), "{}.{}".format)
