"""Which run a model's weights belong to, and which run a resumed training continues."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fvcore.common.checkpoint import Checkpointer
from torch.nn import Module

from ..journal.checkpoints import fingerprint
from ..journal.folder import DEFAULT_JOURNAL, RunFolder, Save
from ..journal.output_dir import OutputDir
from ..upstream import models
from ..upstream.events import CheckpointLoaded, Loop
from ..upstream.models import Model, Weights


@dataclass(frozen=True)
class Provenance:
    """Where some weights come from."""

    description: str  # For people, such as "model_final.pth".
    iteration: int | None = None
    directory: str | None = None
    folder: RunFolder | None = None  # Of the run that trained or saved them, if any did.
    save: Save | None = None
    is_other: bool = False  # Whether they are of a second model of that run, such as a moving average.
    part: str = ""  # Their name in an ensemble of models, such as "teacher".
    family: str = ""  # Weights of no run share a new one if this is equal.

    @property
    def run_exists(self) -> bool:
        return self.folder is not None and self.folder.path.exists()

    def is_in(self, file: Path) -> bool:
        """Return whether the weights are those of this checkpoint, as far as its path tells."""
        is_near = self.directory is None or file.resolve().is_relative_to(self.directory)
        return file.name == self.description and is_near


@dataclass(eq=False)
class _Known:
    """A model that was seen to be loaded or trained."""

    model: Callable[[], Module | None]
    weights: Weights | None  # None after a failure, when no tensor may be read.
    provenance: Provenance
    file: Path | None = None  # The checkpoint that it loaded.
    fingerprint: str = ""
    initial: bool = False
    writes: list[int] = field(default_factory=list)  # Stands in for `weights`.

    def is_unchanged(self) -> bool:
        if (model := self.model()) is None:
            return False
        if self.weights is None and models.writes(model) == self.writes:
            self.weights = Weights(model)
        return self.weights is not None and self.weights.are_those_of(model)


class Placement:
    """Each method takes the output directories that are worth searching, the likeliest first."""

    def __init__(self) -> None:
        self._known: list[_Known] = []  # The oldest first.
        self._loads: list[_Known] = []  # Those since the last training.
        self._latest: _Known | None = None

    def start_afresh(self) -> None:
        """Forget what happened last. Models that are still alive stay known."""
        self._loads, self._latest = [], None

    def loaded(self, event: CheckpointLoaded, output_dirs: Sequence[OutputDir]) -> None:
        weights, file = Weights(event.model), event.file
        iteration = None if event.initial else event.iteration
        # The checkpoints of one untracked training make one curve.
        family = weights.digest if iteration is None else os.path.realpath(file.parent)
        stranger = Provenance(file.name, iteration, family=family)
        known = _Known(weakref.ref(event.model), weights, stranger, file, _fingerprint(file), event.initial)
        known.writes = models.writes(event.model)
        self._loads = [*self._loads[-20:], self._remember(known)]
        _look_up(known, output_dirs)  # Now, since a training that still runs may save under this name again.

    def trained(self, provenance: Provenance, own: list[Module], others: list[Module], failed: bool) -> None:
        """Note the models that a training has trained, and others that it has changed."""
        self._loads, self._latest = [], _Known(lambda: None, None, provenance)
        for model in (*others, *own):
            second = replace(
                provenance, description=f"a second model ({type(model).__name__})", is_other=True
            )
            of = provenance if any(model is each for each in own) else second
            weights = None if failed else Weights(model)
            self._remember(_Known(weakref.ref(model), weights, of, writes=models.writes(model)))

    def of(self, model: Model | None, named: Sequence[Path], output_dirs: Sequence[OutputDir]) -> Provenance:
        """Return where a model's present weights come from. Configs in sight have `named` these files."""
        digest = Weights(model).digest
        if not digest:  # With nothing to go by, the latest weights are the likeliest.
            files = [
                *named[:1],
                *filter(None, (output_dir.last_checkpoint() for output_dir in output_dirs[:1])),
            ]
            saved = (_saver_of(file, _fingerprint(file), output_dirs) for file in files)
            found = _look_up(self._latest, output_dirs) if self._latest else next(filter(None, saved), None)
            return found or Provenance("unknown")
        known = self._identify(model)
        known = known if known and known.is_unchanged() else None
        if known and _look_up(known, output_dirs).folder:
            return _of_part(known, model, digest)
        # `load_state_dict`, a copy of a model, and a load while nothing was tracked all go unseen.
        near = [output_dir for file in named for output_dir in OutputDir.around(file)]
        output_dirs, names = [*output_dirs[:1], *near, *output_dirs], [file.name for file in named]
        saver = _find(output_dirs, lambda save: digest in (save.weights, *save.others), digest, names)
        twins = (each for each in reversed(self._known) if each.weights and each.weights.digest == digest)
        known = known or next(twins, None)
        return saver or (known.provenance if known else Provenance("unknown", family=digest))

    def moved(self, before: RunFolder, after: RunFolder) -> None:
        """Take note that the weights known to be of one run are now another's."""
        for known in filter(None, [*self._known, *self._loads, self._latest]):
            if known.provenance.folder and known.provenance.folder.path == before.path:
                known.provenance = replace(known.provenance, folder=after)

    def is_untouched(self, model: Module, failed: bool) -> bool:
        """Return whether a model is as it was when it was loaded, or when an earlier training left it."""
        known = self._identify(model)
        if known is None or (whole := known.model()) is None:
            return False
        return models.writes(whole) == known.writes and (failed or known.is_unchanged())

    def has_loaded(self, iteration: int) -> bool:
        return any(load.provenance.iteration == iteration for load in self._loads)

    def file_of(self, model: Model | None) -> Path | None:
        """Return the checkpoint that a model has loaded, if it still has those weights."""
        known = self._identify(model)
        return known.file if known and known.is_unchanged() else None

    def to_continue(
        self, output_dir: OutputDir, start: int, model: Module | None, just_trained: RunFolder | None
    ) -> tuple[RunFolder | None, Save | None]:
        """Return the run that a training from a later iteration continues, and the save that it resumes."""
        own = self._identify(model)
        fitting = [load for load in self._loads if load.provenance.iteration in (start - 1, start)]
        known = own if own and (own in self._loads or not fitting) else next(reversed(fitting), None)
        found = _look_up(known, [output_dir]) if known else None
        if not (found and found.folder) and (digest := Weights(model).digest):
            found = (
                _find([output_dir], lambda save: (save.weights, save.iteration + 1) == (digest, start))
                or found
            )
        if found and found.run_exists and found.directory == output_dir.directory:
            return found.folder, found.save
        is_foreign = known and not (known.file and output_dir.holds(known.file))
        if is_foreign and found and found.iteration in (start - 1, start):
            return None, None  # It goes on from another directory's work, which no run here has seen.
        if just_trained and just_trained.path.exists():
            return just_trained, None
        return self.last_saver(output_dir)

    def last_saver(self, output_dir: OutputDir) -> tuple[RunFolder | None, Save | None]:
        """Return the run that saved the directory's last checkpoint, or else its latest."""
        file = output_dir.last_checkpoint()
        found = _saver_of(file, _fingerprint(file), [output_dir]) if file else None
        is_here = found and found.directory == output_dir.directory
        return (found.folder, found.save) if found and is_here else (output_dir.latest_run(), None)

    def _remember(self, known: _Known) -> _Known:
        model = known.model()
        others = (each for each in self._known if (other := each.model()) is not None and other is not model)
        self._known, self._latest = [*others, known], known
        return known

    def _identify(self, model: Model | None) -> _Known | None:
        return next((each for each in reversed(self._known) if models.is_part_of(model, each.model())), None)


def _of_part(known: _Known, model: Model | None, digest: str) -> Provenance:
    """Return the provenance of a known model, or of a member of it if it is an ensemble."""
    whole, save = known.model(), known.provenance.save
    if whole is None or not (part := models.path_in(model, whole)):
        return known.provenance
    if save and any(Weights(member).digest in save.others for member in whole.children()):
        # The run trained one of the members.
        return replace(known.provenance, is_other=digest in save.others)
    return replace(known.provenance, part=part)


def _look_up(known: _Known, output_dirs: Sequence[OutputDir]) -> Provenance:
    """Find the run that saved a model's file, or where its run is now that its directory has a new name."""
    if (run := known.provenance.folder) and not run.path.exists():
        for moved in Path(str(known.provenance.directory)).parent.glob(f"*/{DEFAULT_JOURNAL}/{run.id}"):
            known.provenance = replace(
                known.provenance, directory=str(moved.parents[1]), folder=RunFolder(moved)
            )
    if known.file and known.weights and not known.provenance.folder:
        found = _saver_of(known.file, known.fingerprint, output_dirs, known.weights.digest)
        # A model that is about to be fine-tuned may have taken only a part of the file.
        if found and found.save and not (known.initial and found.save.weights != known.weights.digest):
            known.provenance = replace(found, description=known.file.name)
    return known.provenance


def _saver_of(
    file: Path, content: str, output_dirs: Sequence[OutputDir], digest: str = ""
) -> Provenance | None:
    """Find the run that saved a file, also under another name. Notes without a fingerprint go by name."""

    def has_the_name(save: Save) -> bool:
        return (
            not save.fingerprint and save.name == file.name and (not digest or save.weights in ("", digest))
        )

    output_dirs = [*OutputDir.around(file), *output_dirs]
    found = (
        _find(output_dirs, lambda save: save.fingerprint == content, digest, [file.name]) if content else None
    )
    return found or _find([output_dir for output_dir in output_dirs if output_dir.holds(file)], has_the_name)


def _find(
    output_dirs: Iterable[OutputDir],
    matches: Callable[[Save], bool],
    digest: str = "",
    names: Collection[str] = (),
) -> Provenance | None:
    """Return the run that made a matching save last, with the one in `names`, or else its earliest."""
    for output_dir in dict.fromkeys(output_dirs):
        if found := [(run, save) for run in output_dir.runs() for save in run.saves() if matches(save)]:
            run = max(found, key=lambda pair: pair[1].time)[0]
            saves = (save for saver, save in found if saver is run)
            save = min(saves, key=lambda save: (save.name not in names, save.iteration, save.name))
            return Provenance(
                save.name, save.iteration, output_dir.directory, run, save, digest in save.others
            )
    return None


def _fingerprint(file: Path) -> str:
    with suppress(OSError):
        return fingerprint(file)
    return ""


class TrainedModels:
    """Samples the models in sight when it is made, which should be early in the training."""

    def __init__(self, in_sight: list[Module], is_late: bool) -> None:
        self._is_late = is_late  # Whether steps have been taken already.
        self._before = weakref.WeakKeyDictionary({model: Weights(model) for model in in_sight})

    def at_end(self, loop: Loop, placement: Placement, failed: bool) -> tuple[list[Module], list[Module]]:
        """Return the trained model, and others such as its average. After a failure, no tensor is read."""
        candidates = (model for model in loop.models() if not placement.is_untouched(model, failed))
        changed = [model for model in candidates if self._has_changed(model, failed)]
        if loop.model is not None:
            own = [loop.model]
        else:
            own = list(filter(models.has_gradients, changed)) or list(filter(models.was_updated, changed))
        return own, [model for model in changed if not any(models.is_part_of(model, each) for each in own)]

    def _has_changed(self, model: Module, failed: bool) -> bool:
        if (failed or self._is_late) and models.was_updated(model):
            return True
        if model not in self._before:  # It was made during the training, as by a hook.
            return not self._is_late
        return not failed and not self._before[model].are_those_of(model)


def second_models(checkpointer: Checkpointer, trained: Module) -> list[str]:
    """Return the digests of the models that a checkpointer saves and that are not the trained one."""
    saved = models.held_by([checkpointer.model, *checkpointer.checkpointables.values()])
    if models.path_in(trained, checkpointer.model):  # It saves the student in an ensemble with its teacher.
        saved += checkpointer.model.children()
    digests = [Weights(each).digest for each in saved if not models.is_part_of(trained, each)]
    own = Weights(trained).digest if digests else ""  # As a rule there is no second model to tell it from.
    return [digest for digest in digests if digest not in ("", own)]
