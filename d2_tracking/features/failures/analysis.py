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

from ...capture import facts
from ...capture.facts import ConfigSnapshot
from ...capture.log import AS_FINDING
from ...core.findings import Finding, Outlet, append_report, output_dir_of, report_path
from ...core.job import job
from ...delivery.faults import log_errors
from ...ranks.channel import Peers, Questions
from ...upstream import configs
from ...upstream.events import Loop
from ...util import call_within, logger, warn_once
from . import non_finite
from .batches import Batch, RecentBatches
from .evidence import Verdict, gather_evidence
from .failing_batch import draw_batch, save_batch
from .failure import Failure

_ANSWER_SECONDS = 3.0  # For each of the four rounds of questions.
_OWN_SECONDS = 2.0  # For the disk, within one of those.
_TOTAL_SECONDS = 12.0


class FailureAnalysis:
    """Explains the failure of one training, and answers other ranks that are explaining theirs.

    All its work is on threads, so that no disk or device can hold the error back.
    """

    def __init__(self, loop: Loop, batches: RecentBatches, peers: Peers, outlet: Outlet) -> None:
        self._loop, self._batches, self._peers, self._outlet = loop, batches, peers, outlet
        self._failure: Failure | None = None  # While this rank is looking into one.
        self._has_raised = False
        self._headline = ""
        self._reported = ""  # On rank 0, the headline of the report that stands.
        self._lock = threading.Lock()

    def explain(self, error: Exception) -> None:
        """Report on an error that leaves the training, and name its cause for the run's reason."""
        if self._has_raised or self._peers.shutdown:
            return
        self._has_raised, self._failure = True, Failure(error, self._loop, self._batches, self._peers.rank)
        try:
            call_within(_TOTAL_SECONDS, self._look_into_it)
        finally:
            self._failure = None
        if headline := self._reported or self._headline:
            job.causes.name(error, headline)

    def answer(self, question: object) -> None:
        def answer() -> None:
            with log_errors("answer another rank"):
                if questions := self._questions():
                    questions.answer(question, self._respond)

        call_within(0, answer)

    def _questions(self) -> Questions | None:
        channel = self._peers.channel
        return Questions(channel, lambda: self._peers.shutdown) if channel else None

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
        rank, size = self._peers.rank, self._peers.channel.size if self._peers.channel else 1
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
            receiver = 0 if has_main else self._peers.rank
            self._ask([receiver], {"for": "picture", "iteration": iteration, **exhibit})

    def _ask(self, ranks: list[int], request: dict[str, Any]) -> dict[int, Any]:
        if ranks == [self._peers.rank]:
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
                return gather_evidence(self._peers.rank, self._loop, self._batches, may_use_device=False)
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
        where = f" on {socket.gethostname()}" if self._peers.channel else ""

        def save() -> str:
            path = report_path(self._directory(), f"failing_batch_rank{self._peers.rank}.pkl")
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
        self._outlet.add_finding(finding)
        call_within(_OWN_SECONDS, lambda: self._write_down(finding.text, AS_FINDING))
        return self._reported

    def _add_picture(self, iteration: int, note: str, picture: str | None) -> None:
        """Follow the report with where the batch is saved, and with its picture, which is in base64."""
        png = base64.b64decode(picture or "")
        if png:
            self._outlet.add_picture(iteration, Image.open(io.BytesIO(png)).copy())
        call_within(_OWN_SECONDS, lambda: self._write_down(note, png=png))

    def _write_down(self, text: str, extra: dict[str, bool] | None = None, png: bytes = b"") -> None:
        logger.error("%s", text, extra=extra)
        with log_errors("write", lambda error: warn_once(f"The failure report was not written: {error}")):
            append_report(self._directory(), "failure_report.txt", text)
            if png:
                report_path(self._directory(), "failing_batch.png").write_bytes(png)

    def _directory(self) -> str | None:
        runs = job.trainings.runs_of(self._loop)
        return runs[0].directory if runs else output_dir_of(self._loop) or job.directory

    def _classes(self) -> list[str]:
        cfg = configs.of(self._loop.trainer) or job.cfg
        return [] if cfg is None else facts.class_names(ConfigSnapshot(cfg).datasets("train"))
