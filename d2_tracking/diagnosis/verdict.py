"""`Verdict`: where a training has failed and why, and the parts that all such reports share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..journal.records import FindingKind
from .samples import NAMELESS, in_brief
from .testimony import SampleFacts, Step

_MOST_SAMPLES = 64


@dataclass(frozen=True)
class Verdict:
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
