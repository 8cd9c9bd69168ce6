"""`Failure`: an error that leaves a training, and what this rank can tell of it without asking others."""

import re
import signal
import statistics
from functools import cached_property

from ...ranks.lifelines import is_symptom
from ...upstream import frames, loaders, steps
from ...upstream.events import Loop
from ...upstream.frames import chain_of, frames_of
from ...upstream.loaders import SampleError
from .batches import RecentBatches, losses_in, quotable, samples_in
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
    numbers,
    size_text,
    spoilt_weights,
)
from .non_finite import are_finite

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED", re.I
)
# After one of these, every call to the device may raise or block.
_OF_THE_DEVICE = re.compile(r"(CUDA|HIP) error|CUDA_ERROR|CU(DNN|BLAS)_STATUS|device-side assert", re.I)
_WORKERS_CAME_FIRST = (
    "The sample is not known, since the loader's workers were started before the diagnosis. "
    "To have it named, train under d2_tracking.track or with DATALOADER.NUM_WORKERS 0."
)
# The signals by which a lack of memory kills a worker, each with what to say and the cure.
_DEATHS: dict[int, tuple[str, str]] = {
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
_RELAYED = re.compile(r"^(?:[\w.]+\.)?(\w+(?:: .*)?)$", re.M)
_ASYNCHRONOUS = (
    "A GPU reports errors late, so the traceback may show the wrong line. "
    "Replay the batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1."
)


class Failure:
    """Sorts an error into a non-finite value, a lack of memory, or a fault of the loader or the model.

    It must be made on the training thread, before the error goes on. It may then be asked on any thread.
    """

    def __init__(self, error: Exception, loop: Loop, batches: RecentBatches, rank: int) -> None:
        self._error, self._loop, self._batches, self._rank = error, loop, batches, rank
        self._frames = frames_of(error)
        self._last = last = next(reversed(batches.near(loop.iteration)), None)
        self._in_forward = last is not None and last.error == id(error)
        self._in_hooks = loop.in_hooks
        # A plain loop takes its batch before it moves the storage on.
        is_between = not loop.trainer and loop.step is None and loop.completed is not None
        self._iteration = int(loop.completed or 0) + 1 if is_between else loop.iteration
        self._is_in_step = last is not None and last.iteration == loop.iteration and not is_between

    @cached_property
    def summary(self) -> str:
        """The error in one line. For one from a loader's worker, that is the worker's own."""
        if (relayed := loaders.relayed_error(self._frames)) and (lines := _RELAYED.findall(relayed.exc_msg)):
            name = relayed.exc_type.__name__
            return quotable(next((line for line in reversed(lines) if line.startswith(name)), name))[:300]
        lines = self._message.strip().splitlines()
        return quotable(": ".join([type(self._error).__name__, *lines[:1]]))[:300]

    @cached_property
    def may_use_device(self) -> bool:
        return not _OF_THE_DEVICE.search(self._message)

    @cached_property
    def is_non_finite(self) -> bool:
        if self._is_loading or self._is_out_of_memory or is_symptom(self._error) or not self.may_use_device:
            return False
        evidence = self.evidence
        # A forward pass may fail on the weights that the step before has spoilt.
        last = self._last.iteration if self._last else 0
        first = last - 1 if self._in_forward else last
        is_seen = any(
            not are_finite(step["losses"]) for step in evidence["steps"] if step["iteration"] >= first
        )
        return (
            isinstance(self._error, FloatingPointError)
            or is_seen
            or bool(self._in_forward and evidence["spoilt"])
        )

    @cached_property
    def evidence(self) -> RankEvidence:
        may_use_device = self.may_use_device and not self._is_out_of_memory
        evidence = gather_evidence(self._rank, self._loop, self._batches, may_use_device)
        evidence["raised_at"] = self._last.iteration if self._last else self._iteration
        evidence["gathered"] = steps.gathered_losses(self._frames)
        evidence["subject"] = "the RPN's predictions" if steps.is_of_proposals(self._frames) else ""
        if (last := self._last) and may_use_device:
            # A loop that computes its losses outside the model shows them in its assertion.
            step, shown = evidence["steps"][-1], losses_in(self._error.args[0] if self._error.args else None)
            step["losses"] = step["losses"] or numbers(shown, may_use_device)
            if not (self._batches.has_updated_since(last) or self._in_hooks):
                evidence["spoilt"] = spoilt_weights(last.model)
        return evidence

    def verdict(self) -> Verdict | None:
        """Explain any error but a non-finite one. None if it has nothing to do with data or memory."""
        if is_symptom(self._error) and (number := self._worker_signal() or 0) in _DEATHS:
            what, cure = _DEATHS[number]
            return Verdict("out_of_memory", self._rank, self._iteration, what, [], [cure])
        if self._is_loading:
            return self._of_loader()
        if self._is_out_of_memory:
            return self._of_memory()
        # A kernel's assertion is raised by some later call.
        is_assertion = "device-side assert" in self._message and self._is_in_step and not self._is_elsewhere
        if (self._in_forward or is_assertion) and not is_symptom(self._error):
            return self._of_model()
        return None

    @cached_property
    def _message(self) -> str:
        return str(self._error)

    @property
    def _is_out_of_memory(self) -> bool:
        return isinstance(self._error, MemoryError) or bool(_OUT_OF_MEMORY.search(self._message))

    @property
    def _phase(self) -> str | None:
        phases = (
            frames.phase_of(str(each.f_globals.get("__name__")), each.f_code.co_name) for each in self._frames
        )
        return next((phase for phase in phases if phase in ("evaluation", "checkpoint")), None)

    @property
    def _is_elsewhere(self) -> bool:
        return self._in_hooks or self._phase is not None

    @cached_property
    def _is_loading(self) -> bool:
        if self._in_forward or isinstance(self._error, StopIteration):
            return False
        if loaders.relayed_error(self._frames) or loaders.record_being_mapped(self._frames):
            return True
        is_fetching = loaders.is_loading(self._frames) or steps.failed_to_fetch(self._frames)
        return is_fetching and not is_symptom(self._error)

    def _of_loader(self) -> Verdict:
        relayed = loaders.relayed_error(self._frames)
        unknown = "The sample is not known."
        if relayed is None:
            record = loaders.record_being_mapped(self._frames)
        elif isinstance(relayed, SampleError):
            record = relayed.record
        else:
            record = None
            unknown = _WORKERS_CAME_FIRST
        samples = [describe(record, [])] if record else []
        whose = f"the {self._phase}'s data loader" if self._phase else "the data loader"
        return Verdict(
            "out_of_memory" if self._is_out_of_memory else "bad_sample",
            self._rank,
            self._iteration,
            f"{whose} failed",
            samples,
            [listing("It was working on", samples) or unknown],
            error=self.summary,
        )

    def _worker_signal(self) -> int | None:
        """Return the signal that has killed a loader's worker. torch may raise for that at any line."""
        said = " ".join(map(str, chain_of(self._error)))
        named = (number for number in _DEATHS if f"is killed by signal: {signal.strsignal(number)}" in said)
        return next(named, None) or loaders.worker_signal(self._frames)

    def _of_memory(self) -> Verdict:
        what = "out of memory" + (f" in the {self._phase}" if self._phase else " in a hook" * self._in_hooks)
        if self._is_elsewhere or not self._is_in_step:
            inputs = steps.evaluated_inputs(self._frames)
            samples = [] if inputs is None else [describe(each, []) for each in samples_in((inputs,))]
            paragraphs = [listing("It was evaluating", samples)]
            return Verdict("out_of_memory", self._rank, self._loop.iteration, what, samples, paragraphs)
        *earlier, step = self.evidence["steps"]
        previous = earlier[-1] if earlier else None
        usual = list(self._batches.usual)
        usual += [(each["size"], each["instances"]) for each in previous["samples"]] if previous else []
        paragraphs = [*batch_listings(step, previous), _against_usual(step["samples"], usual)]
        exhibit = self._rank, step["key"]
        return Verdict(
            "out_of_memory", self._rank, step["iteration"], what, step["samples"], paragraphs, exhibit
        )

    def _of_model(self) -> Verdict:
        batches = self.evidence["steps"]
        # A GPU reports late, so its error may come from any of the step's batches.
        suspects = [each for each in batches if each["iteration"] == batches[-1]["iteration"]]
        suspects = suspects[-1:] if self.may_use_device else suspects
        step = next(filter(has_flaws, suspects), suspects[-1])
        if has_flaws(step):
            cause = f"Cause: bad data.{flaw_lines(step['samples'])}"
        elif suspects[1:]:
            cause = f"It is not known which of the step's {len(suspects)} batches has caused it."
        else:
            cause = "The batch shows no flaw, so the fault may be the model's."
        is_known = has_flaws(step) or len(suspects) == 1
        place = batches.index(step)
        return Verdict(
            "bad_sample",
            self._rank,
            step["iteration"],
            "the model failed",
            step["samples"] if is_known else [],
            [
                cause,
                "" if self.may_use_device else _ASYNCHRONOUS,
                *batch_listings(step, batches[place - 1] if place else None),
            ],
            (self._rank, step["key"]) if is_known else None,
            self.summary,
        )


def _against_usual(samples: list[SampleFacts], usual: list[tuple[tuple[int, int] | None, int | None]]) -> str:
    """Give the run's usual size and number of instances, and say what to try in view of them."""
    sizes = sorted((size for size, _ in usual if size), key=lambda size: size[0] * size[1])
    counts = sorted(count for _, count in usual if count is not None)
    sentences, advice = [], []
    if sizes:
        middle = sizes[len(sizes) // 2]
        sentences.append(f"The usual size is {size_text(middle)}, and the largest {size_text(sizes[-1])}.")
        if any(s["size"] and s["size"][0] * s["size"][1] > 1.5 * middle[0] * middle[1] for s in samples):
            advice.append("An image is far larger than usual: lower INPUT.MAX_SIZE_TRAIN, or crop.")
    if counts:
        count = statistics.median_low(counts)
        sentences.append(f"The usual number of instances is {count}, and the highest {counts[-1]}.")
        if any((sample["instances"] or 0) > max(3 * count, count + 20) for sample in samples):
            advice.append("An image has far more instances than usual: crop it, or keep only some of them.")
    if sentences:
        sentences.append(f"That is from {max(len(sizes), len(counts))} earlier images of this rank.")
    general = "Lower SOLVER.IMS_PER_BATCH or the image size, or train with SOLVER.AMP.ENABLED."
    return "\n".join(filter(None, [" ".join(sentences), *(advice or [general])]))
