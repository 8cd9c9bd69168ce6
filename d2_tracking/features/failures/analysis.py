"""Looking into a failure together with the other ranks, and getting one report to rank 0.

The first rank to raise leads. It asks all for their evidence if a value is non-finite, and hands the report
to rank 0. Only then does the blamed rank save and draw the batch, since the process may be killed meanwhile.
Others that raise wait for the headline.
"""

import base64
import io
import socket
import sys
import threading
from dataclasses import asdict
from functools import partial
from typing import Any

from PIL import Image
from torch.nn import Module

from ...capture import facts
from ...capture.facts import ConfigSnapshot
from ...capture.log import AS_FINDING
from ...core.dispatcher import Order, on
from ...core.feature import Feature, Finding, Training, append_report, report_path
from ...delivery.faults import log_errors
from ...ranks.channel import Questions
from ...ranks.monitor import QuestionHeard
from ...upstream.events import HooksStarted, StepEnded, TrainingEnded
from ...util import call_within, logger, warn_once
from . import non_finite
from .batches import Batch, Inputs, RecentBatches
from .evidence import Verdict, gather_evidence
from .failing_batch import draw_batch, save_batch
from .failure import Failure

_ANSWER_SECONDS = 3.0  # For each of the four rounds of questions.
_OWN_SECONDS = 2.0  # For the disk, within one of those.
_TOTAL_SECONDS = 12.0


class FailureAnalysis(Feature):
    """Explains the failure of one training, and answers other ranks that are explaining theirs.

    In a step it only keeps the batch. All other work is on threads, so that no disk or device can hold the
    error back.
    """

    order = Order.DIAGNOSIS
    purpose = "diagnose the training"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._ranks = training.ranks
        self._batches = RecentBatches()
        self._failure: Failure | None = None  # While this rank is looking into one.
        self._has_raised = False
        self._headline = ""
        self._reported = ""  # On rank 0, the headline of the report that stands.
        self._lock = threading.Lock()
        self.undo.callback(self._batches.clear)
        self.undo.enter_context(training.forwards.listening(self._forward_ended))

    def _forward_ended(self, model: Module, inputs: Inputs, output: Any, error: Exception | None) -> None:
        self._batches.add(self.loop.step or self.loop.iteration, model, inputs, output, error)

    @on(HooksStarted)
    def _hooks_started(self, event: HooksStarted) -> None:
        if isinstance(event.error, Exception):
            self._explain(event.error)
        self._batches.free_device_memory()

    @on(StepEnded)
    def _step_ended(self, event: StepEnded) -> None:
        self._batches.free_device_memory()

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        if isinstance(event.error, Exception):
            self._explain(event.error)

    def _explain(self, error: Exception) -> None:
        """Report on an error that leaves the training, and name its cause for the run's reason."""
        if self._has_raised or self._ranks.are_ending():
            return
        self._has_raised, self._failure = True, Failure(error, self.loop, self._batches, self._ranks.rank)
        try:
            call_within(_TOTAL_SECONDS, self._look_into_it)
        finally:
            self._failure = None
        if headline := self._reported or self._headline:
            self.training.name_cause(error, headline)

    @on(QuestionHeard)
    def _asked(self, event: QuestionHeard) -> None:
        def answer() -> None:
            with log_errors("answer another rank"):
                if questions := self._questions():
                    questions.answer(event.question, self._respond)

        call_within(0, answer)

    def _questions(self) -> Questions | None:
        channel = self._ranks.channel
        return Questions(channel, self._ranks.are_ending) if channel else None

    def _look_into_it(self) -> None:
        with log_errors("explain the failure"):
            failure, questions = self._failure, self._questions()
            if failure is None:
                return
            verdict = None if failure.is_non_finite else failure.verdict()
            if verdict or failure.is_non_finite:
                lead = partial(self._lead, failure, verdict)
                self._headline = questions.lead(lead, _TOTAL_SECONDS - 1) if questions else lead()

    def _lead(self, failure: Failure, verdict: Verdict | None) -> str:
        rank, size = self._ranks.rank, self._ranks.size
        if verdict is None:
            others = self._ask([each for each in range(size) if each != rank], {"for": "evidence"})
            verdict = non_finite.judge(failure.evidence, list(filter(None, others.values())), size)
        self._headline = headline = verdict.headline(size)
        error = f"The error{f' on rank {rank}' * (size > 1)} was {failure.summary}" * (not verdict.error)
        text = "\n\n".join(filter(None, [headline, *verdict.paragraphs, error]))
        finding = Finding(verdict.kind, verdict.rank, verdict.iteration, text)
        standing = self._ask([0], {"for": "report", "finding": asdict(finding)}).get(0)
        if rank and not standing:  # detectron2 logs other ranks to their files alone.
            print(text, file=sys.stderr, flush=True)
            self._write_down(text, AS_FINDING)
        if verdict.exhibit and standing in (None, headline):
            self._show_batch(*verdict.exhibit, verdict.iteration, has_main=bool(standing))
        return str(standing or headline)

    def _show_batch(self, owner: int, key: int, iteration: int, has_main: bool) -> None:
        if exhibit := self._ask([owner], {"for": "exhibit", "key": key}).get(owner):
            receiver = 0 if has_main else self._ranks.rank
            self._ask([receiver], {"for": "picture", "iteration": iteration, **exhibit})

    def _ask(self, ranks: list[int], request: dict[str, Any]) -> dict[int, Any]:
        if ranks == [self._ranks.rank]:
            return {ranks[0]: self._respond(request)}
        questions = self._questions()
        return questions.ask(ranks, request, _ANSWER_SECONDS) if questions and ranks else {}

    def _respond(self, request: dict[str, Any]) -> Any:
        """A rank that has not raised uses only its host: its GPU may be waiting for the one that has."""
        failure = self._failure
        with log_errors("explain the failure"):
            if request["for"] == "evidence" and failure and failure.is_non_finite:
                return failure.evidence
            if request["for"] == "evidence":
                return gather_evidence(self._ranks.rank, self.loop, self._batches, may_use_device=False)
            if request["for"] == "exhibit":
                batch = next((each for each in self._batches.kept if id(each) == request["key"]), None)
                return self._exhibit(batch, bool(failure and failure.may_use_device)) if batch else None
            if request["for"] == "picture":
                self._add_picture(request["iteration"], request["note"], request.get("picture"))
                return None
            return self._report(Finding(**request["finding"]))
        return None

    def _exhibit(self, batch: Batch, may_use_device: bool) -> dict[str, str]:
        """Save a batch on this machine. Return where, and its picture."""
        where = f" on {socket.gethostname()}" if self._ranks.channel else ""

        def save() -> str:
            path = report_path(self.training.output_dir, f"failing_batch_rank{self._ranks.rank}.pkl")
            save_batch(batch.inputs or (), path, may_use_device)
            return f"The batch of iteration {batch.iteration} is saved{where} as {path}"

        found, saving = {}, call_within(0, save)
        with log_errors("draw the failing batch"):
            if picture := draw_batch(batch, self._classes(), may_use_device):
                picture.save(png := io.BytesIO(), "PNG", compress_level=1)
                found["picture"] = base64.b64encode(png.getvalue()).decode()
        note = "The batch could not be saved{}: {}"
        with log_errors(
            "save", lambda error: found.update(note=note.format(where, str(error) or "too slow"))
        ):
            found["note"] = saving.result(_OWN_SECONDS)
        return found

    def _report(self, finding: Finding) -> str:
        """On rank 0, make a finding known unless another has come first. Return the headline that stands."""
        with self._lock:
            if self._reported:
                return self._reported
            self._reported = finding.text.partition("\n")[0]
        self.training.report(finding)
        call_within(_OWN_SECONDS, lambda: self._write_down(finding.text, AS_FINDING))
        return self._reported

    def _add_picture(self, iteration: int, note: str, picture: str | None) -> None:
        """Follow the report with where the batch is saved, and with its picture, which is in base64."""
        png = base64.b64decode(picture or "")
        if png:
            self.training.report_picture("failing batch", iteration, Image.open(io.BytesIO(png)).copy())
        call_within(_OWN_SECONDS, lambda: self._write_down(note, png=png))

    def _write_down(self, text: str, extra: dict[str, bool] | None = None, png: bytes = b"") -> None:
        logger.error("%s", text, extra=extra)
        with log_errors("write", lambda error: warn_once(f"The failure report was not written: {error}")):
            append_report(self.training.output_dir, "failure_report.txt", text)
            if png:
                report_path(self.training.output_dir, "failing_batch.png").write_bytes(png)

    def _classes(self) -> list[str]:
        cfg = self.training.config
        return [] if cfg is None else facts.class_names(ConfigSnapshot(cfg).datasets("train"))
