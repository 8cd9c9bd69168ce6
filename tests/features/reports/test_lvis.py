import copy
import json

import numpy as np
import pytest
from detectron2.evaluation import LVISEvaluator

from d2_tracking import Run, track
from d2_tracking.features.reports.detection import to_matches
from d2_tracking.features.reports.error_kinds import error_kinds
from d2_tracking.features.reports.matching import Matching
from d2_tracking.journal import records
from d2_tracking.upstream import evaluators
from tests.features.reports import crowded, scenes
from tests.features.reports.test_matching import NAMES, by_tidecv, kept_precision


@pytest.fixture(autouse=True)
def old_numpy(monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)  # The LVIS API still uses it.


def federated(content, file, absent):
    """The first class is labelled in full on every other image, and only `absent` is known to be so."""
    for image in content["images"]:
        image.update(neg_category_ids=[absent], not_exhaustive_category_ids=[2] if image["id"] % 2 else [])
    for category, frequency in zip(content["categories"], "rcff", strict=True):
        category["frequency"] = frequency
    file.write_text(json.dumps(content, default=bytes.decode))
    return str(file)


def test_the_table_follows_the_lvis_rules(in_process, scenes_set, tmp_path):
    file = tmp_path / "data/scenes.json"
    federated(json.loads(file.read_text()), file, 11)
    for name, model in {"some": scenes.Model(), "none": scenes.Model(answer=lambda record: [])}.items():
        with track(journal_dir=name):
            scenes.evaluate(LVISEvaluator("scenes"), model)

    run = Run.open("some")
    for task in ("bbox", "segm"):
        by_frequency = [run.metrics()[f"{task}/AP{frequency}"][0][1] for frequency in "rcf"]
        assert [row["AP"] for row in run.per_class("scenes", task)[:3]] == pytest.approx(by_frequency)
    assert "scenes/predictions/3" in {each.name for each in scenes.recorded("some", (records.Image,))[1]}
    assert [row["AP"] for row in Run.open("none").per_class("scenes")] == [0, 0, 0, None]


@pytest.mark.parametrize("task", ["bbox", "segm"])
def test_matches_and_errors_leave_out_what_lvis_has_not_verified(tmp_path, task):
    import lvis

    for seed in range(8):
        content, detections = crowded.generate(seed)
        content["annotations"] = [each | {"iscrowd": 0} for each in content["annotations"]]
        truth = lvis.LVIS(federated(content, tmp_path / "labels.json", 9))
        evaluation = lvis.LVISEval(truth, lvis.LVISResults(truth, copy.deepcopy(detections)), task)
        evaluation.run()
        matching = Matching(evaluators.read_cocoeval(evaluation))

        expected = 100 * evaluation.eval["precision"][..., 0].mean(axis=1)
        assert np.array(kept_precision(to_matches(matching, "", task, 0, 1, NAMES))) == pytest.approx(
            expected
        )
        present = {(each["image_id"], each["category_id"]) for each in content["annotations"]}
        pairs = [(image["id"], category) for image in content["images"] for category in (2, 5, 7)]
        regions = [pair for pair in pairs if pair not in present or (pair[1] == 2 and pair[0] % 2)]
        assert [kind[1:] for kind in error_kinds(matching)] == by_tidecv(
            content, detections, task, 300, regions
        )
