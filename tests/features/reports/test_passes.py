"""Evaluations that score a task more than once. The report is of the pass that gave the task's result."""

import copy
import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator, COCOPanopticEvaluator, LVISEvaluator, SemSegEvaluator

from d2_tracking import Run, TrackingEvaluator, track
from d2_tracking.journal.folder import find_runs
from tests.features.reports import scenes, streets
from tests.features.reports.test_lvis import federated
from tests.features.reports.test_segmentation import make_evaluators_work
from tests.support.written import kept_matches

pytestmark = pytest.mark.usefixtures("in_process", "scenes_set")


@pytest.fixture(params=["track", "TrackingEvaluator"])
def reported(request):
    """Evaluates, and returns the report."""

    def evaluate(directory, listed, model=None, dataset="scenes"):
        if request.param == "track":
            with track(journal_dir=directory):
                scenes.evaluate(listed, model, dataset)
        else:
            scenes.evaluate([TrackingEvaluator(dataset, directory), *listed], model, dataset)
        return scenes.report(directory)

    return evaluate


def twice(kind, spoil, is_first):
    """A subclass that also returns, under other names, the results of a pass after `spoil(evaluator)`."""

    class Twice(kind):
        def evaluate(self):
            state = {key: vars(self).get(key) for key in ("_predictions", "_conf_matrix")}
            results = {}
            for is_extra in (is_first, not is_first):
                vars(self).update(copy.deepcopy(state))
                arguments = spoil(self) if is_extra else None
                for task, values in super().evaluate(**arguments or {}).items():
                    results[f"extra_{task}" if is_extra else task] = values
            return results

    return Twice


def renamed(kind):
    class Renamed(kind):
        def evaluate(self):
            return {f"other_{task}": values for task, values in super().evaluate().items()}

    return Renamed


@pytest.mark.parametrize("is_first", [True, False])
def test_a_subset_is_not_reported(reported, is_first):
    kind = twice(COCOEvaluator, lambda evaluator: {"img_ids": [2]}, is_first)
    tasks = ("bbox", "segm")
    assert reported("both", [kind("scenes", tasks)]) == reported("plain", [COCOEvaluator("scenes", tasks)])
    assert kept_matches(find_runs("both")[-1], "scenes", "bbox").images == [1, 2, 3]


@pytest.mark.parametrize("order", [(None, [2]), ([2], None)])
@pytest.mark.parametrize("chosen", [0, 1])
def test_passes_that_all_score_zero_are_told_apart(reported, order, chosen):
    class Subsets(COCOEvaluator):
        def evaluate(self):
            predictions, found = self._predictions, []
            for images in order:
                self._predictions = copy.deepcopy(predictions)
                found.append(super().evaluate(images)["bbox"])
            return {"bbox": found[chosen], "other": found[1 - chosen]}

    reported("out", [Subsets("scenes", ("bbox",))], scenes.Model(answer=lambda record: [(0, 0, 3, 0, 0.9)]))
    assert kept_matches(find_runs("out")[-1], "scenes", "bbox").images == (order[chosen] or [1, 2, 3])


@pytest.mark.parametrize("kind", [COCOEvaluator, LVISEvaluator])
@pytest.mark.parametrize("step", [1, -1])
def test_of_two_evaluators_the_one_with_the_plain_name_is_reported(
    reported, monkeypatch, tmp_path, kind, step
):
    monkeypatch.setattr(np, "float", float, raising=False)  # The LVIS API still uses it.
    file = tmp_path / "data/scenes.json"
    federated(json.loads(file.read_text()), file, 11)
    listed = [renamed(kind)("scenes", ("bbox",), max_dets_per_image=1), kind("scenes", ("bbox",))]
    assert reported("both", listed[::step]) == reported("plain", listed[1:])


def test_each_task_may_have_its_own_evaluator(reported):
    listed = [COCOEvaluator("scenes", (task,)) for task in ("segm", "bbox")]
    found = reported("two", listed)
    one = reported("one", [COCOEvaluator("scenes", ("bbox", "segm"))])
    for name in ("scenes/bbox/per class", "scenes/segm/per class", "scenes/segm/errors"):
        assert found[name] == one[name]


@pytest.mark.parametrize("is_first", [True, False])
def test_segmentations_are_reported_by_the_same_rule(reported, monkeypatch, tmp_path, request, is_first):
    def ignore_the_sky(evaluator):
        evaluator._conf_matrix[:, 0] = 0

    def mistake_all_for_cars(evaluator):
        for image in evaluator._predictions:
            for segment in image["segments_info"]:
                segment["category_id"] = 16

    make_evaluators_work(monkeypatch)
    streets.register(streets.generate(tmp_path / "streets", 2))
    request.addfinalizer(lambda: (DatasetCatalog.remove("streets"), MetadataCatalog.remove("streets")))
    spoilers = {SemSegEvaluator: ignore_the_sky, COCOPanopticEvaluator: mistake_all_for_cars}
    plain = reported("plain", [kind("streets") for kind in spoilers], streets.model, "streets")
    listed = [twice(kind, spoil, is_first)("streets") for kind, spoil in spoilers.items()]
    listed.insert(0, renamed(COCOPanopticEvaluator)("streets"))
    assert {"streets/sem_seg/per class", "streets/panoptic_seg/per class"} < set(plain)
    assert reported("both", listed, streets.model, "streets") == plain


@pytest.mark.parametrize(
    ("change", "is_reported"), [(lambda ap: round(ap, 1), True), (lambda ap: ap / 2, False)]
)
def test_a_result_that_no_pass_gave_has_no_report_and_one_warning(caplog, change, is_reported):
    class Changing(COCOEvaluator):
        def evaluate(self):
            return {"bbox": {"AP": change(super().evaluate()["bbox"]["AP"])}}

    with track(journal_dir="out"):
        for _ in range(2):
            scenes.evaluate(Changing("scenes", ("bbox",)))
    assert "bbox/AP" in Run.open("out").metrics()
    assert any(each.name.startswith("scenes/") for each in scenes.recorded("out")[1]) == is_reported
    assert caplog.text.count("scenes gets no report on bbox") == (not is_reported)
    assert "get no evaluation report" not in caplog.text
