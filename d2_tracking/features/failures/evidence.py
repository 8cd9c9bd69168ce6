"""Describes one rank's last batches and their flaws, and formats the parts that failure reports share.

`RankEvidence` holds only JSON's types, since it is sent between ranks. With `may_use_device=False`, no
function here reads a tensor on a GPU, which could raise after a CUDA error or block behind a collective.
"""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch.nn import Module

from ...capture.media import is_on_host
from ...capture.samples import (
    NAMELESS,
    Sample,
    count_of,
    name_of,
    quotable,
    samples_in,
    size_of,
)
from ...journal.records import FindingKind
from ...journal.rules import main_loss
from ...upstream import models
from ...upstream.events import Loop
from .batches import Batch, Inspector, RecentBatches, in_brief

_HISTORY_LENGTH = 50
_MOST_SAMPLES = 64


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
