"""The report on one evaluation of one data set."""

import os
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator

from ..compat import evaluators
from ..delivery.boundary import contain
from ..journal.records import per_class_table
from ..observe.evaluators import seeing_matches
from ..recording.names import Name
from ..recording.segment_writer import SegmentWriter
from ..recording.tracked_run import TrackedRun
from . import charts, drawing
from .matching import Matching

_IMAGES = 4  # Of each kind: fixed and worst.
_HELD_BYTES = 1 << 20  # Until it is drawn, a picture holds only its annotations.


class Report:
    """Is an `Attachment` of its evaluation. No method raises."""

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self._files: dict[Any, str] = {}
        self._matchings: dict[str, Matching] = {}
        self._truth: Any = None
        self._found_nothing = True

    def __bool__(self) -> bool:
        return bool(self._matchings)

    def note_files(self, inputs: Any) -> None:
        with contain("follow an evaluation's images"):
            for each in inputs:
                if "file_name" in each and "image_id" in each:
                    self._files[each["image_id"]] = str(each["file_name"])

    def following(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        """Keep what a COCO or LVIS evaluator gathers and matches inside the block."""
        return seeing_matches(evaluator, partial(self.add, evaluators.ground_truth(evaluator)))

    def add(self, truth: Any, task: str, evaluation: Any) -> None:
        with contain(f"report the {task} results of each class"):
            self._truth = truth
            self._found_nothing &= evaluation is None
            matching = Matching.of_nothing(truth, task) if evaluation is None else Matching.of(evaluation)
            self._matchings[task] = matching

    def record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        with contain("report an evaluation"):
            # With no prediction to tell them by, evaluators take boxes for the only task.
            if (config := run.description.config) and self._found_nothing:
                for task in config.tasks:
                    self.add(self._truth, task, None)
            self._record(run.segment, iteration, name)

    def _record(self, segment: SegmentWriter, iteration: int, name: Name) -> None:
        names = self._names()
        for task, matching in self._matchings.items():
            task = name.series(task)
            segment.append(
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
        title = f"{self.dataset}/{name.series(task)}/confusion matrix"
        segment.append(charts.confusion(title, iteration, lead, names))
        self._draw(segment, iteration, lead, names, name.suffix)

    def _draw(
        self, segment: SegmentWriter, iteration: int, lead: Matching, names: dict[int, str], suffix: str
    ) -> None:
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
                segment.add_image(f"{self.dataset}/{kind}{suffix}/{place}", iteration, draw, _HELD_BYTES)

    def _names(self) -> dict[int, str]:
        """Return the class names that the evaluator's own `AP-` results have, by category id."""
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
        """Return an image's path. One that another rank evaluated lies beside one that was seen here."""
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
