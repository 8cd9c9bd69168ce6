"""What an evaluation has measured, and what each name of a run's evaluations stands for.

A name, such as "bbox" or "test/segm_2", is the part of a result's series before its metric. The definitions
of a run's names are files in its folder, which `docs/internals/journal.md` describes.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..util import digest, known_fields
from .folder import RunFolder
from .records import Cell, Table
from .rules import is_same_value, number_of

SECOND_MODEL = "second"  # The `Meaning.model` of one that changes with the trained model, such as an EMA.
A_SECOND_MODEL = "a second model, such as an EMA"  # What readers are told of that one.
DIGEST_LENGTH = 8  # So much of a digest of labels is shown.
UNEXPLAINED = "a further result for the same weights, for a reason that is not known"

_TABLE = "evaluations"
_COLUMNS = ["name", "data set", "labels", "weights", "command", "config differences"]

# The keys that decide how a model is tested, in yacs configs and LazyConfigs, and the exceptions among them.
_OF_TESTING = re.compile(
    r"(MODEL|TEST|model|dataloader\.(test\.mapper|evaluator))\..*|.*[._]TEST[._]?.*|INPUT\.FORMAT"
)
_NOT_OF_TESTING = re.compile(
    r"^(DATASETS\.TEST|MODEL\.(WEIGHTS|DEVICE)|TEST\.(EVAL_PERIOD|EXPECTED_RESULTS|PRECISE_BN.*))$"
    r"|(?<![a-z])(train|loss|criterion|freeze|batch_size|per_batch|positive_fraction|vis_period|output_dir)(?![a-z])"
    r"|(?<![a-z])(iou_thresholds|iou_labels|matchers?|smooth_l1_beta|boundary_thresh|append_gt|min_keypoints)(?![a-z])"
    r"|(?<![a-z])(dropout|drop_path|drop_rate|act_checkpoint|use_checkpoint)(?![a-z])"
    r"|_weight$|dataset_name$|^TEST\.AUG\.ENABLED$",
    re.IGNORECASE,
)


def settings_in(parameters: Mapping[str, Any], with_tta: bool = False) -> dict[str, Any]:
    """Return those of a config's parameters that decide how a model is tested.

    The keys of `TEST.AUG` are among them only `with_tta`, for a model that does test-time augmentation.
    """
    settings = {}
    for key, value in parameters.items():
        affects_testing = _OF_TESTING.fullmatch(key) and not _NOT_OF_TESTING.search(key)
        if affects_testing and (with_tta or not key.startswith("TEST.AUG.")):
            settings[key] = value
    return settings


@dataclass(frozen=True)
class Meaning:
    """What an evaluation has measured: on which labels, with which test settings, and of which model.

    Any part may be unknown, and then differs from nothing.
    """

    dataset: str | None = None
    labels: str = ""  # The digest of the test set as it was scored. Empty if unknown.
    settings: dict[str, Any] = field(default_factory=dict)  # See `settings_in`. Empty if unknown.
    # Empty for the model that the run trains. Else `SECOND_MODEL`, the name of a member of an ensemble, or
    # the description of a frozen model. None if unknown.
    model: str | None = None

    def has_other_labels(self, other: "Meaning") -> bool:
        """Return whether the two are known to be on different labels. Without digests, names must tell."""
        if self.labels and other.labels:
            return self.labels != other.labels
        return bool(self.dataset and other.dataset) and self.dataset != other.dataset

    def changed_keys(self, other: "Meaning") -> list[str]:
        """Return the keys of the test settings that are known to differ between the two."""
        if not (self.settings and other.settings):
            return []
        changed = []
        for key in sorted({*self.settings, *other.settings}):
            # A yacs config has every key, unless its version differs. A LazyConfig leaves defaults out.
            is_lazy = key[:1].islower()
            is_comparable = is_lazy or (key in self.settings and key in other.settings)
            if is_comparable and not _is_same_setting(key, self.settings.get(key), other.settings.get(key)):
                changed.append(key)
        return changed

    def changes_from(self, other: "Meaning") -> str:
        """Describe how the test settings differ from another's, as "INPUT.MIN_SIZE_TEST = 600, not 800"."""
        keys = self.changed_keys(other)
        return "; ".join(f"{key} = {self.settings.get(key)}, not {other.settings.get(key)}" for key in keys)

    def completed_by(self, other: "Meaning") -> "Meaning":
        """Return this meaning, with whatever it does not know taken from another."""
        return Meaning(
            dataset=self.dataset or other.dataset,
            labels=self.labels or other.labels,
            settings=self.settings or other.settings,
            model=other.model if self.model is None else self.model,
        )


def _is_same_setting(key: str, one: Any, other: Any) -> bool:
    """Return whether a setting has the same value twice. An absolute path counts by its last part.

    On a cluster, each attempt of a job may find the same file in another folder.
    """
    if all(isinstance(value, str) and value.startswith("/") for value in (one, other)):
        return Path(one).name == Path(other).name
    return is_same_value(key, one, other)


@dataclass(frozen=True)
class Definition:
    """One use of a name: its meaning, and what people need to recognise it. It is a row of a table."""

    names: list[str]  # One for each task, such as "bbox_2" and "segm_2".
    meaning: Meaning
    number: str = ""  # The ending of the names that tells them from the usual ones, such as "_2".
    weights: str = ""  # Such as "model_final.pth".
    command: str = ""
    is_plain: bool = False  # Whether the names are those that `EvalHook` gives.
    is_imported: bool = False  # Whether the settings were read from an untracked job's files.
    # `EvaluationNames.relate` fills in how the meaning differs from that of the usual name:
    differences: str = ""  # In the test settings.
    is_relabelled: bool = False

    def sentence(self) -> str:
        """Return the definition as a line for the log."""
        text = f"{' and '.join(self.names)} stands for {self.weights or 'a further evaluation'}"
        if self.meaning.dataset:
            text += f" on {self.meaning.dataset}"
        if self.is_relabelled:
            text += ", with other labels"
        if self.differences:
            text += f", with {self.differences}"
        return f"{text}."


class EvaluationNames:
    """Keeps what each evaluation name of a run stands for, and makes the table `evaluations` from that.

    A name keeps its first meaning, and another meaning takes the next number:

        for number in evaluation_suffixes():
            definition = names.relate(Definition([f"bbox{number}"], meaning, number), own)
            if names.claim(definition):
                break

    A name's first file is created exclusively, so this holds across processes too.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._directory = run.path / "evaluations"
        self._known: dict[Path, Definition] = {}  # By file. A file never changes, and is read only once.
        self.update()

    def update(self) -> None:
        """Read the definitions that other processes have added. `claim` does so too."""
        with suppress(OSError):
            for file in sorted(set(self._directory.glob("*.json")) - self._known.keys()):
                with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
                    self._known[file] = _from_json(json.loads(file.read_bytes()))

    def uses_of(self, name: str) -> list[Definition]:
        """Return the definitions of a name. In a journal of format 2, a name that is in use may have none."""
        return [definition for definition in self._known.values() if name in definition.names]

    def meaning_of(self, name: str) -> Meaning:
        """Return all that is known of a name's meaning."""
        meaning = Meaning()
        for definition in self.uses_of(name):
            meaning = meaning.completed_by(definition.meaning)
        return meaning

    def models_of(self, name: str) -> set[str]:
        """Return the models that a name stands for. Only a script's own name can stand for several."""
        models = (definition.meaning.model for definition in self.uses_of(name))
        return {model for model in models if model is not None}

    def has_own_model(self) -> bool:
        """Return whether any name stands for the model that the run trains."""
        return any(definition.meaning.model == "" for definition in self._known.values())

    def relate(self, definition: Definition, own: Meaning) -> Definition:
        """Return a definition that says how it differs from the name without a number.

        `own` has the test settings of the run's config, which stand in where that name's are unknown.
        """
        usual = own
        if definition.number:
            usual = self.meaning_of(definition.names[0].removesuffix(definition.number)).completed_by(own)
        meaning = definition.meaning
        return replace(
            definition, differences=meaning.changes_from(usual), is_relabelled=meaning.has_other_labels(usual)
        )

    def allows(self, definition: Definition, of_any_model: bool = False) -> bool:
        """Return whether the definition's names are unused, or stand for its meaning."""
        model = definition.meaning.model
        for name in definition.names:
            if not all(_agree(definition, earlier) for earlier in self.uses_of(name)):
                return False
            models = self.models_of(name)
            if models and model is not None and model not in models and not of_any_model:
                return False
        return True

    def claim(self, definition: Definition, of_any_model: bool = False) -> bool:
        """Give unused names this definition, and return whether the run `allows` it."""
        self.update()
        if not self.allows(definition, of_any_model):
            return False
        self._create(definition.names[0], definition)
        self.update()
        return self.allows(definition, of_any_model)  # Another process may have been quicker.

    def add(self, definition: Definition) -> bool:
        """Give a definition that was claimed its rows in the table. Return False if it has them already."""
        file = self._file(repr(definition))
        if file in self._known:
            return False
        self._create(repr(definition), definition)
        self._known[file] = definition  # Also if the disk has refused it.
        return True

    def number_in(self, name: str, headlines: Iterable[str]) -> str:
        """Return the number that was added to a name, such as "_2", or "" if it is a usual one.

        Without a definition, a name counts as numbered if the run's `headlines` have it without that too.
        """
        for definition in self.uses_of(name):
            return definition.number
        number = number_of(name)
        names = {series.rpartition("/")[0] for series in headlines}
        return number if name.removesuffix(number) in names else ""

    def explain(self, name: str, headlines: Iterable[str]) -> str:
        """Say what a numbered name stands for, such as "a second model". Any other name gives ""."""
        if not self.number_in(name, headlines):
            return ""
        definition = next(iter(self.uses_of(name)), Definition([name], Meaning()))
        meaning = self.meaning_of(name)
        usual_models = self.models_of(name.removesuffix(definition.number))
        parts = []
        if meaning.model == SECOND_MODEL and SECOND_MODEL not in usual_models:
            parts.append(A_SECOND_MODEL)
        elif meaning.model and meaning.model not in usual_models:
            parts.append(meaning.model)
        elif meaning.model == "" and usual_models and "" not in usual_models:
            parts.append("the trained model")
        if definition.is_relabelled:
            parts.append(
                f"other labels ({meaning.dataset or ''} {meaning.labels[:DIGEST_LENGTH]}".rstrip() + ")"
            )
        if definition.differences:
            parts.append(definition.differences)
        return "; ".join(parts) or UNEXPLAINED

    def table(self, iteration: int) -> Table | None:
        """Return the table `evaluations`, or None if the run has only the usual names for its own model."""
        definitions = self._known.values()
        if all(each.is_plain and not each.meaning.model for each in definitions):
            return None
        rows = set()
        for each in definitions:
            data = (each.meaning.dataset or "", each.meaning.labels[:DIGEST_LENGTH])
            rows |= {(name, *data, each.weights, each.command, each.differences) for name in each.names}
        cells: list[list[Cell]] = [list(row) for row in sorted(rows)]
        # Trackers show a table's latest iteration, so this one must not sit before an earlier one.
        earlier = (table.iteration for table in self._run.events(Table) if table.name == _TABLE)
        return Table(iteration=max([iteration, *earlier]), name=_TABLE, columns=_COLUMNS, rows=cells)

    def _file(self, key: str) -> Path:
        return self._directory / f"{digest(key)}.json"

    def _create(self, key: str, definition: Definition) -> None:
        """Write a definition to the file of a key, unless that exists or the disk refuses."""
        content = asdict(definition)
        content |= content.pop("meaning")
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
            with self._file(key).open("x", encoding="utf-8") as stream:
                stream.write(json.dumps(content))


def _agree(one: Definition, other: Definition) -> bool:
    """Return whether two definitions are on the same labels and with the same test settings.

    Where a part is unknown, they must at least differ from the usual name in the same way.
    """
    changed_keys = one.meaning.changed_keys(other.meaning)
    if one.is_imported != other.is_imported:
        # A job's files have its config as of `default_setup`, and scripts go on to fit the model to the data.
        changed_keys = [key for key in changed_keys if "test" in key.lower()]
    if changed_keys or one.meaning.has_other_labels(other.meaning):
        return False
    return one.differences == other.differences and one.is_relabelled == other.is_relabelled


def _from_json(content: dict[str, Any]) -> Definition:
    """Read a definition's file. Those of journal format 2 lack some fields, which are then unknown."""
    meaning = Meaning(**known_fields(Meaning, content))
    content.setdefault("number", number_of(content["names"][0]))
    return Definition(meaning=meaning, **known_fields(Definition, content))
