"""`DiagnosisHook`: diagnosis for a trainer outside `track`."""

from ..diagnosis.subscriber import Diagnosis
from ..guards.hook import GuardHook
from ..guards.monitor import Monitor
from ..observe.loop import Loop
from ..observe.workers import workers_naming_samples


class DiagnosisHook(GuardHook):
    """Says why training has failed or is slow: in the log, `failure_report.txt` and the writers' run.

    Register it on every rank, anywhere in the list. An error on one rank then ends the others too.
    """

    def _guard(self, loop: Loop, monitor: Monitor) -> None:
        if not Diagnosis.follows(loop):
            loop.during.enter_context(workers_naming_samples())
            Diagnosis(loop, monitor)
