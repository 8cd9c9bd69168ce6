"""What one rank can say of its last steps, and the parts that every failure report is made of.

`RankEvidence` is made of JSON's types, since it travels between ranks.
"""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module

from ...capture.media import is_on_host
from ...journal.records import FindingKind
from ...journal.rules import main_loss
from ...upstream import models
from ...upstream.events import Loop
from .batches import (
    NAMELESS,
    Batch,
    RecentBatches,
    Sample,
    as_array,
    count_of,
    in_brief,
    instances_of,
    name_of,
    quotable,
    samples_in,
    size_of,
)

_MOST_OF_A_KIND = 3

_HISTORY = 50

_MOST_SAMPLES = 64


@dataclass
class Flaws:
    """The faults that were found in one sample, as sentences for the report."""

    texts: list[str] = field(default_factory=list)
    instances: set[int] = field(default_factory=set)  # The places of those that have one.

    def add(self, wrong: NDArray[np.bool_], what: str, values: NDArray[Any] | None = None) -> None:
        places = np.flatnonzero(wrong).tolist()
        self.instances.update(places)
        for place in places[:_MOST_OF_A_KIND]:
            shown = "" if values is None else ", ".join(f"{each:g}" for each in np.ravel(values[place]))
            self.texts.append(f"instance {place} has {what}" + (f": {shown}" if shown else ""))
        if more := places[_MOST_OF_A_KIND:]:
            self.texts[-1] += f" (as do {len(more)} more)"


class Inspector:
    """Finds non-finite values, empty boxes and labels that the model cannot take in a sample."""

    def __init__(self, model: Module, may_use_device: bool) -> None:
        self._classes, self._segmentation = models.class_count(model), models.segmentation_labels(model)
        self._may_use_device = may_use_device

    def flaws_of(self, sample: Sample) -> Flaws:
        flaws = Flaws()
        for key, array in self._arrays(sample).items():
            if array.dtype.kind == "f" and (count := int((~np.isfinite(array)).sum())):
                what = "pixels" if key == "image" else f"values in {key!r}"
                flaws.texts.append(f"non-finite {what}: {count} of {array.size}")
            elif key == "sem_seg" and self._segmentation:
                count, ignored = self._segmentation
                if wrong := [each for each in np.unique(array) if not 0 <= each < count and each != ignored]:
                    labels = ", ".join(f"{each:g}" for each in wrong[:5])
                    flaws.texts.append(f"sem_seg has a class id out of range (0 to {count - 1}): {labels}")
        for key, array in self._arrays(instances_of(sample)).items():
            if len(array):
                self._check_field(flaws, key, array)
        return flaws

    def _check_field(self, flaws: Flaws, key: str, array: NDArray[Any]) -> None:
        if key == "gt_boxes":
            finite = np.isfinite(array).all(axis=1)
            boxes = np.where(finite[:, None], array, 0)
            sides = boxes[:, 2:4] - (boxes[:, :2] if boxes.shape[1] == 4 else 0)  # Rotated ones give sides.
            flaws.add(~finite, "a non-finite box", array)
            flaws.add(finite & (sides <= 0).any(axis=1), "an empty box", array)
        elif key == "gt_classes" and array.ndim == 1:
            known = f" (0 to {self._classes - 1})" if self._classes else ""
            wrong = (array < 0) | (array >= (self._classes or np.inf))
            flaws.add(wrong, f"a class id out of range{known}", array)
        elif array.dtype.kind == "f":
            flaws.add(~np.isfinite(array.reshape(len(array), -1)).all(axis=1), f"non-finite {key}")

    def _arrays(self, values: Sample) -> dict[str, NDArray[Any]]:
        found = {key: as_array(value, self._may_use_device) for key, value in values.items()}
        return {key: array for key, array in found.items() if array is not None}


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


class RankEvidence(TypedDict):
    """What one rank can say of its last steps."""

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


def gather_evidence(rank: int, loop: Loop, batches: RecentBatches, may_use_device: bool) -> RankEvidence:
    return RankEvidence(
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


def numbers(losses: Mapping[Any, torch.Tensor], may_use_device: bool) -> dict[str, float]:
    return {
        quotable(str(name)): float(value.item())
        for name, value in losses.items()
        if may_use_device or is_on_host(value)
    }


def spoilt_weights(model: Module) -> list[str]:
    """Return the names of the trained weights that are not finite. This waits for their device."""
    whole = {id(each) for each in models.parameters_of(model) if each.requires_grad}
    named = ((name, each) for name, each in model.named_parameters() if id(each) in whole)
    return [name.removeprefix("module.") for name, each in named if not torch.isfinite(each.detach()).all()]


def _step(batch: Batch, may_use_device: bool) -> Step:
    inputs = batch.inputs
    if inputs is None:
        samples = [describe({"file_name": file}, []) for file in batch.files if file]
    else:
        inspector = Inspector(batch.model, may_use_device)
        samples = [describe(sample, inspector.flaws_of(sample).texts) for sample in samples_in(inputs)]
    return Step(
        iteration=batch.iteration,
        samples=samples,
        losses=numbers(batch.losses, may_use_device),
        raised=batch.error is not None,
        key=0 if inputs is None else id(batch),
    )


def _history(loop: Loop) -> list[tuple[int, float]]:
    histories = dict(loop.storage.histories())
    name = main_loss(histories)
    values = histories[name].values()[-_HISTORY:] if name else []
    return [(int(iteration), float(value)) for value, iteration in values]


def _learning_rate(loop: Loop) -> float | None:
    if latest := loop.storage.latest().get("lr"):
        return float(latest[0])
    groups = getattr(getattr(loop.trainer, "optimizer", None), "param_groups", ())
    return max((group["lr"] for group in groups if isinstance(group.get("lr"), float)), default=None)


@dataclass(frozen=True)
class Verdict:
    """Where a training has failed, and why."""

    kind: FindingKind
    rank: int | None  # None unless the evidence is against one rank.
    iteration: int
    what: str  # Such as "loss_mask became NaN".
    samples: Sequence[SampleFacts]
    paragraphs: list[str]
    exhibit: tuple[int, int] | None = None  # The rank and the key of the batch that is to be saved and drawn.
    error: str = ""  # In one line, where `what` does not tell it.
    is_on_all_ranks: bool = False

    def headline(self, ranks: int) -> str:
        where = "" if ranks == 1 or self.rank is None else f"rank {self.rank}: "
        where = "all ranks: " if self.is_on_all_ranks else where
        samples = sorted(self.samples, key=lambda each: not each["flaws"])
        names = [each["name"] for each in samples if each["name"] != NAMELESS]
        on = f", on {in_brief(names)}" if names else ""
        return f"{where}{self.what} at iteration {self.iteration}{on}" + (
            f": {self.error}" * bool(self.error)
        )


def has_flaws(step: Step | None) -> bool:
    return step is not None and any(sample["flaws"] for sample in step["samples"])


def flaw_lines(samples: Sequence[SampleFacts]) -> str:
    flawed = [sample for sample in samples if sample["flaws"]][:_MOST_SAMPLES]
    return "".join(f"\n  {sample['name']}: {flaw}" for sample in flawed for flaw in sample["flaws"])


def listing(title: str, samples: Sequence[SampleFacts]) -> str:
    """Return a paragraph with a line for each sample, or an empty text if there is none."""
    lines = [f"  {', '.join(_columns(sample))}" for sample in samples[:_MOST_SAMPLES]]
    lines += [f"  and {more} more"] if (more := len(samples) - len(lines)) else []
    return "\n".join([f"{title}:", *lines]) if lines else ""


def batch_listings(step: Step, previous: Step | None) -> list[str]:
    """Return the paragraphs about a batch and the one before it."""
    found = [listing(f"The batch of iteration {step['iteration']}", step["samples"])]
    if previous:
        found.append(
            listing(f"The batch before it, of iteration {previous['iteration']}", previous["samples"])
        )
    return found


def size_text(size: Sequence[int]) -> str:
    return f"{size[0]}x{size[1]}"


def _columns(sample: SampleFacts) -> list[str]:
    size, count = sample["size"], sample["instances"]
    return [
        sample["name"],
        *([size_text(size)] if size else []),
        *([] if count is None else [f"{count} instance{'s' * (count != 1)}"]),
        *sample["flaws"][:1],
    ]
