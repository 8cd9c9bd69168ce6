"""Choosing the run that a training or an evaluation belongs to, and what a resume abandons.

The functions here return a decision. They open nothing and write nothing: `Runs` acts on what they say.
`docs/internals/results.md` states the rules for users.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from torch.nn import Module

from ..capture import cluster
from ..capture.facts import ConfigSnapshot
from ..delivery.faults import log_errors
from ..journal.folder import RunFolder, Save
from ..journal.meanings import Meaning, settings_in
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
    """The runs and weights that this process has seen. The functions below choose a run from them."""

    setup: Setup
    placement: Placement = field(default_factory=Placement)
    by_folder: dict[str, TrackedRun] = field(default_factory=dict)  # Every run, the latest last.
    trained: dict[str, TrackedRun] = field(default_factory=dict)  # The last to be trained in each directory.
    # Runs that hold only evaluations, by directory and `Provenance.family`. The latest comes last.
    untrained: dict[tuple[str, str], TrackedRun] = field(default_factory=dict)
    # Runs whose training has just completed. The list is emptied when the script turns to other work.
    just_trained: list[TrackedRun] = field(default_factory=list)

    @property
    def open(self) -> list[TrackedRun]:
        """The runs that are not closed. Any thread may read this."""
        return [run for run in list(self.by_folder.values()) if run.state is not RunState.CLOSED]


@dataclass(frozen=True)
class Choice:
    """The run that a training or an evaluation should be recorded in."""

    folder: RunFolder | None  # None stands for a new run.
    directory: str
    save: Save | None = None  # The checkpoint that a training resumes, if that is known.
    is_shared: bool = False  # Whether the run collects evaluations of one `Provenance.family`.


def for_next_piece(known: KnownRuns, directory: str, loop: Loop, start: int) -> TrackedRun | None:
    """Return the run that a plain loop continues in a new storage, as when it opens one for each epoch.

    None means that the loop is a training of its own.
    """
    run = next((run for run in known.just_trained if run.directory == directory), None)
    if run is None or loop.trainer:
        return None
    if start >= (run.iteration or 0) and run.folder.path.exists():
        return run
    return None


def for_training(
    known: KnownRuns, directory: str, start: int, model: Module | None, cfg: Config | None = None
) -> Choice:
    """Choose the run of a training that begins at iteration `start`."""
    for run in known.open:
        # If the run that `init_clearml` prepared holds no training, the user has asked for a new task.
        if run.state is RunState.PREPARED and run.directory == directory and not run.has_trained:
            return Choice(run.folder, directory)
    output_dir = known.setup.clients.output_dir(directory)
    if start <= 0:  # A loop that steps its storage first may start it at -1.
        folder = _interrupted_attempt(output_dir) or _run_of_initial_weights(known, directory, model, cfg)
        return Choice(folder, directory)
    last_trained = None
    if directory in known.trained:
        last_trained = known.trained[directory].folder
    folder, save = known.placement.run_to_resume(output_dir, start, model, last_trained)
    return Choice(folder, directory, save)


def for_init_clearml(known: KnownRuns, directory: str, resume: bool, role: Role) -> tuple[Choice, Start]:
    """Choose the run that `init_clearml` opens before any trainer exists, and the `Start` of its segment.

    `role` applies only if a run is resumed.
    """
    output_dir = known.setup.clients.output_dir(directory)
    if resume and output_dir.last_checkpoint():
        folder, save = known.placement.last_saver(output_dir)
        if folder:
            iteration = save.iteration if save else 0
            if save and 0 < (configs.max_iteration(known.setup.config_of(directory)) or 0) <= iteration + 1:
                role = "evaluation"  # No step is left, unless the script changes the config.
            return Choice(folder, directory), Start(role=role, iteration=iteration)
    # In the role "evaluation", an interrupted run keeps its status until a training takes it over.
    return Choice(_interrupted_attempt(output_dir), directory), Start(role="evaluation", iteration=0)


def for_results(known: KnownRuns, provenance: Provenance, directory: str) -> Choice:
    """Choose the run of an evaluation outside training.

    The first choice is the run that trained or saved the weights. The next is a run that `init_clearml`
    keeps open and that has not trained. The last is the directory's run for the weights' family.
    """
    clients = known.setup.clients
    if provenance.folder and provenance.run_exists:
        run_directory = str(provenance.directory)
        if _may_join(known, provenance.folder, run_directory, directory):
            return Choice(provenance.folder, run_directory)
    if clients.keep_runs_open:
        for run in known.open:
            if not run.has_trained:
                return Choice(run.folder, run.directory)
    shared = known.untrained.get((directory, provenance.family))
    if shared and shared.folder.path.exists():
        return Choice(shared.folder, directory, is_shared=True)
    if provenance.family == directory:  # An earlier job may have evaluated other checkpoints from here.
        folders = clients.output_dir(directory).runs()
        if folders and folders[0].is_of_untracked_training():
            return Choice(folders[0], directory, is_shared=True)
    return Choice(None, directory, is_shared=True)


def provenance_of(
    known: KnownRuns, model: Model | None, directory: str, cfgs: Iterable[Config | None] = ()
) -> Provenance:
    """Return where a model's weights come from. `cfgs` are configs that may name their checkpoint."""
    named_files = [Path(name).absolute() for name in map(configs.weights, cfgs) if name]
    return known.placement.provenance_of(model, named_files, output_dirs_to_search(known, directory))


def likeliest_provenance(known: KnownRuns, directory: str) -> Provenance:
    """Return the provenance to assume for results that come without a model.

    It is that of the latest weights if their run is in `directory`, or else the directory's latest run.
    """
    found = provenance_of(known, None, directory)
    if found.run_exists and found.directory == directory:
        return found
    return Provenance("unknown", None, directory, known.setup.clients.output_dir(directory).latest_run())


def output_dirs_to_search(known: KnownRuns, first: str) -> list[OutputDir]:
    """Return where to look for the run that saved some weights: `first`, then the latest runs' places."""
    clients = known.setup.clients
    latest_first = [run.directory for run in reversed(known.by_folder.values())]
    directories = dict.fromkeys([first, *latest_first])
    usable = filter(clients.has_journal, directories)
    return list(map(clients.output_dir, islice(usable, _MOST_OUTPUT_DIRS)))


def _may_join(known: KnownRuns, folder: RunFolder, run_directory: str, directory: str) -> bool:
    """Return whether an evaluation made for `directory` may be added to an existing run.

    It may not if the user has opened a run in a tracker for this job, and the existing run reports to a
    different one.
    """
    clients = known.setup.clients
    if run_directory in known.trained or any(run.folder.path == folder.path for run in known.open):
        return True
    if clients.keep_runs_open and run_directory != directory:
        return False
    if folder.is_copy_in(Path(run_directory)):  # A copy becomes a new run, which no tracker knows yet.
        return True
    return not known.setup.adoption.reports_elsewhere(folder, clients.trackers(directory))


def _run_of_initial_weights(
    known: KnownRuns, directory: str, model: Module | None, cfg: Config | None
) -> RunFolder | None:
    """Return the run that evaluated the model before its training, if all its results are at iteration 0.

    It must have tested as the training's config does, or it would keep the usual names from the training.
    """
    if not known.untrained:
        return None
    digest = Weights(model).digest
    own = Meaning()
    with log_errors("read the config"):
        if cfg is not None:
            own = Meaning(settings=settings_in(ConfigSnapshot(cfg).parameters))
    for (run_directory, family), run in reversed(known.untrained.items()):
        may_be_same_weights = not digest or family in ("", digest)
        is_of_this_model = run_directory == directory and not run.iteration and may_be_same_weights
        if is_of_this_model and not own.changed_keys(run.own_meaning()):
            return run.folder
    return None


def _interrupted_attempt(output_dir: OutputDir) -> RunFolder | None:
    """Return the run that this job left unfinished before torchrun or SLURM restarted it, if there is one."""
    if not cluster.can_be_restarted():
        return None
    trained = filter(RunFolder.has_training, output_dir.runs())
    of_this_job = list(takewhile(lambda run: cluster.is_this_job(_environment(run)), trained))
    # A job that trains several times in one directory may be at any of those trainings.
    if len(of_this_job) != 1:
        return None
    run = of_this_job[0]
    if run.run_status().status == "completed" or cluster.is_this_attempt(_environment(run)):
        return None
    return run


def _environment(run: RunFolder) -> dict[str, str]:
    """Return the environment of a run's latest training. One that died before recording it is skipped."""
    for segment in reversed(run.trainings()):
        for record in segment.records(Origin.kind):
            if isinstance(record, Origin):
                return record.environment
    return {}


def is_cut_off_at(run: RunFolder, start: int) -> bool:
    """Return whether a run has trained all its steps, those before `start`, and yet has not completed."""
    planned = [segment.start.max_iteration for segment in run.trainings() if segment.start.max_iteration]
    return planned[-1:] == [start] and run.run_status().status != "completed"


def rewind_for(run: RunFolder, save: Save | None, start: int) -> tuple[int | None, list[IterationRecord]]:
    """Decide what a training from iteration `start` abandons of its run. It resumes `save`, if that is known.

    Returns:
        The first iteration whose records are abandoned, or None if none are.
        Records that an earlier resume had abandoned, and that must be recorded again.
    """
    if start == 0:
        if not run.has_training():
            return None, []
        cure = " To go on from its last checkpoint, give --resume." if run.saves() else ""
        logger.warning("The job was restarted, and its run begins again at iteration 0.%s", cure)
        return 0, []
    if not run.segments():
        logger.info("Training resumes at iteration %d, but finds no run to continue. It begins one.", start)
        return None, []
    ends = (segment.written_end() for segment in run.trainings())
    completed_at = {end.iteration for end in ends if end and end.status == "completed"}
    rewind = rewind_at(start, completed_at)
    if save is None:
        return rewind, []
    return _revive_history(run, save, start, rewind)


def _revive_history(run: RunFolder, save: Save, start: int, rewind: int) -> tuple[int, list[IterationRecord]]:
    """Return what `rewind_for` does, for a checkpoint whose history may have been abandoned since its save.

    Say a run saves at iteration 900, is resumed from 500, and is then resumed from 900 after all. What the
    second training recorded is abandoned, and the first one's records from 500 to 900 are recorded again.
    """
    segments = run.segments()
    later_rewinds = {}  # By segment number: the resumes after the save that went back before `start`.
    for segment in segments:
        first_abandoned = segment.start.rewind
        if segment.start.time > save.time and first_abandoned is not None and first_abandoned < start:
            later_rewinds[segment.number] = first_abandoned
    if not later_rewinds or save.iteration + 1 != start:
        return rewind, []
    history = [segment for segment in segments if segment.number < min(later_rewinds)]
    branch_point = min(later_rewinds.values())
    revived = []
    for record in kept_records(history):
        if isinstance(record, Checkpoint) or not isinstance(record, IterationRecord):
            continue
        if branch_point <= record.iteration < rewind:
            revived.append(record)
    return branch_point, revived
