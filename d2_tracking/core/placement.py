"""Finding the run that trained or saved a model's weights, and the run that a resumed training continues.

A model is recognised by the checkpoint that it was seen to load, or else by the digest of a sample of its
weights. Runs note both for each checkpoint that they save, in a `Save`.
"""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fvcore.common.checkpoint import Checkpointer
from torch.nn import Module, Parameter

from ..journal.checkpoints import fingerprint
from ..journal.folder import DEFAULT_JOURNAL, RunFolder, Save
from ..journal.output_dir import OutputDir
from ..journal.records import Checkpoint
from ..upstream import models
from ..upstream.checkpoints import LoadEffects
from ..upstream.events import CheckpointLoaded, Loop
from ..upstream.models import Model, Weights


@dataclass(frozen=True)
class Provenance:
    """Where a model's weights come from: their checkpoint or training, their iteration and their run."""

    description: str  # For people, such as "model_final.pth".
    iteration: int | None = None
    directory: str | None = None  # The output directory of `folder`.
    folder: RunFolder | None = None  # The run that trained or saved the weights, if any did.
    save: Save | None = None
    is_other: bool = False  # Whether they are of a second model of that run, such as an EMA.
    part: str = ""  # The model's name in an ensemble, such as "teacher".
    # Weights that have no run share a new one if this is equal. It is the folder of their checkpoint if that
    # has an iteration, or else their digest. For a model that was trained here, it is the run's id.
    family: str = ""

    @property
    def run_exists(self) -> bool:
        return self.folder is not None and self.folder.path.exists()

    @property
    def classes(self) -> list[str]:
        """The names of the classes that the weights have learnt. Empty if no run knows them."""
        if self.folder is None:
            return []
        save = self.save or max(self.folder.saves(), key=lambda save: save.time, default=None)
        if save is None:
            return []
        if save.classes:
            return save.classes
        # Older journals name the classes only of checkpoints that were offered for upload.
        offered = self.folder.events(Checkpoint)
        return next((each.classes for each in offered if each.fingerprint == save.fingerprint), [])

    def is_in(self, file: Path) -> bool:
        """Return whether the weights are those of this checkpoint, as far as its path tells."""
        is_in_directory = self.directory is None or file.resolve().is_relative_to(self.directory)
        return file.name == self.description and is_in_directory


@dataclass(frozen=True)
class Load:
    """The checkpoint that a model has loaded last."""

    file: Path
    effects: LoadEffects
    left_out: dict[str, Parameter]  # Those that no load has set, and that are still as they were built.
    classes: list[str]  # See `Provenance`.
    url: str  # See `CheckpointLoaded`.


@dataclass(eq=False)
class _KnownModel:
    """A model that was seen to be loaded or trained, with the weights that it had then."""

    model: Callable[[], Module | None]  # A weak reference.
    weights: Weights | None  # None after a failure, when no tensor may be read.
    provenance: Provenance
    file: Path | None = None  # The checkpoint that the model loaded.
    fingerprint: str = ""  # Of that file.
    initial: bool = False  # See `CheckpointLoaded`.
    url: str = ""  # Likewise.
    writes: list[int] = field(default_factory=list)  # See `models.writes`. It stands in for `weights`.
    effects: LoadEffects = field(default_factory=LoadEffects)  # Of the load of `file`.
    left_out: dict[str, list[float]] = field(default_factory=dict)  # The first values of unset parameters.

    def is_unchanged(self) -> bool:
        """Return whether the model is alive and still has those weights."""
        model = self.model()
        if model is None:
            return False
        if self.weights is None and models.writes(model) == self.writes:
            self.weights = Weights(model)
        return self.weights is not None and self.weights.are_those_of(model)


class Placement:
    """Remembers the models that this process has loaded or trained, and finds the runs of their weights.

    `output_dirs` are always the output directories that are worth searching, the likeliest first.
    """

    def __init__(self) -> None:
        self._known: list[_KnownModel] = []  # The oldest first.
        self._loads: list[_KnownModel] = []  # The loads since the last training.
        self._latest: _KnownModel | None = None  # The last load or training.

    def start_afresh(self) -> None:
        """Forget what was loaded or trained last. Models that are still alive stay known."""
        self._loads = []
        self._latest = None

    def note_loaded(self, event: CheckpointLoaded, output_dirs: Sequence[OutputDir]) -> None:
        """Remember that a model has loaded a checkpoint, and look for the run that saved it."""
        file = event.file
        weights = Weights(event.model)
        if event.initial or event.iteration is None:
            provenance = Provenance(file.name, family=weights.digest)
        else:  # The checkpoints of one untracked training make one curve.
            provenance = Provenance(file.name, event.iteration, family=os.path.realpath(file.parent))
        known = _KnownModel(
            weakref.ref(event.model), weights, provenance, file, _fingerprint(file), event.initial
        )
        known.writes = models.writes(event.model)
        known.effects = event.effects
        known.url = event.url
        set_before = self._set_parameters()
        for name, parameter in models.parameters_left_out(event.model, event.effects.missing or ()).items():
            if id(parameter) not in set_before:
                known.left_out[name] = models.head(parameter).tolist()
        self._remember(known)
        self._loads = [*self._loads[-20:], known]
        _look_up(known, output_dirs)  # At once, since a running training may save under this name again.

    def note_trained(
        self, provenance: Provenance, trained: list[Module], others: list[Module], failed: bool
    ) -> None:
        """Remember the models that a training has trained, and `others` that it has changed, such as an EMA.

        If it has `failed`, no tensor is read.
        """
        self._loads = []
        self._latest = _KnownModel(lambda: None, None, provenance)  # In case no model was found.
        for model in (*others, *trained):
            weights = None if failed else Weights(model)
            known = _KnownModel(weakref.ref(model), weights, provenance, writes=models.writes(model))
            if not any(model is each for each in trained):
                description = f"a second model ({type(model).__name__})"
                known.provenance = replace(provenance, description=description, is_other=True)
            self._remember(known)

    def note_moved(self, before: RunFolder, after: RunFolder) -> None:
        """Give the weights of run `before` to run `after`, as when a copied run becomes a new one."""
        for known in filter(None, [*self._known, *self._loads, self._latest]):
            if known.provenance.folder and known.provenance.folder.path == before.path:
                known.provenance = replace(known.provenance, folder=after)

    def provenance_of(
        self, model: Model | None, named_files: Sequence[Path], output_dirs: Sequence[OutputDir]
    ) -> Provenance:
        """Return where a model's present weights come from. `named_files` are checkpoints in its configs."""
        digest = Weights(model).digest
        if not digest:
            return self._latest_provenance(named_files, output_dirs)
        known = self._identify_unchanged(model)
        if known and _look_up(known, output_dirs).folder:
            return _provenance_of_part(known, model, digest)
        # `load_state_dict`, a copy of a model, and a load while nothing was tracked all go unseen.
        # So search the runs' saves for the digest, and then the other known models.
        near_files = [output_dir for file in named_files for output_dir in OutputDir.around(file)]
        saver = _find_save(
            [*output_dirs[:1], *near_files, *output_dirs],
            lambda save: digest in (save.weights, *save.others),
            digest,
            [file.name for file in named_files],
        )
        if saver:
            return saver
        if known:
            return known.provenance
        for other in reversed(self._known):
            if other.weights and other.weights.digest == digest:
                return other.provenance
        return Provenance("unknown", family=digest)

    def load_of(self, model: Model | None) -> Load | None:
        """Return the checkpoint that a model was seen to load, if the model has not changed since."""
        known = self._identify_unchanged(model)
        whole = known.model() if known else None
        if known is None or whole is None or known.file is None:
            return None
        own = set(map(id, models.parameters_of(model)))  # The model may be one member of an ensemble.
        left_out = {}
        for name, each in whole.named_parameters():
            was_left_out = id(each) in own and name in known.left_out
            if was_left_out and models.head(each).tolist() == known.left_out[name]:
                left_out[name] = each
        return Load(known.file, known.effects, left_out, known.provenance.classes, known.url)

    def url_of(self, model: Model | None) -> str:
        """Return the URL of a model's last load. It is "" for a local file, and once a training has ended."""
        known = self._identify(model)
        return known.url if known else ""

    def is_untouched(self, model: Module, failed: bool) -> bool:
        """Return whether a model is as it was when it was loaded, or when an earlier training left it."""
        known = self._identify(model)
        if known is None:
            return False
        whole = known.model()
        if whole is None or models.writes(whole) != known.writes:
            return False
        return failed or known.is_unchanged()

    def has_loaded(self, iteration: int) -> bool:
        """Return whether a checkpoint of this iteration has been loaded since the last training."""
        return any(load.provenance.iteration == iteration for load in self._loads)

    def file_of(self, model: Model | None, trained: Module | None) -> Path | None:
        """Return the checkpoint that a model has loaded, if it still has those weights.

        An ensemble that also holds the `trained` model has loaded for a resume, and that gives None.
        """
        known = self._identify_unchanged(model)
        if known is None or models.is_part_of(trained, known.model()):
            return None
        return known.file

    def run_to_resume(
        self, output_dir: OutputDir, start: int, model: Module | None, last_trained: RunFolder | None
    ) -> tuple[RunFolder | None, Save | None]:
        """Return the run that a training from a later iteration continues, and the save that it resumes.

        The first choice is the run of the model's weights. The next is `last_trained`, which this process
        trained in the directory. The last is `last_saver`. A run of None stands for a new one, and a save
        of None for an unknown one.
        """
        resumable = (start - 1, start)  # The iterations of a checkpoint from which it could start.
        known = self._identify(model)
        fitting_loads = [load for load in self._loads if load.provenance.iteration in resumable]
        if fitting_loads and known not in self._loads:
            known = fitting_loads[-1]
        found = _look_up(known, [output_dir]) if known else None
        if not (found and found.folder):
            found = _save_before(start, model, output_dir) or found
        if found and found.run_exists and found.directory == output_dir.directory:
            return found.folder, found.save
        is_from_elsewhere = known and not (known.file and output_dir.holds(known.file))
        if is_from_elsewhere and found and found.iteration in resumable:
            return None, None  # It goes on from another directory's work, which no run here has seen.
        if last_trained and last_trained.path.exists():
            return last_trained, None
        return self.last_saver(output_dir)

    def last_saver(self, output_dir: OutputDir) -> tuple[RunFolder | None, Save | None]:
        """Return the run that saved the directory's last checkpoint, with that save, or else its latest."""
        file = output_dir.last_checkpoint()
        if file:
            found = _saver_of(file, _fingerprint(file), [output_dir])
            if found and found.directory == output_dir.directory:
                return found.folder, found.save
        return output_dir.latest_run(), None

    def _latest_provenance(self, named_files: Sequence[Path], output_dirs: Sequence[OutputDir]) -> Provenance:
        """Return the likeliest provenance for a model without weights to sample, such as a plain function.

        It is that of the last load or training, else of the config's checkpoint, else of `last_checkpoint`.
        """
        if self._latest:
            return _look_up(self._latest, output_dirs)
        last_checkpoints = [output_dir.last_checkpoint() for output_dir in output_dirs[:1]]
        for file in filter(None, [*named_files[:1], *last_checkpoints]):
            found = _saver_of(file, _fingerprint(file), output_dirs)
            if found:
                return found
        return Provenance("unknown")

    def _set_parameters(self) -> set[int]:
        """Return the `id` of each parameter that a load or a training has set."""
        found = set()
        for known in self._known:
            model = known.model()
            if model is not None:
                found |= {id(each) for name, each in model.named_parameters() if name not in known.left_out}
        return found

    def _remember(self, known: _KnownModel) -> None:
        """Make this the latest entry. Drop any earlier entry of its model, and those of dead models."""
        model = known.model()
        kept = [each for each in self._known if each.model() is not None and each.model() is not model]
        self._known = [*kept, known]
        self._latest = known

    def _identify(self, model: Model | None) -> _KnownModel | None:
        """Return the latest entry whose model shares this one's tensors, as a DDP wrapper does."""
        return next((each for each in reversed(self._known) if models.is_part_of(model, each.model())), None)

    def _identify_unchanged(self, model: Model | None) -> _KnownModel | None:
        known = self._identify(model)
        if known and known.is_unchanged():
            return known
        return None


def _provenance_of_part(known: _KnownModel, model: Model | None, digest: str) -> Provenance:
    """Return the provenance of `model`, which is the known model or, in an ensemble, one of its members."""
    whole = known.model()
    part = models.path_in(model, whole)
    if whole is None or not part:
        return known.provenance
    save = known.provenance.save
    if save and any(Weights(member).digest in save.others for member in whole.children()):
        # The run trained one member, and noted the rest as second models.
        return replace(known.provenance, is_other=digest in save.others)
    return replace(known.provenance, part=part)


def _look_up(known: _KnownModel, output_dirs: Sequence[OutputDir]) -> Provenance:
    """Bring a known model's provenance up to date, and return it.

    This follows a run whose output directory was renamed, and looks for the run that saved the model's file.
    """
    run = known.provenance.folder
    if run and not run.path.exists():
        parent = Path(str(known.provenance.directory)).parent
        for moved in parent.glob(f"*/{DEFAULT_JOURNAL}/{run.id}"):
            directory = str(moved.parents[1])
            known.provenance = replace(known.provenance, directory=directory, folder=RunFolder(moved))
    if known.file and known.weights and not known.provenance.folder:
        found = _saver_of(known.file, known.fingerprint, output_dirs, known.weights.digest)
        # A model that is about to be fine-tuned may have taken only a part of the file.
        if found and found.save and (not known.initial or found.save.weights == known.weights.digest):
            known.provenance = replace(found, description=known.file.name)
    return known.provenance


def _save_before(start: int, model: Module | None, output_dir: OutputDir) -> Provenance | None:
    """Find a save of the model's present weights, made at the iteration before `start`."""
    digest = Weights(model).digest
    if not digest:
        return None
    return _find_save([output_dir], lambda save: save.weights == digest and save.iteration + 1 == start)


def _saver_of(
    file: Path, content: str, output_dirs: Sequence[OutputDir], digest: str = ""
) -> Provenance | None:
    """Find the run that saved a checkpoint, even under another name, by the file's fingerprint `content`.

    A save without a fingerprint matches by name, unless it notes other weights than `digest`.
    """

    def matches_by_name(save: Save) -> bool:
        may_be_same_weights = not digest or save.weights in ("", digest)
        return not save.fingerprint and save.name == file.name and may_be_same_weights

    output_dirs = [*OutputDir.around(file), *output_dirs]
    if content:
        found = _find_save(output_dirs, lambda save: save.fingerprint == content, digest, [file.name])
        if found:
            return found
    return _find_save([output_dir for output_dir in output_dirs if output_dir.holds(file)], matches_by_name)


def _find_save(
    output_dirs: Iterable[OutputDir],
    matches: Callable[[Save], bool],
    digest: str = "",
    names: Collection[str] = (),
) -> Provenance | None:
    """Find a matching save in the first output directory that has any.

    The run that made such a save last is chosen. Among that run's, a save with one of these `names` comes
    first, and then the earliest. `digest` tells whether the weights in question are a second model's.
    """
    for output_dir in dict.fromkeys(output_dirs):
        found = []
        for run in output_dir.runs():
            found += [(run, save) for save in run.saves() if matches(save)]
        if not found:
            continue
        run, _ = max(found, key=lambda pair: pair[1].time)
        saves = [save for saver, save in found if saver is run]
        save = min(saves, key=lambda save: (save.name not in names, save.iteration, save.name))
        is_other = digest in save.others
        return Provenance(save.name, save.iteration, output_dir.directory, run, save, is_other)
    return None


def _fingerprint(file: Path) -> str:
    """Return a checkpoint's fingerprint, or "" if the file cannot be read."""
    with suppress(OSError):
        return fingerprint(file)
    return ""


class TrainedModels:
    """Tells which models a training has changed, by comparing their weights with an early sample.

    `is_late` says that steps were taken before the sample, so that equal weights prove nothing.
    """

    def __init__(self, candidates: list[Module], is_late: bool) -> None:
        self._is_late = is_late
        self._before = weakref.WeakKeyDictionary({model: Weights(model) for model in candidates})

    def at_end(self, loop: Loop, placement: Placement, failed: bool) -> tuple[list[Module], list[Module]]:
        """Return the models that the loop has trained, and the others that it has changed, such as an EMA.

        If it has `failed`, no tensor is read.
        """
        candidates = (model for model in loop.models() if not placement.is_untouched(model, failed))
        changed = [model for model in candidates if self._has_changed(model, failed)]
        if loop.model is not None:
            trained = [loop.model]
        else:
            trained = list(filter(models.has_gradients, changed)) or list(filter(models.was_updated, changed))
        others = [model for model in changed if not any(models.is_part_of(model, each) for each in trained)]
        return trained, others

    def _has_changed(self, model: Module, failed: bool) -> bool:
        if (failed or self._is_late) and models.was_updated(model):
            return True
        if model not in self._before:  # It was made during the training, as by a hook.
            return not self._is_late
        return not failed and not self._before[model].are_those_of(model)


def second_models(checkpointer: Checkpointer, trained: Module) -> list[str]:
    """Return the digests of the models that a checkpointer saves besides the trained one, such as an EMA."""
    saved = models.held_by([checkpointer.model, *checkpointer.checkpointables.values()])
    if models.path_in(trained, checkpointer.model):  # It saves the student in an ensemble with its teacher.
        saved += checkpointer.model.children()
    digests = [Weights(model).digest for model in saved if not models.is_part_of(trained, model)]
    if not digests:  # The usual case, in which the trained model need not be sampled.
        return []
    trained_digest = Weights(trained).digest
    return [digest for digest in digests if digest not in ("", trained_digest)]
