"""Classifies an error that ends a training, from what the raising rank knows without asking the others."""

import math
import re
import signal
import statistics
from functools import cached_property

from ...capture.samples import quotable, samples_in
from ...journal.records import FindingKind
from ...ranks.lifelines import is_symptom
from ...upstream import frames, loaders, steps
from ...upstream.events import Loop
from ...upstream.frames import chain_of, frames_of
from ...upstream.loaders import SampleError
from .batches import Measurement, RecentBatches, losses_in
from .evidence import (
    RankEvidence,
    SampleFacts,
    Verdict,
    batch_listings,
    describe,
    flaw_lines,
    gather_evidence,
    has_flaws,
    listing,
    non_finite_weights,
    read_losses,
    size_text,
)
from .non_finite import are_finite

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED", re.I
)
# After one of these errors, every call to the device may raise or block.
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|CUDA_ERROR|CU(DNN|BLAS)_STATUS|device-side assert", re.I)
# A traceback's line such as "module.SomeError: text". The group leaves out the module.
_EXCEPTION_LINE = re.compile(r"^(?:[\w.]+\.)?(\w+(?:: .*)?)$", re.M)

# The signals by which a lack of memory kills a loader worker, each with the headline's phrase and the cure.
_WORKER_DEATHS: dict[int, tuple[str, str]] = {
    signal.SIGKILL: (
        "a data loader worker was killed, probably for lack of the host's memory,",
        "Lower DATALOADER.NUM_WORKERS, or ask for more memory. The kernel's log (dmesg) or the scheduler's "
        "says whether it was that.",
    ),
    signal.SIGBUS: (
        "a data loader worker died, probably for lack of shared memory,",
        "Enlarge /dev/shm, as with Docker's --shm-size, or lower DATALOADER.NUM_WORKERS.",
    ),
}
_WORKERS_CAME_FIRST = (
    "The sample is not known, since the loader's workers were started before the diagnosis. "
    "To have it named, train under d2_tracking.track or with DATALOADER.NUM_WORKERS 0."
)
_ASYNCHRONOUS = (
    "A GPU reports errors late, so the traceback may show the wrong line. "
    "Replay the batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1."
)


class Failure:
    """An error that ends a training: a non-finite value, a lack of memory, or a loader's or model's error.

    Construct it on the training thread, before the error propagates further. After that, any thread may
    use it.
    """

    def __init__(self, error: Exception, loop: Loop, recent: RecentBatches, rank: int) -> None:
        self._error = error
        self._loop = loop
        self._recent = recent
        self._rank = rank
        self._frames = frames_of(error)
        self._relayed = loaders.relayed_error(self._frames)  # Set if the error is from a loader worker.
        last = next(reversed(recent.near(loop.iteration)), None)
        self._last_batch = last
        self._in_forward = last is not None and last.error_id == id(error)
        self._in_hooks = loop.in_hooks
        if not loop.trainer and loop.step is None and loop.completed is not None:
            # A plain loop is between two steps. It takes its next batch before it advances the storage.
            self._iteration = int(loop.completed) + 1
            self._step_has_batch = False
        else:
            self._iteration = loop.iteration
            self._step_has_batch = last is not None and last.iteration == loop.iteration

    @cached_property
    def summary(self) -> str:
        """The error's type and first line. For an error from a loader worker, the worker's own."""
        text = self._worker_error_line()
        if not text:
            lines = self._message.strip().splitlines()
            text = ": ".join([type(self._error).__name__, *lines[:1]])
        return quotable(text)[:300]

    @cached_property
    def may_use_device(self) -> bool:
        """False after a CUDA error, when reading a tensor on the GPU may raise or block."""
        return not _DEVICE_ERROR.search(self._message)

    @cached_property
    def is_non_finite(self) -> bool:
        """Whether a NaN or an infinity has led to the error. Such a failure needs all ranks' evidence."""
        if self._is_loading or self._is_out_of_memory or is_symptom(self._error) or not self.may_use_device:
            return False
        evidence = self.evidence
        if isinstance(self._error, FloatingPointError) or (self._in_forward and evidence["bad_weights"]):
            return True
        if self._last_batch is None:
            return False
        since = self._last_batch.iteration
        if self._in_forward:  # A forward pass may fail on weights that the step before has spoilt.
            since -= 1
        batches = [batch for batch in evidence["batches"] if batch["iteration"] >= since]
        return not all(are_finite(batch["losses"]) for batch in batches)

    @cached_property
    def evidence(self) -> RankEvidence:
        """This rank's evidence, including what only a rank that has raised can know."""
        may_use_device = self.may_use_device and not self._is_out_of_memory
        evidence = gather_evidence(self._rank, self._loop, self._recent, may_use_device)
        last = self._last_batch
        evidence["raised_at"] = last.iteration if last else self._iteration
        evidence["gathered_losses"] = steps.gathered_losses(self._frames)
        if steps.is_of_proposals(self._frames):
            evidence["subject"] = "the RPN's predictions"
        if last and may_use_device:
            batch = evidence["batches"][-1]
            if not batch["losses"] and self._error.args:
                # A loop that computes its losses outside the model shows them in its assertion.
                batch["losses"] = read_losses(losses_in(self._error.args[0]), may_use_device)
            if not (self._recent.has_updated_since(last) or self._in_hooks):
                evidence["bad_weights"] = non_finite_weights(last.model)
        return evidence

    def verdict(self) -> Verdict | None:
        """Explain an error for which `is_non_finite` is false. None if it is not about data or memory."""
        if is_symptom(self._error):
            signal_number = self._worker_signal()
            if signal_number in _WORKER_DEATHS:
                what, cure = _WORKER_DEATHS[signal_number]
                return Verdict("out_of_memory", self._rank, self._iteration, what, [cure])
        if self._is_loading:
            return self._loader_verdict()
        if self._is_out_of_memory:
            return self._memory_verdict()
        # A kernel's failed assertion is raised by some later call, which may be outside the model.
        is_assertion = "device-side assert" in self._message and self._is_in_step
        if (self._in_forward or is_assertion) and not is_symptom(self._error):
            return self._model_verdict()
        return None

    @cached_property
    def _message(self) -> str:
        return str(self._error)

    @property
    def _is_out_of_memory(self) -> bool:
        return isinstance(self._error, MemoryError) or bool(_OUT_OF_MEMORY.search(self._message))

    @property
    def _phase(self) -> str | None:
        """The phase that the error was raised in, if that is "evaluation" or "checkpoint"."""
        for frame in self._frames:
            phase = frames.phase_of(str(frame.f_globals.get("__name__")), frame.f_code.co_name)
            if phase in ("evaluation", "checkpoint"):
                return phase
        return None

    @property
    def _is_in_step(self) -> bool:
        """Whether this step has called the model, and the error is from no hook, evaluation or checkpoint."""
        return self._step_has_batch and not self._in_hooks and self._phase is None

    @cached_property
    def _is_loading(self) -> bool:
        """Whether the error is the data loader's own, and no mere effect of another process's end."""
        if self._in_forward or isinstance(self._error, StopIteration):
            return False
        if self._relayed or loaders.record_being_mapped(self._frames):
            return True
        is_fetching = loaders.is_loading(self._frames) or steps.failed_to_fetch(self._frames)
        return is_fetching and not is_symptom(self._error)

    def _worker_error_line(self) -> str:
        """Return the exception's line in a loader worker's traceback, or "" if there is no such traceback."""
        lines = self._relayed and _EXCEPTION_LINE.findall(self._relayed.exc_msg)
        if not lines:
            return ""
        name = self._relayed.exc_type.__name__
        return str(next((line for line in reversed(lines) if line.startswith(name)), name))

    def _worker_signal(self) -> int | None:
        """Return the signal that has killed a loader worker, if any. torch may raise for that at any line."""
        messages = " ".join(map(str, chain_of(self._error)))
        for number in _WORKER_DEATHS:
            if f"is killed by signal: {signal.strsignal(number)}" in messages:
                return number
        return loaders.worker_signal(self._frames)

    def _loader_verdict(self) -> Verdict:
        paragraph = "The sample is not known."
        if self._relayed is None:
            record = loaders.record_being_mapped(self._frames)
        elif isinstance(self._relayed, SampleError):
            record = self._relayed.record
        else:
            record = None
            paragraph = _WORKERS_CAME_FIRST
        samples = []
        if record:
            samples = [describe(record, [])]
            paragraph = listing("It was working on", samples)
        what = "the data loader failed"
        if self._phase:
            what = f"the {self._phase}'s data loader failed"
        kind: FindingKind = "out_of_memory" if self._is_out_of_memory else "bad_sample"
        return Verdict(kind, self._rank, self._iteration, what, [paragraph], samples, error=self.summary)

    def _memory_verdict(self) -> Verdict:
        verdict = Verdict("out_of_memory", self._rank, self._loop.iteration, "out of memory", [])
        if not self._is_in_step:
            if self._phase:
                verdict.what += f" in the {self._phase}"
            elif self._in_hooks:
                verdict.what += " in a hook"
            inputs = steps.evaluated_inputs(self._frames)
            if inputs is not None:
                verdict.samples = [describe(each, []) for each in samples_in((inputs,))]
                verdict.paragraphs = [listing("It was evaluating", verdict.samples)]
            return verdict
        *earlier, batch = self.evidence["batches"]
        previous = earlier[-1] if earlier else None
        measurements = list(self._recent.measurements)
        if previous:
            measurements += [(each["size"], each["instances"]) for each in previous["samples"]]
        verdict.iteration = batch["iteration"]
        verdict.samples = batch["samples"]
        verdict.paragraphs = [
            *batch_listings(batch, previous),
            _memory_advice(batch["samples"], measurements),
        ]
        verdict.batch_to_save = self._rank, batch["key"]
        return verdict

    def _model_verdict(self) -> Verdict:
        batches = self.evidence["batches"]
        suspects = batches[-1:]
        if not self.may_use_device:  # A GPU reports late, so its error may be from any batch of the step.
            suspects = [each for each in batches if each["iteration"] == batches[-1]["iteration"]]
        batch = next(filter(has_flaws, suspects), suspects[-1])
        if has_flaws(batch):
            paragraphs = [f"Cause: bad data.{flaw_lines(batch)}"]
        elif len(suspects) > 1:
            paragraphs = [f"It is not known which of the step's {len(suspects)} batches has caused it."]
        else:
            paragraphs = ["The batch shows no flaw, so the fault may be the model's."]
        if not self.may_use_device:
            paragraphs.append(_ASYNCHRONOUS)
        index = batches.index(batch)
        previous = batches[index - 1] if index else None
        paragraphs += batch_listings(batch, previous)
        verdict = Verdict(
            "bad_sample", self._rank, batch["iteration"], "the model failed", paragraphs, error=self.summary
        )
        if has_flaws(batch) or len(suspects) == 1:
            verdict.samples = batch["samples"]
            verdict.batch_to_save = self._rank, batch["key"]
        return verdict


def _memory_advice(samples: list[SampleFacts], earlier: list[Measurement]) -> str:
    """Compare the sizes and instance counts of a batch with those of earlier images, and say what to try."""
    sizes = sorted((size for size, _ in earlier if size), key=math.prod)
    counts = sorted(count for _, count in earlier if count is not None)
    sentences = []
    advice = []
    if sizes:
        median = sizes[len(sizes) // 2]
        sentences.append(f"The usual size is {size_text(median)}, and the largest {size_text(sizes[-1])}.")
        if any(each["size"] and math.prod(each["size"]) > 1.5 * math.prod(median) for each in samples):
            advice.append("An image is far larger than usual: lower INPUT.MAX_SIZE_TRAIN, or crop.")
    if counts:
        count = statistics.median_low(counts)
        sentences.append(f"The usual number of instances is {count}, and the highest {counts[-1]}.")
        if any((each["instances"] or 0) > max(3 * count, count + 20) for each in samples):
            advice.append("An image has far more instances than usual: crop it, or keep only some of them.")
    if not advice:
        advice.append("Lower SOLVER.IMS_PER_BATCH or the image size, or train with SOLVER.AMP.ENABLED.")
    if sentences:
        sentences.append(f"That is from {max(len(sizes), len(counts))} earlier images of this rank.")
        advice.insert(0, " ".join(sentences))
    return "\n".join(advice)
