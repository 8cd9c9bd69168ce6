"""How an attempt has ended, as far as its files show."""

import re

from ...journal.records import End, Status
from ...journal.redaction import redact
from ...journal.segment import JOB_LOG
from .attempts import Attempt, Message
from .job_files import JobFiles

_EFFECT = re.compile(r"NCCL|[Gg]loo|Connection (closed|reset)")  # What a rank gets when another has failed.
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(:|$)")
_MOST_TRACEBACK = 7000


def ending(attempt: Attempt, files: JobFiles) -> End | None:
    """Return None while the attempt may still be running."""
    if not (found := _outcome(attempt, files)):
        return None
    status, reason = found
    iteration = attempt.iteration if attempt.trains else None
    if status == "completed" and attempt.has_hooks:
        iteration = max(attempt.iteration, attempt.max_iteration or 0)  # As in the trainer's storage.
    return End(time=files.ended(attempt), status=status, reason=reason, iteration=iteration)


def _outcome(attempt: Attempt, files: JobFiles) -> tuple[Status, str] | None:
    if errors := files.errors(attempt):
        rank, error = min(errors, key=lambda each: (bool(_EFFECT.search(_summary(each[1]))), each[1].stamp))
        traceback = redact("\n".join(error.lines))[-_MOST_TRACEBACK:]
        where = "" if rank == "0" else f"rank {rank}: "
        return "failed", f"{where}{redact(_summary(error))[:500]}\n\n{traceback}"
    is_silent = files.is_silent(attempt)
    if attempt.has_trained_to_the_end or not attempt.trains or _has_final_checkpoint(attempt, files):
        if not is_silent:
            return ("completed", "") if _has_evaluated_all(attempt) else None
        # A plain loop's training is over before its last evaluation begins.
        if attempt.is_evaluating and (attempt.has_hooks or not attempt.trains):
            which = "the final" if attempt.trains else "an"
            return "failed", f"{JOB_LOG} ends in the middle of {which} evaluation, and does not say why"
        return "completed", ""
    where = f"iteration {attempt.iteration}" + (
        f" of {attempt.max_iteration}" if attempt.max_iteration else ""
    )
    if attempt.has_left_loop:
        return "stopped", f"training ended at {where} with no error in {JOB_LOG}, as it does after Ctrl-C"
    if not is_silent:
        return None
    if not attempt.name:
        return "stopped", f"the metrics end at {where}, and there is no log to say why"
    return "failed", f"{JOB_LOG} ends at {where} and does not say why, as when a job is killed"


def _has_evaluated_all(attempt: Attempt) -> bool:
    """Return whether the evaluations that the config asks for after training have all given results."""
    expected = len(attempt.test_sets()) * (2 if attempt.parameter("TEST.AUG.ENABLED") else 1)
    if not attempt.name:
        return not expected or (attempt.max_iteration or 0) in attempt.scores
    return attempt.final_evaluations >= max(expected, not attempt.trains) and not attempt.is_evaluating


def _has_final_checkpoint(attempt: Attempt, files: JobFiles) -> bool:
    """Return whether only a file shows that the last training reached its end."""
    is_unknown = attempt.max_iteration is None and not attempt.saves and not files.later_training(attempt)
    if not is_unknown or not files.is_silent(attempt):
        return False
    return any(file.stat().st_mtime >= files.began(attempt) for file in files.directory.glob("*_final.pth"))


def _summary(error: Message) -> str:
    """Return the line of the last traceback that names the exception."""
    tracebacks = [number for number, line in enumerate(error.lines) if line.startswith("Traceback ")]
    lines = error.lines[tracebacks[-1] + 1 :] if tracebacks else error.lines
    return next(filter(_EXCEPTION.match, lines), error.text.rstrip(":"))
