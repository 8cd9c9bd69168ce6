"""Describes one rank's last batches and their flaws, and formats the parts that failure reports share.

`RankEvidence` holds only JSON's types, since it is sent between ranks. With `may_use_device=False`, no
function here reads a tensor on a GPU, which could raise after a CUDA error or block behind a collective.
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
from ...capture.samples import (
    NAMELESS,
    Sample,
    as_array,
    count_of,
    instances_of,
    name_of,
    quotable,
    samples_in,
    size_of,
)
from ...journal.records import FindingKind
from ...journal.rules import main_loss
from ...upstream import models
from ...upstream.events import Loop
from .batches import Batch, RecentBatches, in_brief

_MOST_OF_A_KIND = 3  # Instances of one sample that are listed for the same flaw.
_HISTORY_LENGTH = 50
_MOST_SAMPLES = 64


@dataclass
class Flaws:
    """The flaws of one sample, as phrases for the report."""

    texts: list[str] = field(default_factory=list)
    instances: set[int] = field(default_factory=set)  # The indices of the flawed instances.

    def add(self, is_flawed: NDArray[np.bool_], what: str, values: NDArray[Any] | None = None) -> None:
        """Note the instances for which `is_flawed` is true, and quote their rows of `values`."""
        indices = np.flatnonzero(is_flawed).tolist()
        self.instances.update(indices)
        for index in indices[:_MOST_OF_A_KIND]:
            text = f"instance {index} has {what}"
            if values is not None:
                text += ": " + ", ".join(f"{each:g}" for each in np.ravel(values[index]))
            self.texts.append(text)
        if len(indices) > _MOST_OF_A_KIND:
            self.texts[-1] += f" (as do {len(indices) - _MOST_OF_A_KIND} more)"


class Inspector:
    """Checks samples for non-finite values, empty boxes and class ids that the model does not have."""

    def __init__(self, model: Module, may_use_device: bool) -> None:
        self._class_count = models.class_count(model)
        self._segmentation_labels = models.segmentation_labels(model)
        self._may_use_device = may_use_device

    def flaws_of(self, sample: Sample) -> Flaws:
        flaws = Flaws()
        for key, array in self._arrays(sample).items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                what = "pixels" if key == "image" else f"values in {key!r}"
                flaws.texts.append(f"non-finite {what}: {(~np.isfinite(array)).sum()} of {array.size}")
            elif key == "sem_seg" and self._segmentation_labels:
                count, ignored = self._segmentation_labels
                wrong = [each for each in np.unique(array) if not 0 <= each < count and each != ignored]
                if wrong:
                    labels = ", ".join(f"{each:g}" for each in wrong[:5])
                    flaws.texts.append(f"sem_seg has a class id out of range (0 to {count - 1}): {labels}")
        for key, array in self._arrays(instances_of(sample)).items():
            if len(array):
                self._check_field(flaws, key, array)
        return flaws

    def _check_field(self, flaws: Flaws, key: str, array: NDArray[Any]) -> None:
        """Check one field of a sample's `Instances`. The array has a row for each instance."""
        if key == "gt_boxes":
            is_finite = np.isfinite(array).all(axis=1)
            boxes = np.where(is_finite[:, None], array, 0)
            sides = boxes[:, 2:4]  # A rotated box has its width and height here.
            if boxes.shape[1] == 4:
                sides = sides - boxes[:, :2]
            flaws.add(~is_finite, "a non-finite box", array)
            flaws.add(is_finite & (sides <= 0).any(axis=1), "an empty box", array)
        elif key == "gt_classes" and array.ndim == 1:
            what = "a class id out of range"
            if self._class_count:
                what += f" (0 to {self._class_count - 1})"
            flaws.add((array < 0) | (array >= (self._class_count or np.inf)), what, array)
        elif array.dtype.kind == "f":
            flaws.add(~np.isfinite(array.reshape(len(array), -1)).all(axis=1), f"non-finite {key}")

    def _arrays(self, values: Sample) -> dict[str, NDArray[Any]]:
        arrays = {key: as_array(value, self._may_use_device) for key, value in values.items()}
        return {key: array for key, array in arrays.items() if array is not None}


class SampleFacts(TypedDict):
    """What a report says about one sample."""

    name: str
    size: tuple[int, int] | None
    instances: int | None
    flaws: list[str]


class BatchFacts(TypedDict):
    """What a report says about one call of the model."""

    iteration: int
    samples: list[SampleFacts]
    losses: dict[str, float]  # Empty if they are on a device that may not be used.
    raised: bool  # Whether the model raised an error.
    key: int  # The `id` by which its rank finds the `Batch` again. 0 if the inputs have been released.


class RankEvidence(TypedDict):
    """What one rank knows about its last steps."""

    rank: int
    host: str
    batches: list[BatchFacts]  # The oldest first.
    history: list[tuple[int, float]]  # The total loss by iteration. Only rank 0 has it, as a rule.
    learning_rate: float | None
    # Only a rank that has raised an error fills in the rest.
    raised_at: int | None  # The iteration.
    bad_weights: list[str]  # The parameters that were already non-finite when that iteration began.
    gathered_losses: list[dict[str, float]]  # Each rank's in that iteration, if the trainer gathered them.
    subject: str  # What the error says is non-finite, if that is not a loss.


def gather_evidence(rank: int, loop: Loop, recent: RecentBatches, may_use_device: bool) -> RankEvidence:
    """Return the evidence that any rank can give, whether or not it has raised."""
    return RankEvidence(
        rank=rank,
        host=socket.gethostname(),
        batches=[_describe_batch(batch, may_use_device) for batch in recent.near(loop.iteration)],
        history=_loss_history(loop),
        learning_rate=_learning_rate(loop),
        raised_at=None,
        bad_weights=[],
        gathered_losses=[],
        subject="",
    )


def describe(sample: Sample, flaws: list[str]) -> SampleFacts:
    return SampleFacts(name=name_of(sample), size=size_of(sample), instances=count_of(sample), flaws=flaws)


def read_losses(losses: Mapping[Any, torch.Tensor], may_use_device: bool) -> dict[str, float]:
    """Return the losses as numbers, leaving out any on a device that may not be used."""
    return {
        quotable(str(name)): float(value.item())
        for name, value in losses.items()
        if may_use_device or is_on_host(value)
    }


def non_finite_weights(model: Module) -> list[str]:
    """Return the names of the trained, unsharded parameters that are not finite. This waits for the GPU."""
    checked = {id(each) for each in models.parameters_of(model) if each.requires_grad}
    return [
        name.removeprefix("module.")
        for name, parameter in model.named_parameters()
        if id(parameter) in checked and not torch.isfinite(parameter.detach()).all()
    ]


def _describe_batch(batch: Batch, may_use_device: bool) -> BatchFacts:
    inputs = batch.inputs  # Read once, since the training thread may release them.
    if inputs is None:
        key = 0
        samples = [describe({"file_name": file}, []) for file in batch.files if file]
    else:
        key = id(batch)
        inspector = Inspector(batch.model, may_use_device)
        samples = [describe(sample, inspector.flaws_of(sample).texts) for sample in samples_in(inputs)]
    return BatchFacts(
        iteration=batch.iteration,
        samples=samples,
        losses=read_losses(batch.losses, may_use_device),
        raised=batch.error_id is not None,
        key=key,
    )


def _loss_history(loop: Loop) -> list[tuple[int, float]]:
    histories = dict(loop.storage.histories())
    name = main_loss(histories)
    if not name:
        return []
    points = histories[name].values()[-_HISTORY_LENGTH:]
    return [(int(iteration), float(value)) for value, iteration in points]


def _learning_rate(loop: Loop) -> float | None:
    """Return the rate last put into the storage, or else the highest in the trainer's optimizer."""
    latest = loop.storage.latest().get("lr")
    if latest:
        return float(latest[0])
    groups = getattr(getattr(loop.trainer, "optimizer", None), "param_groups", ())
    return max((group["lr"] for group in groups if isinstance(group.get("lr"), float)), default=None)


@dataclass
class Verdict:
    """Where and why a training failed: the content of a failure report."""

    kind: FindingKind
    rank: int | None  # None unless the evidence is against one rank.
    iteration: int
    what: str  # Such as "loss_mask became NaN".
    paragraphs: list[str]  # Those below the headline. Empty ones are left out of the report.
    samples: Sequence[SampleFacts] = ()  # Those that the headline names.
    batch_to_save: tuple[int, int] | None = None  # Its rank and its key. It is also drawn.
    error: str = ""  # The exception in one line, if the headline is to quote it.
    is_on_all_ranks: bool = False

    def headline(self, ranks: int) -> str:
        """Return the report's first line, for a job of this many ranks."""
        text = f"{self.what} at iteration {self.iteration}"
        if self.is_on_all_ranks:
            text = f"all ranks: {text}"
        elif ranks != 1 and self.rank is not None:
            text = f"rank {self.rank}: {text}"
        flawed_first = sorted(self.samples, key=lambda each: not each["flaws"])
        names = [each["name"] for each in flawed_first if each["name"] != NAMELESS]
        if names:
            text += f", on {in_brief(names)}"
        if self.error:
            text += f": {self.error}"
        return text


def has_flaws(batch: BatchFacts | None) -> bool:
    return batch is not None and any(sample["flaws"] for sample in batch["samples"])


def flaw_lines(batch: BatchFacts) -> str:
    """Return an indented line for each flaw in the batch. Each begins with a line break."""
    flawed = [sample for sample in batch["samples"] if sample["flaws"]]
    text = ""
    for sample in flawed[:_MOST_SAMPLES]:
        for flaw in sample["flaws"]:
            text += f"\n  {sample['name']}: {flaw}"
    return text


def listing(title: str, samples: Sequence[SampleFacts]) -> str:
    """Return a paragraph with a line for each sample, or "" if there are no samples."""
    if not samples:
        return ""
    lines = [f"{title}:", *map(_sample_line, samples[:_MOST_SAMPLES])]
    if len(samples) > _MOST_SAMPLES:
        lines.append(f"and {len(samples) - _MOST_SAMPLES} more")
    return "\n  ".join(lines)


def batch_listings(batch: BatchFacts, previous: BatchFacts | None) -> list[str]:
    """Return the paragraphs that list a batch and the batch before it."""
    paragraphs = [listing(f"The batch of iteration {batch['iteration']}", batch["samples"])]
    if previous:
        title = f"The batch before it, of iteration {previous['iteration']}"
        paragraphs.append(listing(title, previous["samples"]))
    return paragraphs


def size_text(size: Sequence[int]) -> str:
    return f"{size[0]}x{size[1]}"


def _sample_line(sample: SampleFacts) -> str:
    columns = [sample["name"]]
    if sample["size"]:
        columns.append(size_text(sample["size"]))
    if sample["instances"] == 1:
        columns.append("1 instance")
    elif sample["instances"] is not None:
        columns.append(f"{sample['instances']} instances")
    return ", ".join(columns + sample["flaws"][:1])
