"""What features report: a `Finding` about a training, and a `Mistake` in a job's set-up."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..capture.log import NOT_RECORDED
from ..capture.samples import quotable
from ..journal.records import HANG_REPORT, FindingKind, Text
from ..util import logger
from .tracked_run import TrackedRun

# The name under which trackers show each kind of finding.
FINDING_TITLES: dict[FindingKind, str] = {
    "hang": HANG_REPORT,
    "non_finite": "failure report",
    "out_of_memory": "failure report",
    "bad_sample": "failure report",
    "slow_rank": "slowness report",
    "slow_data": "slowness report",
    "setup": "set-up report",
}
CHECKING = "check the set-up"  # For `log_errors`, which warns once for all faults under one such text.
EVERY_TEST_SET = "*"  # Stands for all names in `Mistake.misnumbers`.


@dataclass(frozen=True)
class Finding:
    """What a feature has found to be wrong with a training."""

    kind: FindingKind
    rank: int | None  # None if it is about all ranks, or none stands out.
    iteration: int
    text: str

    def record(self, run: TrackedRun) -> None:
        """Record the finding in a run. Any thread may, since this does not need the job's lock."""
        name = FINDING_TITLES[self.kind]
        run.record(
            Text(iteration=self.iteration, name=name, text=self.text, finding=self.kind, rank=self.rank)
        )


@dataclass
class Mistake:
    """A mistake in a job's set-up. In a run it is a finding of the kind "setup".

    Attributes:
        subject: tells it from the job's other mistakes, as in "warm-up". Trackers show each under its own.
        text: one line with the evidence, the config key and the value to set.
        symptoms: a regular expression for the errors that it leads to, if any.
        misnumbers: the test set whose labels cannot be held against the model's classes, if any.
        is_in_labels: whether the labels are wrong, and not the config. A failure then still names its images.
        is_certain: if False, the mistake is reported only once one of its symptoms has occurred.
    """

    subject: str
    text: str
    symptoms: str = ""
    misnumbers: str = ""
    is_in_labels: bool = False
    is_certain: bool = True

    def __post_init__(self) -> None:
        self.text = quotable(self.text)

    def log(self) -> None:
        logger.warning("Mistake in the set-up: %s", self.text, extra=NOT_RECORDED)

    def record(self, run: TrackedRun, iteration: int) -> None:
        """Record the mistake in a run, unless that has it from an earlier attempt or evaluation."""
        if self.misnumbers:
            run.misnumbered.add(self.misnumbers)
        if not any(each.text == self.text for each in run.folder.events(Text)):
            name = f"{FINDING_TITLES['setup']}/{self.subject}"
            run.record(Text(iteration=iteration, name=name, text=self.text, finding="setup"))


def mistake_behind(error: str, mistakes: Iterable[Mistake]) -> Mistake | None:
    """Return the first of these mistakes that leads to an error with this message, or None."""
    return next((each for each in mistakes if each.symptoms and re.search(each.symptoms, error)), None)


def are_classes_misnumbered(run: TrackedRun, test_set: str) -> bool:
    """Return whether a class id is known to mean one thing in a test set and another in the run's model."""
    return test_set in run.misnumbered or EVERY_TEST_SET in run.misnumbered
