"""Choosing the run that new work belongs to, and what a resume abandons.

The functions here return a decision. They open nothing and write nothing: `Runs` acts on what they say.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from torch.nn import Module

from ..capture import cluster
from ..journal.folder import RunFolder, Save
from ..journal.output_dir import OutputDir
from ..journal.records import Checkpoint, IterationRecord, Origin, Role, Start
from ..journal.rules import kept_records, rewind_at
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..upstream.models import Model, Weights
from ..util import logger
from .clients import Setup
from .placement import Placement, Provenance
from .tracked_run import RunState, TrackedRun

_MOST_OUTPUT_DIRS = 20  # A long sweep must not search the directories of all its trials at each load.


@dataclass
class KnownRuns:
    """The runs and weights that this process has met, from which a run is chosen."""

    setup: Setup
    placement: Placement = field(default_factory=Placement)
    by_folder: dict[str, TrackedRun] = field(default_factory=dict)
    trained: dict[str, TrackedRun] = field(default_factory=dict)  # The latest in each directory.
    # Those that hold only results, by directory and `Provenance.family`. The latest comes last.
    untrained: dict[tuple[str, str], TrackedRun] = field(default_factory=dict)
    # Those whose training has just completed, until the script turns to something else.
    just_trained: list[TrackedRun] = field(default_factory=list)

    @property
    def open(self) -> list[TrackedRun]:
        return [run for run in list(self.by_folder.values()) if run.state is not RunState.CLOSED]


@dataclass(frozen=True)
class Choice:
    """The run that some work goes into."""

    folder: RunFolder | None  # None stands for a new run.
    directory: str
    save: Save | None = None  # The checkpoint that a training resumes, if that is known.
    is_shared: bool = False  # Whether it is the run for all weights of one family that no run has trained.


def for_next_piece(known: KnownRuns, directory: str, loop: Loop, start: int) -> TrackedRun | None:
    """Return the run that a plain loop carries on, if it has only opened a new storage, as for an epoch."""
    run = next((run for run in known.just_trained if run.directory == directory), None)
    if run and not loop.trainer and start >= (run.iteration or 0) and run.folder.path.exists():
        return run
    return None


def for_training(known: KnownRuns, directory: str, start: int, model: Module | None) -> Choice:
    """Choose the run of a training from this iteration."""
    for run in known.open:
        # The user of `init_clearml` has asked for a new task if its run holds no training.
        if run.state is RunState.PREPARED and run.directory == directory and not run.has_trained:
            return Choice(run.folder, directory)
    output_dir = known.setup.clients.output_dir(directory)
    if start <= 0:  # A loop that steps its storage first may start it at -1.
        return Choice(_interrupted_attempt(output_dir) or _baseline(known, directory, model), directory)
    earlier = known.trained[directory].folder if directory in known.trained else None
    folder, save = known.placement.to_continue(output_dir, start, model, earlier)
    return Choice(folder, directory, save)


def for_init_clearml(known: KnownRuns, directory: str, resume: bool, role: Role) -> tuple[Choice, Start]:
    """Choose the run that is opened before any trainer exists, and how. `role` is for a resumed one."""
    output_dir = known.setup.clients.output_dir(directory)
    if resume and output_dir.last_checkpoint():
        folder, save = known.placement.last_saver(output_dir)
        if folder:
            return Choice(folder, directory), Start(role=role, iteration=save.iteration if save else 0)
    # An interrupted run keeps its status until the training that takes it up begins.
    return Choice(_interrupted_attempt(output_dir), directory), Start(role="evaluation", iteration=0)


def for_results(known: KnownRuns, of: Provenance, directory: str) -> Choice:
    """Choose the run of the evaluated weights, or else the directory's run for weights like them."""
    clients = known.setup.clients
    if of.folder and of.run_exists and _may_join(known, of.folder, str(of.directory), directory):
        return Choice(of.folder, str(of.directory))
    if clients.keep_runs_open:
        for run in known.open:
            if not run.has_trained:
                return Choice(run.folder, run.directory)
    earlier = known.untrained.get((directory, of.family))
    if earlier and earlier.folder.path.exists():
        return Choice(earlier.folder, directory, is_shared=True)
    if of.family == directory:  # Earlier jobs may have begun the curve.
        for folder in clients.output_dir(directory).runs()[:1]:
            if folder.is_of_untracked_training():
                return Choice(folder, directory, is_shared=True)
    return Choice(None, directory, is_shared=True)


def provenance_of(
    known: KnownRuns, model: Model | None, directory: str, cfgs: Iterable[Config | None] = ()
) -> Provenance:
    """Return where a model's weights come from. The configs in sight may name their file."""
    named = [Path(name).absolute() for name in map(configs.weights, cfgs) if name]
    return known.placement.of(model, named, output_dirs_to_search(known, directory))


def likeliest_provenance(known: KnownRuns, directory: str) -> Provenance:
    """Return the owner of results that come with no model."""
    found = provenance_of(known, None, directory)
    if found.run_exists and found.directory == directory:
        return found
    return Provenance("unknown", None, directory, known.setup.clients.output_dir(directory).latest_run())


def output_dirs_to_search(known: KnownRuns, first: str) -> list[OutputDir]:
    """Return where the run that saved some weights may be, the likeliest place first."""
    clients = known.setup.clients
    directories = dict.fromkeys([first, *(run.directory for run in reversed(known.by_folder.values()))])
    usable = (each for each in directories if "://" not in each or clients.options(each).journal_dir)
    return list(map(clients.output_dir, islice(usable, _MOST_OUTPUT_DIRS)))


def _may_join(known: KnownRuns, folder: RunFolder, its_directory: str, directory: str) -> bool:
    """Return False if the user has opened a tracker's run for this job, which this run cannot reach."""
    clients = known.setup.clients
    if its_directory in known.trained or any(run.folder.path == folder.path for run in known.open):
        return True
    if clients.keep_runs_open and its_directory != directory:
        return False
    if folder.is_copy_in(Path(its_directory)):  # It becomes a new run, which no tracker knows yet.
        return True
    return not known.setup.adoption.reports_elsewhere(folder, clients.trackers(directory))


def _baseline(known: KnownRuns, directory: str, model: Module | None) -> RunFolder | None:
    """Return the run that an evaluation of the initial weights has begun, if its results sit at 0."""
    if not known.untrained:
        return None
    digest = Weights(model).digest
    for (where, family), run in reversed(known.untrained.items()):
        if where == directory and not run.iteration and (not digest or family in ("", digest)):
            return run.folder
    return None


def _interrupted_attempt(output_dir: OutputDir) -> RunFolder | None:
    """If torchrun or SLURM has started this job anew, return the run that it had left unfinished."""
    if not cluster.can_be_restarted():
        return None
    trained = filter(RunFolder.has_training, output_dir.runs())
    ours = list(takewhile(lambda run: cluster.is_this_job(_environment(run)), trained))
    # A job that trains several times in one directory may now be at any of them.
    if len(ours) != 1 or ours[0].run_status().status == "completed":
        return None
    return None if cluster.is_this_attempt(_environment(ours[0])) else ours[0]


def _environment(run: RunFolder) -> dict[str, str]:
    """Return that of the latest training which lived to record one."""
    records = (record for segment in reversed(run.trainings()) for record in segment.records(Origin.kind))
    return next((record.environment for record in records if isinstance(record, Origin)), {})


def rewind_for(run: RunFolder, save: Save | None, start: int) -> tuple[int | None, list[IterationRecord]]:
    """Return the iteration from which the run's events are abandoned, and those to be recorded anew."""
    if start == 0:
        if is_restart := run.has_training():
            cure = " To go on from its last checkpoint, give --resume." if run.saves() else ""
            logger.warning("The job was restarted, and its run begins again at iteration 0.%s", cure)
        return 0 if is_restart else None, []
    if not run.segments():
        logger.info("Training resumes at iteration %d, but finds no run to continue. It begins one.", start)
        return None, []
    ends = (segment.written_end() for segment in run.trainings())
    rewind = rewind_at(start, {end.iteration for end in ends if end and end.status == "completed"})
    return _revived(run, save, start, rewind) if save else (rewind, [])


def _revived(run: RunFolder, save: Save, start: int, rewind: int) -> tuple[int, list[IterationRecord]]:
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
    before = [each for each in segments if each.number < min(detours)]
    branch = min(detours.values())
    return branch, [
        record
        for record in kept_records(before)
        if isinstance(record, IterationRecord)
        and not isinstance(record, Checkpoint)
        and branch <= record.iteration < rewind
    ]
