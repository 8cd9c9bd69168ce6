"""The report on one evaluation of one data set."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from detectron2.data import MetadataCatalog

from ..capture import registry
from ..capture.config import ConfigSnapshot
from ..capture.follower import Follower
from ..capture.ranks import is_main_process
from ..capture.recording import Recording
from ..compat import evaluators, events
from ..delivery.boundary import contain
from ..journal.records import per_class_table
from ..plumbing.messages import warn_once
from . import charts, drawing
from .matching import Matching

_IMAGES = 4  # Of each kind: fixed and worst.
_HELD_BYTES = 1 << 20  # Until it is drawn, a picture holds only its annotations.
_reports: WeakKeyDictionary[Any, Counter[tuple[str, str, int]]] = WeakKeyDictionary()  # By storage.


def is_tta(model: Any) -> bool:
    """detectron2 and its projects share no base class for test-time augmentation, only this naming."""
    return any("TTA" in kind.__name__ for kind in type(getattr(model, "module", model)).__mro__)


class Report:
    """No method raises, but for what the user's own evaluator raises."""

    def __init__(self, dataset: str, model: Any, source: Any = None, iteration: int | None = None) -> None:
        self.dataset = dataset
        self._suffix = "_TTA" if is_tta(model) else ""  # As `train_net.py` marks its results.
        self._model = model
        self._source, self._iteration = source, iteration
        self._files: dict[Any, str] = {}
        self._matchings: dict[str, Matching] = {}
        self._truth: Any = None
        self._found_nothing = True

    def follower(self) -> Follower | None:
        """The one to record into, if this process records."""
        with contain("find the run of an evaluation"):
            follower = registry.for_evaluator(self._source) if is_main_process() else None
            if follower is None and is_main_process():
                warn_once(
                    "TrackingEvaluator has no run to report to. Evaluate under `track`, add one of "
                    "d2_tracking's writers, or give it `source=cfg`."
                )
            return follower if follower and follower.recorder.active else None
        return None

    def note_files(self, inputs: Any) -> None:
        with contain("follow an evaluation's images"):
            for each in inputs:
                if "file_name" in each and "image_id" in each:
                    self._files[each["image_id"]] = str(each["file_name"])

    def follow(self, evaluator: Any, evaluate: Callable[[], Any]) -> Any:
        """Call `evaluate`, and keep what the COCO or LVIS evaluator gathers and matches meanwhile."""
        with ExitStack() as stack:
            if self.follower():
                with contain("follow an evaluator"):
                    seen = partial(self.add, evaluators.ground_truth(evaluator))
                    stack.enter_context(evaluators.watching(evaluator, seen))
            return evaluate()

    def add(self, truth: Any, task: str, evaluation: Any) -> None:
        with contain(f"report the {task} results of each class"):
            self._truth = truth
            self._found_nothing &= evaluation is None
            matching = Matching.of_nothing(truth, task) if evaluation is None else Matching.of(evaluation)
            self._matchings[task] = matching

    def record(self) -> None:
        model, self._model = self._model, None
        if self._matchings and (follower := self.follower()):
            with contain("report an evaluation"), follower.evaluation(model, self._iteration) as (_, at):
                self.record_as(follower, at, self._number(at))

    def record_as(self, follower: Follower, iteration: int, number: str) -> None:
        """`number`, such as "_2", keeps a second model's report from replacing the first's."""
        if self._matchings:
            with contain("report an evaluation"):
                self._suffix += number
                self._add_empty_tasks(follower.recorder.description.config)
                self._record(follower.recorder.reopen(), iteration)
        self._matchings = {}

    def _number(self, iteration: int) -> str:
        if self._iteration is not None or (storage := events.current_storage()) is None:
            return ""
        counts = _reports.setdefault(storage, Counter())
        counts[key := (self.dataset, self._suffix, iteration)] += 1
        return f"_{counts[key]}" if counts[key] > 1 else ""

    def _add_empty_tasks(self, config: ConfigSnapshot | None) -> None:
        """With no prediction to tell them by, evaluators take boxes for the only task."""
        if config and self._found_nothing:
            for task in config.tasks:
                self.add(self._truth, task, None)

    def _record(self, recording: Recording, iteration: int) -> None:
        names = self._names()
        for task, matching in self._matchings.items():
            task += self._suffix
            recording.append(
                charts.per_class(per_class_table(self.dataset, task), iteration, matching, names),
                charts.curves(f"{self.dataset}/{task}/precision-recall", iteration, matching, names),
            )
        # Boxes come first, but models such as Mask2Former fill them with zeros.
        tasks = sorted(self._matchings, key=lambda task: task == "keypoints")
        task = next((task for task in tasks if self._matchings[task].overall.hits.any()), tasks[0])
        lead = self._matchings[task]
        shown = (each for o in lead.outcomes.values() for each in (*o.truths, *o.found, *o.false))
        if any(len(each["bbox"]) != 4 for each in shown):
            return  # Rotated boxes.
        name = f"{self.dataset}/{task}{self._suffix}/confusion matrix"
        recording.append(charts.confusion(name, iteration, lead, names))
        self._draw(recording, iteration, lead, names)

    def _draw(self, recording: Recording, iteration: int, lead: Matching, names: dict[int, str]) -> None:
        outcomes = lead.outcomes
        labelled = [image for image, outcome in outcomes.items() if outcome.truths]
        count = min(_IMAGES, len(labelled))
        mistakes = {image: len(outcome.missed) + len(outcome.false) for image, outcome in outcomes.items()}
        chosen = {
            "predictions": [labelled[place * len(labelled) // count] for place in range(count)],
            "worst images": sorted(filter(mistakes.get, outcomes), key=lambda i: -mistakes[i])[:_IMAGES],
        }
        tasks = self._matchings
        style = drawing.Style(names, lead.threshold, "segm" in tasks, "keypoints" in tasks, self._limbs())
        for kind, images in chosen.items():
            for place, image in enumerate(images, 1):
                entry = self._truth.imgs[image]
                size = int(entry["width"]), int(entry["height"])
                draw = partial(drawing.compare, self._file(image), size, outcomes[image], style)
                recording.add_image(
                    f"{self.dataset}/{kind}{self._suffix}/{place}", iteration, draw, _HELD_BYTES
                )

    def _names(self) -> dict[int, str]:
        """Those that the evaluator's own `AP-` results have."""
        categories = dict(sorted(self._truth.cats.items()))
        names = MetadataCatalog.get(self.dataset).get("thing_classes") or ()
        if len(names) != len(categories):
            names = [category.get("name", key) for key, category in categories.items()]
        return {key: str(name) for key, name in zip(categories, names, strict=True)}

    def _limbs(self) -> dict[int, list[tuple[int, int]]]:
        metadata = MetadataCatalog.get(self.dataset)
        places = {name: place for place, name in enumerate(metadata.get("keypoint_names") or ())}
        rules = metadata.get("keypoint_connection_rules") or ()
        common = [(places[one], places[other]) for one, other, *_ in rules if {one, other} <= set(places)]
        return {
            key: [(one - 1, other - 1) for one, other in category.get("skeleton") or ()] or common
            for key, category in self._truth.cats.items()
        }

    def _file(self, image: Any) -> str:
        """Also of an image that another rank evaluated: the folder is that of an image seen here."""
        if image in self._files:
            return self._files[image]
        root = str(MetadataCatalog.get(self.dataset).get("image_root") or "")
        for other, path in self._files.items():
            if other in self._truth.imgs and (name := self._listed_name(other)) and path.endswith(name):
                root = path.removesuffix(name)
                break
        return os.path.join(root, self._listed_name(image))

    def _listed_name(self, image: Any) -> str:
        entry = self._truth.imgs[image]
        # LVIS gives only an address, which ends in COCO's folder and file name.
        return str(entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:]))
