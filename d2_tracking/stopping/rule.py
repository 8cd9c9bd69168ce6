"""What the user has asked for, and which series that is about."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..journal.records import is_headline
from ..journal.rules import is_loss, is_per_class
from ..recording.options import Options

_MOST_LISTED = 40


class MissingSeries(ValueError):
    """Evaluations do not give what is to be monitored."""


@dataclass(frozen=True)
class Rule:
    """Says by which series, and in which direction, a training is stopped and its best model kept."""

    options: Options
    should_stop: Callable[[int, float], object] | None = None

    @property
    def can_stop(self) -> bool:
        return bool(self.options.patience or self.should_stop)

    @property
    def saves_best(self) -> bool:
        return bool(self.options.patience if self.options.save_best is None else self.options.save_best)

    @property
    def has_effect(self) -> bool:
        return self.can_stop or self.saves_best

    def mode_of(self, series: str) -> str:
        return self.options.monitor_mode or ("min" if is_loss(series) else "max")


def fallback_series(given: Collection[str]) -> str | None:
    """Return what to go by where evaluations give no headline: their one series, or the validation loss."""
    others = [name for name in given if not name.startswith("validation/")]
    totals = [name for name in given if name.startswith("validation/") and name.endswith("/total_loss")]
    return others[0] if len(others) == 1 else next(iter(totals), None)


def missing_series(monitor: str | None, given: Collection[str]) -> MissingSeries:
    """Return the error, which lists what evaluations do give."""
    problem = f"monitor is {monitor!r}, which the evaluation does not give"
    if monitor is None:
        problem = "The evaluation gives no AP, mIoU or PQ, so monitor must name the series to go by"
    elif monitor.startswith("validation/") and not any(name.startswith("validation/") for name in given):
        problem += " without validation_loss=True (--validation-loss) or a ValidationLossHook"
    return MissingSeries(f"{problem}. It gave: {listing(given)}.")


def listing(series: Collection[str]) -> str:
    """Return the names for a message, those that are likeliest to be monitored first."""
    listed = sorted(series, key=lambda name: (not is_headline(name), is_per_class(name)))
    more = f", and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    return ", ".join(listed[:_MOST_LISTED]) + more
