"""Finds from all ranks' evidence where a NaN or an infinity began, and whether the data is to blame.

The rank that raises is often innocent: rank 0 checks the average of all ranks' losses, and one rank's bad
gradient spoils every rank's weights for the next step. The *onset* is the iteration in which the trouble
first shows.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...util import joined, name_ranks
from .evidence import BatchFacts, RankEvidence, Verdict, batch_listings, flaw_lines, has_flaws

# The loss has jumped if one of its last values is over `_JUMP` times the earlier median. Detection losses
# often double from one batch to the next.
_JUMP_STEPS = 3
_JUMP = 3
# The loss is climbing if its last values rise without exception, to over `_CLIMB` times that median.
_CLIMB_STEPS = 6
_CLIMB = 1.5

_LOWER_THE_RATE = "Lower the learning rate, warm up for longer, or clip the gradients."


@dataclass(frozen=True)
class _RankAtOnset:
    """One rank's batch and losses at the onset, and its last batch of the iteration before."""

    rank: int
    batch: BatchFacts | None
    previous: BatchFacts | None
    losses: dict[str, float]

    @property
    def is_affected(self) -> bool:
        return not are_finite(self.losses) or bool(self.batch and self.batch["raised"])


def are_finite(losses: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, losses.values()))


def judge(own: RankEvidence, others: Sequence[RankEvidence], ranks: int) -> Verdict:
    """Return on which rank and at which iteration a value first became non-finite, and the likely cause.

    Args:
        own: the evidence of a rank that has raised.
        others: the evidence of those other ranks that have answered.
        ranks: the number of ranks in the job.
    """
    everyone = sorted([own, *others], key=lambda each: each["rank"])
    hosts = {each["rank"]: each["host"] for each in everyone}
    onset = _find_onset(everyone)
    raisers = [each for each in everyone if each["raised_at"] == onset]
    at_onset = _ranks_at_onset(everyone, raisers, onset)
    bad_weights = next((each["bad_weights"] for each in raisers if each["bad_weights"]), [])
    subject = next((each["subject"] for each in raisers if each["subject"]), "a value")
    history = _history_before(onset, everyone)
    is_rising = _is_rising([loss for _, loss in history])
    course = _course_of_training(history, everyone)

    flawed_before = [each for each in at_onset if has_flaws(each.previous)]
    if bad_weights and not is_rising and flawed_before:
        return _blame_previous_batch(flawed_before, bad_weights, course, hosts)

    affected = [each for each in at_onset if each.is_affected]
    if not affected:
        affected = [each for each in at_onset if ranks == 1 or has_flaws(each.batch)]
    # Weights that were already non-finite are not the fault of a flaw in this iteration's batch.
    flawed = [each for each in affected if not bad_weights and has_flaws(each.batch)]
    blamed = flawed or affected
    losses = blamed[0].losses if blamed else {}
    what = _what_became_non_finite(losses, subject)

    if not flawed and (is_rising or bad_weights or not affected):
        what, cause = _blame_no_batch(what, is_rising, bad_weights, onset)
        rank = 0 if ranks == 1 else None
        return Verdict("non_finite", rank, onset, what, [cause, course])

    first = blamed[0]
    paragraphs = [_cause_in(first.batch), course, _ranks_and_losses(blamed, losses, hosts, ranks)]
    verdict = Verdict("non_finite", first.rank, onset, what, paragraphs)
    if ranks > 1 and len(blamed) == ranks:
        verdict.rank = None
        verdict.is_on_all_ranks = True
    if first.batch:
        verdict.paragraphs += batch_listings(first.batch, first.previous)
        if flawed or not verdict.is_on_all_ranks:
            verdict.samples = first.batch["samples"]
        if first.batch["key"]:
            verdict.batch_to_save = first.rank, first.batch["key"]
    return verdict


def _find_onset(everyone: list[RankEvidence]) -> int:
    """Return the iteration of the first error, or the iteration before if a loss was non-finite there."""
    raised_at = min(each["raised_at"] for each in everyone if each["raised_at"] is not None)
    for evidence in everyone:
        if not all(are_finite(batch["losses"]) for batch in _batches_at(raised_at - 1, evidence)):
            return raised_at - 1
    return raised_at


def _batches_at(iteration: int, evidence: RankEvidence) -> list[BatchFacts]:
    return [batch for batch in evidence["batches"] if batch["iteration"] == iteration]


def _ranks_at_onset(
    everyone: list[RankEvidence], raisers: list[RankEvidence], onset: int
) -> list[_RankAtOnset]:
    """Return, in order, the ranks that have answered or whose losses the trainer has gathered."""
    gathered = next((each["gathered_losses"] for each in raisers if each["gathered_losses"]), [])
    by_rank = {rank: _RankAtOnset(rank, None, None, losses) for rank, losses in enumerate(gathered)}
    for evidence in everyone:
        rank = evidence["rank"]
        batch = _suspect(_batches_at(onset, evidence))
        previous = next(reversed(_batches_at(onset - 1, evidence)), None)
        losses = batch["losses"] if batch else {}
        if rank < len(gathered):
            losses = gathered[rank]
        by_rank[rank] = _RankAtOnset(rank, batch, previous, losses)
    return [by_rank[rank] for rank in sorted(by_rank)]


def _suspect(batches: list[BatchFacts]) -> BatchFacts | None:
    """Return a step's only batch, or else the first that failed, or else the first with a flaw, or None."""
    if len(batches) == 1:
        return batches[0]
    for batch in batches:
        if batch["raised"] or not are_finite(batch["losses"]):
            return batch
    return next(filter(has_flaws, batches), None)


def _history_before(onset: int, everyone: list[RankEvidence]) -> list[tuple[int, float]]:
    """Return the finite total losses before the onset, each with its iteration."""
    history = next((each["history"] for each in everyone if each["history"]), [])
    return [(iteration, loss) for iteration, loss in history if iteration < onset and math.isfinite(loss)]


def _is_rising(losses: list[float]) -> bool:
    """Return whether the loss has jumped or is climbing. A median of 0 or less allows no judgement."""
    if len(losses) < 2:
        return False
    split = max(1, len(losses) - _JUMP_STEPS)
    median = statistics.median(losses[:split])
    if 0 < _JUMP * median < max(losses[split:]):
        return True
    last = losses[-_CLIMB_STEPS:]
    always_rose = len(last) == _CLIMB_STEPS and all(earlier < later for earlier, later in pairwise(last))
    return always_rose and 0 < _CLIMB * median < last[-1]


def _blame_previous_batch(
    suspects: list[_RankAtOnset], bad_weights: list[str], course: str, hosts: dict[int, str]
) -> Verdict:
    """Return the verdict that a flawed batch before the onset has made the weights non-finite."""
    first = suspects[0]
    flawed = first.previous
    assert flawed is not None
    paragraphs = [
        "Cause: bad data, which has spoilt the weights though its losses were finite." + flaw_lines(flawed),
        _name_weights(bad_weights),
        course,
        _ranks_and_losses(suspects, flawed["losses"], hosts, len(hosts)),
    ]
    if first.batch:
        paragraphs += batch_listings(first.batch, flawed)
    else:
        paragraphs += batch_listings(flawed, None)
    return Verdict(
        "non_finite",
        first.rank,
        flawed["iteration"],
        "the weights became non-finite",
        paragraphs,
        flawed["samples"],
        batch_to_save=(first.rank, flawed["key"]),
    )


def _blame_no_batch(what: str, is_rising: bool, bad_weights: list[str], onset: int) -> tuple[str, str]:
    """Return the headline's phrase and the cause, when the evidence is against no batch."""
    weights = f"{_name_weights(bad_weights)} " if bad_weights else ""
    if is_rising:
        cause = f"Cause: divergence. The loss was rising. {weights}{_LOWER_THE_RATE}"
        return f"training diverged: {what}", cause
    if not bad_weights:
        return what, "The loss did not rise, and no rank's losses or batches show where it began."
    if onset == 0:
        cause = f"{weights}No step has changed them yet: check MODEL.WEIGHTS."
        return f"the initial weights are not finite: {what}", cause
    cause = f"Cause: divergence, or a non-finite gradient in the step before. {weights}{_LOWER_THE_RATE}"
    return f"training diverged, or a gradient was not finite: {what}", cause


def _cause_in(batch: BatchFacts | None) -> str:
    if batch is None or not batch["key"]:
        return "The loss did not rise, and the batch could not be checked, so the cause is not known."
    if has_flaws(batch):
        return f"Cause: bad data.{flaw_lines(batch)}"
    return (
        "The batch shows no flaw, and the loss did not rise. Look in the loss for a division by zero, "
        "a logarithm or root of zero, or an overflow in half precision."
    )


def _what_became_non_finite(losses: dict[str, float], subject: str) -> str:
    """Return a phrase such as "loss_cls became NaN". `subject` is named if all the losses are finite."""
    names = [name for name, value in losses.items() if not math.isfinite(value)]
    if not names:
        return f"{subject} became NaN or infinite"
    states = []
    if any(map(math.isnan, losses.values())):
        states.append("NaN")
    if any(map(math.isinf, losses.values())):
        states.append("infinite")
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more losses"]
    return f"{joined(names)} became {' or '.join(states)}"


def _course_of_training(history: list[tuple[int, float]], everyone: list[RankEvidence]) -> str:
    """Return the paragraph with the last total losses and the learning rate, as far as they are known."""
    sentences = []
    last = history[-8:]
    if last:
        values = ", ".join(f"{loss:.4g}" for _, loss in last)
        sentences.append(f"The total loss from iteration {last[0][0]} on was {values}.")
    rates = [each["learning_rate"] for each in everyone if each["learning_rate"] is not None]
    if rates:
        sentences.append(f"The learning rate was {rates[0]:.3g}.")
    return " ".join(sentences)


def _name_weights(bad_weights: list[str]) -> str:
    names = bad_weights[0]
    if len(bad_weights) > 1:
        names += f" and {len(bad_weights) - 1} more"
    return f"Weights were already non-finite: {names}."


def _ranks_and_losses(
    blamed: list[_RankAtOnset], losses: dict[str, float], hosts: dict[int, str], ranks: int
) -> str:
    """Return the paragraph that names the blamed ranks and gives the first one's losses."""
    sentences = []
    if ranks > 1:
        first, *others = [each.rank for each in blamed]
        if first in hosts:
            sentences.append(f"What follows is from rank {first} on {hosts[first]}.")
        else:
            sentences.append(f"What follows is from rank {first}, which has not answered.")
        if others:
            sentences.append(f"The same goes for {name_ranks(others)}.")
    if losses:
        values = ", ".join(f"{name} {value:.4g}" for name, value in losses.items())
        sentences.append(f"The losses were {values}.")
    return " ".join(sentences)
