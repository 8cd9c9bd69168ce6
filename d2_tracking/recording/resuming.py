"""What a resume or a restart abandons of the run that it continues."""

from itertools import takewhile

from ..journal.folder import RunFolder, Save, horizons_of, is_abandoned
from ..journal.place import Place
from ..journal.records import Checkpoint, Event, Origin
from ..plumbing.messages import logger
from ..ranks import cluster


def interrupted_attempt(place: Place) -> RunFolder | None:
    """If torchrun or SLURM has started this job anew, return the run that it had left unfinished."""
    if not cluster.can_be_restarted():
        return None
    trained = filter(RunFolder.has_training, place.runs())
    ours = list(takewhile(lambda run: cluster.is_this_job(_environment(run)), trained))
    # A job that trains several times in one directory may now be at any of them.
    if len(ours) != 1 or ours[0].standing().status == "completed":
        return None
    return None if cluster.is_this_attempt(_environment(ours[0])) else ours[0]


def _environment(run: RunFolder) -> dict[str, str]:
    """Return that of the latest training which lived to record one."""
    records = (record for segment in reversed(run.trainings()) for record in segment.records(Origin.kind))
    return next((record.environment for record in records if isinstance(record, Origin)), {})


def rewind_for(run: RunFolder, save: Save | None, start: int) -> tuple[int | None, list[Event]]:
    """Return the iteration from which the run's events are abandoned, and those to be recorded anew."""
    if start == 0:
        if is_restart := run.has_training():
            cure = " To go on from its last checkpoint, give --resume." if run.saves() else ""
            logger.warning("The job was restarted, and its run begins again at iteration 0.%s", cure)
        return 0 if is_restart else None, []
    if not run.segments():
        logger.info("Training resumes at iteration %d, but finds no run to continue. It begins one.", start)
        return None, []
    # A finished training stamps its final evaluation with the iteration at which a longer one resumes.
    # That evaluation is of the very weights that are resumed, so it stays.
    ends = (segment.written_end() for segment in run.trainings())
    rewind = start + any(end and end.status == "completed" and end.iteration == start for end in ends)
    return _revived(run, save, start, rewind) if save else (rewind, [])


def _revived(run: RunFolder, save: Save, start: int, rewind: int) -> tuple[int, list[Event]]:
    """Bring back the history of the checkpoint, if a resume from further back has abandoned it meanwhile."""
    segments = run.segments()
    detours = {
        segment.number: segment.start.rewind
        for segment in segments
        if segment.start.time > save.time
        and segment.start.rewind is not None
        and segment.start.rewind < start
    }
    if not detours or save.iteration + 1 != start:
        return rewind, []
    before, branch = [each for each in segments if each.number < min(detours)], min(detours.values())
    horizons = horizons_of(before)
    return branch, [
        entry.record
        for segment in before
        for _, entries in segment.read()
        for entry in entries
        if isinstance(entry.record, Event)
        and not isinstance(entry.record, Checkpoint)
        and branch <= entry.record.iteration < rewind
        and not is_abandoned(entry, horizons)
    ]
