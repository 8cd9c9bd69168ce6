"""Analyses a failure together with the other ranks, and gets one report to rank 0.

The first rank to raise leads the analysis, and other ranks that raise wait for its headline. The leader
makes up to four requests, each of which `_respond` answers:

1. "evidence", of all other ranks, if a value is non-finite.
2. "report", to have rank 0 record the report.
3. "batch", to have the blamed rank save and draw its batch.
4. "picture", to have rank 0 record that picture and where the batch is saved.

The report comes before the batch, since the process may be killed at any moment.
"""

import base64
import io
import socket
import sys
import threading
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from PIL import Image
from torch.nn import Module

from ...capture.facts import ConfigSnapshot, class_names
from ...capture.log import NOT_RECORDED
from ...capture.samples import Inputs
from ...core.dispatcher import Order, on
from ...core.feature import Feature, Training, append_report, report_path
from ...core.findings import Finding
from ...delivery.faults import log_errors
from ...ranks.monitor import QuestionHeard
from ...upstream.events import HooksStarted, StepEnded, TrainingEnded
from ...util import call_within, logger, warn_once
from . import non_finite
from .batches import Batch, RecentBatches, draw_batch, save_batch
from .evidence import Verdict, gather_evidence
from .failure import Failure

_ANSWER_SECONDS = 3.0  # The wait for the answers to one request.
_DISK_SECONDS = 2.0  # The wait for the disk, while answering a request.
_TOTAL_SECONDS = 12.0  # The longest that the analysis holds the error back.


class FailureAnalysis(Feature):
    """Explains the failure of one training, and answers the requests of other ranks that have failed.

    During a step it only keeps the batch. All other work is done on threads, so that a stuck disk or GPU
    cannot hold the error back.
    """

    order = Order.DIAGNOSIS
    purpose = "diagnose the training"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._ranks = training.ranks
        self._batches = RecentBatches()
        self._failure: Failure | None = None  # Set while this rank's own error is being analysed.
        self._has_raised = False
        self._headline = ""  # Of the analysis that this rank has led or waited for.
        self._reported_headline = ""  # On rank 0, of the report that was recorded.
        self._reporting = threading.Lock()
        self.undo.callback(self._batches.clear)
        self.undo.enter_context(training.forwards.listening(self._forward_ended))

    def _forward_ended(self, model: Module, inputs: Inputs, output: Any, error: Exception | None) -> None:
        self._batches.add(self.loop.step or self.loop.iteration, model, inputs, output, error)

    @on(HooksStarted)
    def _hooks_started(self, event: HooksStarted) -> None:
        if event.error:
            self._explain(event.error)
        self._batches.free_device_memory()

    @on(StepEnded)
    def _step_ended(self, event: StepEnded) -> None:
        self._batches.free_device_memory()

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        self._explain(event.error)

    @on(QuestionHeard)
    def _question_heard(self, event: QuestionHeard) -> None:
        """Answer on a new thread, since the monitor thread must not wait."""

        def answer() -> None:
            with log_errors("answer another rank"):
                channel = self._ranks.channel
                if channel:
                    channel.answer(event.question, self._respond)

        call_within(0, answer)

    def _explain(self, error: BaseException | None) -> None:
        """Report the first error that leaves the training, and put its headline into the run's reason."""
        if not isinstance(error, Exception) or self._has_raised or self._ranks.are_ending():
            return
        self._failure = Failure(error, self.loop, self._batches, self._ranks.rank)
        self._has_raised = True
        try:
            call_within(_TOTAL_SECONDS, self._analyse)
        finally:
            self._failure = None
        headline = self._reported_headline or self._headline
        if headline:
            self.training.name_cause(error, headline)

    def _analyse(self) -> None:
        """Lead the analysis or wait for its leader, unless this kind of error gets no report."""
        with log_errors("explain the failure"):
            failure = self._failure
            if failure is None:
                return
            verdict = None
            if not failure.is_non_finite:
                verdict = failure.verdict()
                if verdict is None:
                    return
            lead = partial(self._lead, failure, verdict)
            channel = self._ranks.channel
            if channel:
                self._headline = channel.lead(lead, _TOTAL_SECONDS - 1, self._ranks.are_ending)
            else:
                self._headline = lead()

    def _lead(self, failure: Failure, verdict: Verdict | None) -> str:
        """Make the report and have rank 0 record it. Return the headline of the report that stands.

        `verdict` is None for a non-finite value, which is judged from the evidence of all ranks.
        """
        rank = self._ranks.rank
        size = self._ranks.size
        if verdict is None:
            answers = self._ask([each for each in range(size) if each != rank], {"for": "evidence"})
            verdict = non_finite.judge(failure.evidence, list(filter(None, answers.values())), size)
        headline = verdict.headline(size)
        self._headline = headline  # In case the rest does not end in time.
        paragraphs = [headline, *filter(None, verdict.paragraphs)]
        if not verdict.error:
            where = f" on rank {rank}" if size > 1 else ""
            paragraphs.append(f"The error{where} was {failure.summary}")
        finding = Finding(verdict.kind, verdict.rank, verdict.iteration, "\n\n".join(paragraphs))
        # A NaN that a flawed sample explains is no symptom of a mistake in the set-up.
        is_explained = failure.is_non_finite and any(sample["flaws"] for sample in verdict.samples)
        symptom = "" if is_explained else failure.summary
        answer = self._ask([0], {"for": "report", "finding": asdict(finding), "symptom": symptom}).get(0)
        reported, is_batch_wanted = answer or ("", True)
        if rank and not reported:  # detectron2 logs other ranks only to their files.
            print(finding.text, file=sys.stderr, flush=True)
            self._log_and_write(finding.text, NOT_RECORDED)
        if verdict.batch_to_save and is_batch_wanted:
            owner, key = verdict.batch_to_save
            saved = self._ask([owner], {"for": "batch", "key": key}).get(owner)
            if saved:
                receiver = 0 if reported else rank
                self._ask([receiver], {"for": "picture", "iteration": verdict.iteration, **saved})
        return str(reported or headline)

    def _ask(self, ranks: list[int], request: dict[str, Any]) -> dict[int, Any]:
        """Return the answers that come in time, by rank. A request to this rank itself needs no channel."""
        if ranks == [self._ranks.rank]:
            return {ranks[0]: self._respond(request)}
        channel = self._ranks.channel
        if channel and ranks:
            return channel.ask(ranks, request, _ANSWER_SECONDS, self._ranks.are_ending)
        return {}

    def _respond(self, request: dict[str, Any]) -> Any:
        """Return this rank's answer to a request of the leader, or None if it has none.

        A rank that has not raised reads no tensor on its GPU, which may be waiting for the rank that has.
        """
        failure = self._failure
        with log_errors("explain the failure"):
            if request["for"] == "evidence":
                if failure and failure.is_non_finite:
                    return failure.evidence
                return gather_evidence(self._ranks.rank, self.loop, self._batches, may_use_device=False)
            if request["for"] == "report":
                return self._report(Finding(**request["finding"]), request["symptom"])
            if request["for"] == "batch":
                for batch in self._batches.kept:
                    if id(batch) == request["key"]:
                        return self._save_and_draw(batch, bool(failure and failure.may_use_device))
            if request["for"] == "picture":
                self._add_picture(request["iteration"], request["note"], request.get("picture", ""))
        return None

    def _report(self, finding: Finding, symptom: str) -> tuple[str, bool]:
        """On rank 0, record a finding unless another came first.

        If a mistake in the set-up leads to the error `symptom`, the report begins with that mistake.

        Returns:
            The headline of the report that stands, and whether that report is about the finding's batch.
        """
        with self._reporting:
            if self._reported_headline:
                return self._reported_headline, False
            mistake = self.training.mistake_behind(symptom)
            is_batch_innocent = False
            if mistake:
                is_batch_innocent = finding.kind == "bad_sample" and not mistake.is_in_labels
                effect = f"What followed: {finding.text}"
                if is_batch_innocent:
                    effect = f"The error at iteration {finding.iteration} was {symptom}"
                finding = replace(finding, text=f"{mistake.text}\n\n{effect}")
            self._reported_headline = finding.text.partition("\n")[0]
        if not is_batch_innocent:
            self.training.report(finding)
        call_within(_DISK_SECONDS, lambda: self._log_and_write(finding.text, NOT_RECORDED))
        return self._reported_headline, not is_batch_innocent

    def _save_and_draw(self, batch: Batch, may_use_device: bool) -> dict[str, str]:
        """Save a batch on this machine. Return a "note" that says where, and its "picture" if it has one."""
        where = f" on {socket.gethostname()}" if self._ranks.channel else ""
        answer = {}

        def save() -> str:
            path = report_path(self.training.output_dir, f"failing_batch_rank{self._ranks.rank}.pkl")
            save_batch(batch.inputs or (), path, may_use_device)
            return f"The batch of iteration {batch.iteration} is saved{where} as {path}"

        def note_error(error: Exception) -> None:
            reason = str(error) or "too slow"  # A timeout has no message.
            answer["note"] = f"The batch could not be saved{where}: {reason}"

        saving = call_within(0, save)
        with log_errors("draw the failing batch"):
            training_sets = ConfigSnapshot(self.training.config or {}).datasets("train")
            picture = draw_batch(batch, class_names(training_sets), may_use_device)
            if picture:
                png = io.BytesIO()
                picture.save(png, "PNG", compress_level=1)
                answer["picture"] = base64.b64encode(png.getvalue()).decode()
        with log_errors("save", note_error):
            answer["note"] = saving.result(_DISK_SECONDS)
        return answer

    def _add_picture(self, iteration: int, note: str, picture: str) -> None:
        """Add the note on the saved batch to the report, and record its picture: a PNG in base64, or ""."""
        png = base64.b64decode(picture)
        if png:
            self.training.record_picture("failing batch", iteration, lambda: Image.open(io.BytesIO(png)))
        call_within(_DISK_SECONDS, lambda: self._log_and_write(note, png=png))

    def _log_and_write(self, text: str, extra: dict[str, bool] | None = None, png: bytes = b"") -> None:
        logger.error("%s", text, extra=extra)
        with log_errors("write", lambda error: warn_once(f"The failure report was not written: {error}")):
            append_report(self.training.output_dir, "failure_report.txt", text)
            if png:
                report_path(self.training.output_dir, "failing_batch.png").write_bytes(png)
