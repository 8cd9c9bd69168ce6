"""Naming any number of ranks in a few words."""

from collections.abc import Iterable
from itertools import groupby

_MOST_RANGES = 6


def listed(ranks: Iterable[int]) -> str:
    """Return a text such as "ranks 0-2, 5"."""
    numbers = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    more = sum(map(len, runs[_MOST_RANGES:]))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(ranges)}{f' and {more} more' if more else ''}"
