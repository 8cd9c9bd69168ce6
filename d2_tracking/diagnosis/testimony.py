"""What one rank can say of its last steps. It is made of JSON's types, since it travels between ranks."""

import socket
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch.nn import Module

from ..compat import models
from ..journal.rules import is_loss
from ..observe.loop import Loop
from ..recording.media import is_on_host
from .batches import Batch, RecentBatches
from .flaws import Inspector
from .samples import Inputs, count_of, name_of, printable, samples_in, size_of

_HISTORY = 50


class SampleFacts(TypedDict):
    name: str
    size: tuple[int, int] | None
    instances: int | None
    flaws: list[str]


class Step(TypedDict):
    iteration: int
    samples: list[SampleFacts]
    losses: dict[str, float]  # Empty if they are on a device that may not be waited for.
    raised: bool  # Whether the model has.
    key: int  # By which its rank finds the batch again; 0 if only its files' names are left.


class Testimony(TypedDict):
    rank: int
    host: str
    steps: list[Step]  # The oldest first.
    history: list[tuple[int, float]]  # The total loss by iteration. Only rank 0 has it, as a rule.
    learning_rate: float | None
    # The rest is known only to a rank that has raised an error, at this iteration.
    raised_at: int | None
    spoilt: list[str]  # The weights that were non-finite already when that iteration began.
    gathered: list[dict[str, float]]  # Each rank's losses there, if the trainer has gathered them.
    subject: str  # What the error says to be non-finite, other than a loss.


def testify(rank: int, loop: Loop, batches: RecentBatches, may_use_device: bool) -> Testimony:
    return Testimony(
        rank=rank,
        host=socket.gethostname(),
        steps=[_step(batch, may_use_device) for batch in batches.near(loop.iteration)],
        history=_history(loop),
        learning_rate=_learning_rate(loop),
        raised_at=None,
        spoilt=[],
        gathered=[],
        subject="",
    )


def describe(sample: Mapping[str, Any], flaws: list[str]) -> SampleFacts:
    return SampleFacts(name=name_of(sample), size=size_of(sample), instances=count_of(sample), flaws=flaws)


def describe_all(inputs: Inputs, model: Module, may_use_device: bool) -> list[SampleFacts]:
    inspector = Inspector(model, may_use_device)
    return [describe(sample, inspector.flaws_of(sample).texts) for sample in samples_in(inputs)]


def numbers(losses: Mapping[Any, torch.Tensor], may_use_device: bool) -> dict[str, float]:
    return {
        printable(str(name)): float(value.item())
        for name, value in losses.items()
        if may_use_device or is_on_host(value)
    }


def spoilt_weights(model: Module) -> list[str]:
    """Return the names of the trained weights that are not finite. This waits for their device."""
    whole = {id(each) for each in models.parameters(model) if each.requires_grad}
    named = ((name, each) for name, each in model.named_parameters() if id(each) in whole)
    return [name.removeprefix("module.") for name, each in named if not torch.isfinite(each.detach()).all()]


def _step(batch: Batch, may_use_device: bool) -> Step:
    inputs = batch.inputs
    if inputs is None:
        samples = [describe({"file_name": file}, []) for file in batch.files if file]
    else:
        samples = describe_all(inputs, batch.model, may_use_device)
    return Step(
        iteration=batch.iteration,
        samples=samples,
        losses=numbers(batch.losses, may_use_device),
        raised=batch.error is not None,
        key=0 if inputs is None else id(batch),
    )


def _history(loop: Loop) -> list[tuple[int, float]]:
    histories = dict(loop.storage.histories())
    names = sorted(filter(is_loss, histories), key=lambda name: "total" not in name)
    values = histories[names[0]].values()[-_HISTORY:] if names else []
    return [(int(iteration), float(value)) for value, iteration in values]


def _learning_rate(loop: Loop) -> float | None:
    if latest := loop.storage.latest().get("lr"):
        return float(latest[0])
    groups = getattr(getattr(loop.trainer, "optimizer", None), "param_groups", ())
    return max((group["lr"] for group in groups if isinstance(group.get("lr"), float)), default=None)
