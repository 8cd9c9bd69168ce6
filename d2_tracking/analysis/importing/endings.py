"""How an attempt has ended, by its own evidence."""

import re

from ...journal.records import End, Status
from ...journal.redaction import redact
from ...journal.segment import JOB_LOG, SILENCE_SECONDS
from .attempts import Attempt, Error
from .dates import following
from .directory import JobDirectory

_EFFECT = re.compile(r"NCCL|[Gg]loo|Connection (closed|reset)")  # What a rank gets when another has failed.
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(:|$)")
_LONGEST_SILENCE = 3600
_MOST_TRACEBACK = 7000


def ending(job: JobDirectory, attempt: Attempt, settle_seconds: float) -> End | None:
    """Return None while an attempt may be running, or has written within `settle_seconds`."""
    is_silent = _is_silent(job, attempt)
    status, reason = _outcome(job, attempt, is_silent)
    if status == "running" or not (is_silent or job.quiet_seconds(attempt) >= settle_seconds):
        return None
    iteration = None
    if status == "completed" and attempt.has_hooks:
        iteration = attempt.max_iteration or attempt.iteration  # As in the trainer's storage.
    elif attempt.trains:
        iteration = max(attempt.iteration, attempt.start)
    return End(time=job.ended(attempt), status=status, reason=reason, iteration=iteration)


def _is_silent(job: JobDirectory, attempt: Attempt) -> bool:
    """Return whether an attempt will write no more, as far as that can be told from outside."""
    if attempt is not job.attempts[-1] and (job.later_training(attempt) or not attempt.trains):
        return True
    limit = min(max(SILENCE_SECONDS, 3 * attempt.longest_pause), _LONGEST_SILENCE)
    # Scoring a large data set logs nothing, and before the first write no pause shows the job's pace.
    if attempt.is_evaluating or not (attempt.prints or attempt.rows or attempt.results):
        limit = _LONGEST_SILENCE
    return job.quiet_seconds(attempt) > limit


def _outcome(job: JobDirectory, attempt: Attempt, is_silent: bool) -> tuple[Status, str]:
    errors = _errors(job, attempt)
    if errors:
        error = min(errors, key=lambda each: (bool(_EFFECT.search(_summary(each))), each.stamp))
        traceback = redact("\n".join(error.traceback))[-_MOST_TRACEBACK:]
        where = error.rank and f"rank {error.rank}: "
        return "failed", f"{where}{redact(_summary(error))[:500]}\n\n{traceback}"
    if attempt.has_trained_to_the_end or not attempt.trains:
        if not (is_silent or _has_evaluated_all(attempt)):
            return "running", ""
        # A plain loop's training is over before its last evaluation begins.
        if attempt.is_evaluating and (attempt.has_hooks or not attempt.trains):
            return "failed", f"{JOB_LOG} ends in the middle of an evaluation, and does not say why"
        return "completed", ""
    where = f"iteration {max(attempt.iteration, attempt.start)}"
    if attempt.max_iteration:
        where += f" of {attempt.max_iteration}"
    if attempt.has_left_loop:
        return "stopped", f"training ended at {where} with no error in {JOB_LOG}, as it does after Ctrl-C"
    if not is_silent:
        return "running", ""
    if not attempt.name:
        return "stopped", f"the metrics end at {where}, and there is no log to say why"
    return "failed", f"{JOB_LOG} ends at {where} and does not say why, as when a job is killed"


def _errors(job: JobDirectory, attempt: Attempt) -> list[Error]:
    """Return the exceptions that have left a training, on any rank."""
    found = list(filter(None, [attempt.error]))
    later = job.later_training(attempt)
    until = later.began if later and later.name else attempt.last + _LONGEST_SILENCE
    for rank, log in job.other_ranks.items():
        for error in filter(None, (each.error for each in log.attempts)):
            stamp = following(error.stamp, attempt.began)
            if attempt.name and attempt.trains and attempt.began <= stamp <= until:
                found.append(Error(stamp, error.traceback, rank))
    return found


def _summary(error: Error) -> str:
    """Return the line of the last traceback that names the exception."""
    last = "\n".join(error.traceback).rpartition("Traceback (most recent call last):")[2]
    return next(filter(_EXCEPTION.match, last.splitlines()), "Exception during training")


def _has_evaluated_all(attempt: Attempt) -> bool:
    """Return whether the evaluations that the config asks for after training have all given results."""
    expected = len(attempt.test_sets())
    if not attempt.name:
        return not expected or attempt.rows[-1].iteration == attempt.max_iteration
    if attempt.parameter("TEST.AUG.ENABLED"):
        expected *= 2
    whole = (each.position for each in attempt.results if each.csv[1:])
    final = {position.inferences for position in whole if position.is_after_loop}
    has_all = attempt.lacks_evaluator or len(final) >= max(expected, not attempt.trains)
    return has_all and not attempt.is_evaluating
