"""From all ranks' evidence to where a NaN or an infinity began, and whether the data is to blame.

The rank that raises is often innocent: rank 0 checks the average of all ranks' losses, and one rank's bad
gradient spoils every rank's weights for the next step.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from ...util import name_ranks
from .batches import joined
from .evidence import RankEvidence, Step, Verdict, batch_listings, flaw_lines, has_flaws

_LAST_STEPS = 3
_JUMP = 3  # Times the earlier median. Detection losses often double from one batch to the next.
_CLIMB_STEPS, _CLIMB = 6, 1.5
_LOWER_THE_RATE = "Lower the learning rate, warm up for longer, or clip the gradients."


@dataclass(frozen=True)
class _RankAtOnset:
    """One rank at the iteration at which the trouble shows first."""

    rank: int
    step: Step | None
    previous: Step | None
    losses: dict[str, float]

    @property
    def is_affected(self) -> bool:
        return not are_finite(self.losses) or bool(self.step and self.step["raised"])


def are_finite(losses: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, losses.values()))


def judge(own: RankEvidence, others: Sequence[RankEvidence], ranks: int) -> Verdict:
    """Return on which rank and at which iteration a value first became non-finite, and the likely cause.

    `own` is the evidence of a rank that has raised. Ranks that have not answered are missing from `others`.
    """
    everyone = sorted([own, *others], key=lambda each: each["rank"])
    raised_at = min(each["raised_at"] for each in everyone if each["raised_at"] is not None)
    before = (step for each in everyone for step in each["steps"] if step["iteration"] == raised_at - 1)
    was_finite = all(are_finite(step["losses"]) for step in before)
    onset = raised_at if was_finite else raised_at - 1
    raisers = [each for each in everyone if each["raised_at"] == onset]
    at_onset = _ranks_at_onset(everyone, raisers, onset)
    affected = [each for each in at_onset if each.is_affected]
    affected = affected or [each for each in at_onset if ranks == 1 or has_flaws(each.step)]
    spoilt = next((each["spoilt"] for each in raisers if each["spoilt"]), [])
    history = next((each["history"] for each in everyone if each["history"]), [])
    history = [(iteration, loss) for iteration, loss in history if iteration < onset and math.isfinite(loss)]
    rate = next((each["learning_rate"] for each in everyone if each["learning_rate"] is not None), None)
    is_rising, course = _is_rising([loss for _, loss in history]), _course(history, rate)
    hosts = {each["rank"]: each["host"] for each in everyone}

    if spoilt and not is_rising and (suspects := [each for each in at_onset if has_flaws(each.previous)]):
        return _spoilt_by(suspects, spoilt, course, hosts)

    flawed = [] if spoilt else [each for each in affected if has_flaws(each.step)]
    blamed = flawed or affected
    subject = next((each["subject"] for each in raisers if each["subject"]), "")
    what = _what(blamed[0].losses if blamed else {}, subject)

    def of_no_batch(what: str, cause: str) -> Verdict:
        return Verdict("non_finite", 0 if ranks == 1 else None, onset, what, [], [cause, course])

    if is_rising and not flawed:
        cause = f"Cause: divergence. The loss was rising. {_weights(spoilt)}{_LOWER_THE_RATE}"
        return of_no_batch(f"training diverged: {what}", cause)
    if spoilt and onset == 0:
        cause = f"{_weights(spoilt)}No step has changed them yet: check MODEL.WEIGHTS."
        return of_no_batch(f"the initial weights are not finite: {what}", cause)
    if spoilt:
        cause = f"Cause: divergence, or a non-finite gradient in the step before. {_weights(spoilt)}"
        return of_no_batch(
            f"training diverged, or a gradient was not finite: {what}", cause + _LOWER_THE_RATE
        )
    if not blamed:
        return of_no_batch(
            what, "The loss did not rise, and no rank's losses or batches show where it began."
        )

    first, step = blamed[0], blamed[0].step
    is_on_all_ranks = len(blamed) == ranks > 1
    return Verdict(
        "non_finite",
        None if is_on_all_ranks else first.rank,
        onset,
        what,
        step["samples"] if step and (flawed or not is_on_all_ranks) else [],
        [
            _cause_in(step),
            course,
            _where(blamed, first.losses, hosts, ranks),
            *(batch_listings(step, first.previous) if step else []),
        ],
        (first.rank, step["key"]) if step and step["key"] else None,
        is_on_all_ranks=is_on_all_ranks,
    )


def _ranks_at_onset(
    everyone: list[RankEvidence], raisers: list[RankEvidence], onset: int
) -> list[_RankAtOnset]:
    gathered = next((each["gathered"] for each in raisers if each["gathered"]), [])
    found = {rank: _RankAtOnset(rank, None, None, losses) for rank, losses in enumerate(gathered)}
    for each in everyone:
        rank = each["rank"]
        step = _suspect([step for step in each["steps"] if step["iteration"] == onset])
        earlier = [step for step in each["steps"] if step["iteration"] == onset - 1]
        losses = gathered[rank] if rank < len(gathered) else step["losses"] if step else {}
        found[rank] = _RankAtOnset(rank, step, earlier[-1] if earlier else None, losses)
    return [found[rank] for rank in sorted(found)]


def _suspect(batches: list[Step]) -> Step | None:
    """Return a step's only batch or, if it has several, the first that has evidence against it."""
    failed = (each for each in batches if each["raised"] or not are_finite(each["losses"]))
    return next(chain(failed, filter(has_flaws, batches), [] if batches[1:] else batches), None)


def _cause_in(step: Step | None) -> str:
    if step is None or not step["key"]:
        return "The loss did not rise, and the batch could not be checked, so the cause is not known."
    if has_flaws(step):
        return f"Cause: bad data.{flaw_lines(step['samples'])}"
    return (
        "The batch shows no flaw, and the loss did not rise. Look in the loss for a division by zero, "
        "a logarithm or root of zero, or an overflow in half precision."
    )


def _spoilt_by(
    suspects: list[_RankAtOnset], spoilt: list[str], course: str, hosts: dict[int, str]
) -> Verdict:
    first = suspects[0]
    step = first.previous
    assert step is not None
    cause = "Cause: bad data, which has spoilt the weights though its losses were finite."
    return Verdict(
        "non_finite",
        first.rank,
        step["iteration"],
        "the weights became non-finite",
        step["samples"],
        [
            cause + flaw_lines(step["samples"]),
            _weights(spoilt).strip(),
            course,
            _where(suspects, step["losses"], hosts, len(hosts)),
            *(batch_listings(first.step, step) if first.step else batch_listings(step, None)),
        ],
        (first.rank, step["key"]),
    )


def _what(losses: dict[str, float], subject: str) -> str:
    terms = [name for name, value in losses.items() if not math.isfinite(value)]
    if not terms:
        return f"{subject or 'a value'} became NaN or infinite"
    states = sorted({"NaN" if math.isnan(losses[name]) else "infinite" for name in terms})
    names = terms if len(terms) <= 4 else [*terms[:3], f"{len(terms) - 3} more losses"]
    return f"{joined(names)} became {' or '.join(states)}"


def _is_rising(losses: list[float]) -> bool:
    if len(losses) < 2:
        return False
    split = max(1, len(losses) - _LAST_STEPS)
    usual, climb = statistics.median(losses[:split]), losses[-_CLIMB_STEPS:]
    is_climbing = len(climb) == _CLIMB_STEPS and all(one < other for one, other in pairwise(climb))
    return 0 < _JUMP * usual < max(losses[split:]) or (is_climbing and 0 < _CLIMB * usual < climb[-1])


def _course(history: list[tuple[int, float]], rate: float | None) -> str:
    sentences = [] if rate is None else [f"The learning rate was {rate:.3g}."]
    if last := history[-8:]:
        values = ", ".join(f"{loss:.4g}" for _, loss in last)
        sentences.insert(0, f"The total loss from iteration {last[0][0]} on was {values}.")
    return " ".join(sentences)


def _weights(spoilt: list[str]) -> str:
    more = f" and {len(spoilt) - 1} more" if spoilt[1:] else ""
    return f"Weights were already non-finite: {spoilt[0]}{more}. " if spoilt else ""


def _where(blamed: list[_RankAtOnset], values: dict[str, float], hosts: dict[int, str], ranks: int) -> str:
    """Say whose batches follow, with that rank's losses, and which ranks fare alike."""
    first = blamed[0]
    losses = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
    sentences = [f"The losses were {losses}."] if losses else []
    if ranks > 1:
        host = f" on {hosts[first.rank]}" if first.rank in hosts else ", which has not answered"
        alike = f" The same goes for {name_ranks(each.rank for each in blamed[1:])}." if blamed[1:] else ""
        sentences.insert(0, f"What follows is from rank {first.rank}{host}.{alike}")
    return " ".join(sentences)
