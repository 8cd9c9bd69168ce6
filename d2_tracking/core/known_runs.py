"""The runs that this process has met, which of them new work belongs to, and what a resume abandons."""

from collections.abc import Iterable
from itertools import islice, takewhile
from pathlib import Path

from torch.nn import Module

from ..capture import cluster
from ..delivery.faults import log_errors
from ..journal.folder import RunFolder, Save
from ..journal.output_dir import OutputDir
from ..journal.records import Checkpoint, IterationRecord, Origin
from ..journal.rules import kept_records, rewind_at
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import CheckpointLoaded
from ..upstream.models import Model, Weights
from ..util import logger
from .adoption import Adoption
from .clients import Clients
from .naming import AccountedFor, Results
from .placement import Placement, Provenance
from .tracked_run import RunState, TrackedRun

_MOST_OUTPUT_DIRS = 20  # A long sweep must not search the directories of all its trials at each load.


class KnownRuns:
    """Chooses runs for `Job`, and opens none."""

    def __init__(self, clients: Clients, adoption: Adoption) -> None:
        self.placement = Placement()
        self.trained: dict[str, TrackedRun] = {}  # The latest in each directory.
        self._clients, self._adoption = clients, adoption
        self._accounted_for: AccountedFor = {}
        self._runs: dict[str, TrackedRun] = {}  # By their folders.
        self._untrained: dict[tuple[str, str], TrackedRun] = {}  # By directory and `Provenance.family`.

    @property
    def open(self) -> list[TrackedRun]:
        return [run for run in list(self._runs.values()) if run.state is not RunState.CLOSED]

    @property
    def any(self) -> bool:
        return bool(self._runs)

    def forget(self) -> None:
        self._runs, self.trained, self._untrained = {}, {}, {}

    def start_afresh(self) -> None:
        """Keep what has happened so far from deciding about results of unknown origin."""
        self.placement.start_afresh()
        self._untrained = {}

    def note_load(self, event: CheckpointLoaded, directory: str) -> None:
        self.placement.loaded(event, self._output_dirs(directory))

    def provenance(
        self, model: Model | None, directory: str, cfgs: Iterable[Config | None] = ()
    ) -> Provenance:
        named = [Path(name).absolute() for name in map(configs.weights, cfgs) if name]
        return self.placement.of(model, named, self._output_dirs(directory))

    def likeliest(self, directory: str) -> Provenance:
        """Return the owner of results that come with no model."""
        found = self.provenance(None, directory)
        if found.run_exists and found.directory == directory:
            return found
        return Provenance("unknown", None, directory, self._clients.output_dir(directory).latest_run())

    def at(self, folder: RunFolder | None, directory: str) -> TrackedRun:
        """Return the run in this folder, or with None, a new one. A copied run becomes one of its own."""
        output_dir = self._clients.output_dir(directory)
        if folder and folder.is_copy_in(Path(directory)):
            copied, folder = folder, None
            with log_errors("make a copied run a new one"):
                folder = output_dir.branch(copied)
                self.placement.moved(copied, folder)
        folder = folder or output_dir.new_run()
        if str(folder.path) not in self._runs:
            options, results = self._clients.options(directory), Results(folder, self._accounted_for)
            self._runs[str(folder.path)] = TrackedRun(folder, directory, options, results)
        return self._runs[str(folder.path)]

    def for_training(
        self, directory: str, start: int, model: Module | None
    ) -> tuple[TrackedRun, Save | None]:
        """Return the run of a training from this iteration, and the save that it resumes, if known."""
        # The user of `init_clearml` has asked for a new task if its run holds no training.
        prepared = (run for run in self.open if run.state is RunState.PREPARED and not run.has_trained)
        folder, save = next((run.folder for run in prepared if run.directory == directory), None), None
        if folder is None and start > 0:
            earlier = self.trained[directory].folder if directory in self.trained else None
            folder, save = self.placement.to_continue(
                self._clients.output_dir(directory), start, model, earlier
            )
        elif folder is None:
            folder = interrupted_attempt(self._clients.output_dir(directory))
            if folder is None and self._untrained:
                folder = self._baseline(directory, Weights(model).digest)
        run = self.trained[directory] = self.at(folder, directory)
        self._untrained = {}
        return run, save

    def for_results(self, of: Provenance, directory: str, iteration: int) -> TrackedRun:
        """Return the run of the weights, or else the one for weights like them in the given directory."""
        if of.run_exists and self._may_join(run := self.at(of.folder, str(of.directory)), directory):
            return run
        if self._clients.keep_runs_open and (kept := [run for run in self.open if not run.has_trained]):
            return kept[0]
        earlier = self._untrained.pop((directory, of.family), None)
        folder = earlier.folder if earlier and earlier.folder.path.exists() else None
        if folder is None and of.family == directory:  # Earlier jobs may have begun the curve.
            folder = next(
                filter(RunFolder.is_of_untracked_training, self._clients.output_dir(directory).runs()[:1]),
                None,
            )
        run = self.at(folder, directory)
        self._untrained[directory, of.family] = run
        run.iteration = max(iteration, run.iteration or 0)
        return run

    def _may_join(self, run: TrackedRun, directory: str) -> bool:
        """Return False if the user has opened a tracker's run for this job, which that run cannot reach."""
        if run.state is not RunState.CLOSED or run.directory in self.trained:
            return True
        if self._clients.keep_runs_open and run.directory != directory:
            return False
        return not self._adoption.reports_elsewhere(run.folder, self._clients.trackers(directory))

    def _baseline(self, directory: str, digest: str) -> RunFolder | None:
        """Return the run that an evaluation of the initial weights has begun, if its results sit at 0."""
        for (where, family), run in reversed(self._untrained.items()):
            if where == directory and not run.iteration and (not digest or family in ("", digest)):
                return run.folder
        return None

    def _output_dirs(self, first: str) -> list[OutputDir]:
        directories = dict.fromkeys([first, *(run.directory for run in reversed(self._runs.values()))])
        usable = (
            each for each in directories if "://" not in each or self._clients.options(each).journal_dir
        )
        return list(map(self._clients.output_dir, islice(usable, _MOST_OUTPUT_DIRS)))


def interrupted_attempt(output_dir: OutputDir) -> RunFolder | None:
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
