"""The matches and the error kinds, against pycocotools and tidecv."""

import os
import tempfile
from unittest import mock

import numpy as np
import pytest

from d2_tracking.analysis.matches import average_precision
from d2_tracking.features.reports import detection
from d2_tracking.features.reports.detection import to_matches
from d2_tracking.features.reports.error_kinds import error_kinds
from d2_tracking.features.reports.matching import Matching
from d2_tracking.upstream import evaluators
from tests.features.reports import crowded

NAMES = list("abcd")
SETTINGS = {
    "stock": {},
    "low thresholds": {"iouThrs": np.array([0.1, 0.25, 0.5])},
    "no 0.5": {"iouThrs": np.array([0.6, 0.75, 1.0])},
    "few detections": {"maxDets": [1, 2, 3]},
    "some sizes": {"areaRng": [[20, 80]], "areaRngLbl": ["all"]},
    "some images and classes": {"imgIds": [2, 3, 5, 7, 11], "catIds": [2, 7]},
    "classes ignored": {"useCats": 0},
    "some classes as one": {"useCats": 0, "catIds": [7, 2], "maxDets": [1, 2, 3]},
}


def kept_precision(kept):
    """AP by threshold and class, from the kept matches alone."""
    positives = np.bincount(kept.object_class, minlength=len(kept.classes))
    return [
        [
            average_precision(row[(kept.detection_class == label) & (row >= 0)], count, kept.recall_points)
            if count
            else -100
            for label, count in enumerate(positives)
        ]
        for row in kept.outcome
    ]


def by_tidecv(content, detections, task, limit=100, regions=()):
    """Its means are taken over the classes that have objects, and one that a fix empties scores 100."""
    import tidecv  # It takes seconds, which not every worker need spend.

    def mean_ap(data):
        return np.mean(
            [data.objs[key].get_ap() if data.objs[key].num_gt_positives else 100 for key in present]
        )

    present = {each["category_id"] for each in content["annotations"] if not each["iscrowd"]}
    truth, predicted = tidecv.Data("truth", max_dets=limit), tidecv.Data("predicted")
    for image in content["images"]:
        truth.add_image(image["id"], "")
    for each in content["annotations"]:
        add = truth.add_ignore_region if each["iscrowd"] else truth.add_ground_truth
        add(each["image_id"], each["category_id"], each["bbox"], each["segmentation"])
    for image, category in regions:
        truth.add_ignore_region(image, category)
    for each in detections:
        predicted.add_detection(
            each["image_id"], each["category_id"], each["score"], each["bbox"], each["segmentation"]
        )
    # Without a folder, tidecv creates one in the home directory, and fails if another worker does so too.
    with mock.patch.dict(os.environ, TIDE_PATH=tempfile.gettempdir()):
        tide = tidecv.TIDE()
    with mock.patch.object(tidecv.ap.ClassedAPDataObject, "get_mAP", mean_ap):
        run = tide.evaluate(truth, predicted, mode={"bbox": "bbox", "segm": "mask"}[task])
        gains = run.fix_main_errors()
    counts = run.count_errors()
    return [(counts[kind], pytest.approx(gain, abs=1e-9)) for kind, gain in gains.items()]


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_kept_matches_give_the_evaluators_precision(task, setting):
    for seed in range(6):
        for kind in (crowded.COCOeval, evaluators.fastest_cocoeval()):
            evaluation = crowded.evaluated(*crowded.generate(seed), task, kind, **SETTINGS[setting])
            matching = Matching(evaluators.read_cocoeval(evaluation))
            kept = to_matches(matching, "val", task, 0, 1, NAMES[: len(matching.categories)])
            expected = 100 * evaluation.eval["precision"][..., 0, -1].mean(axis=1)
            assert np.array(kept_precision(kept)) == pytest.approx(expected)
            assert pytest.approx(expected[expected >= 0].mean()) == kept.AP


@pytest.mark.slow
@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("limit", [100, 5])
def test_the_error_kinds_equal_tidecvs(task, limit):
    seen = np.zeros(6)
    for seed in range(40):
        content, detections = crowded.generate(seed)
        evaluation = crowded.evaluated(
            content, detections, task, evaluators.fastest_cocoeval(), maxDets=[1, 2, limit]
        )
        kinds = error_kinds(Matching(evaluators.read_cocoeval(evaluation)))
        assert [kind[1:] for kind in kinds] == by_tidecv(content, detections, task, limit), seed
        seen += [kind.gain for kind in kinds]
    assert seen.all()


def test_the_table_has_ap50_and_ap75_only_if_the_evaluator_has_and_recall_always():
    data = crowded.generate(1)
    stock, low, high = (
        detection.class_table("", 0, Matching(evaluators.read_cocoeval(evaluation)), NAMES).rows[0]
        for evaluation in (crowded.evaluated(*data, "bbox", **SETTINGS[name]) for name in list(SETTINGS)[:3])
    )
    assert stock[3] > stock[4] > 0
    assert (low[3:5], high[3:5]) == ([pytest.approx(stock[3]), None], [None, pytest.approx(stock[4])])
    assert stock[5:] == low[5:] == high[5:]


def test_the_digest_knows_other_labels_and_ignores_their_order():
    def digest(content):
        return to_matches(
            Matching(evaluators.read_cocoeval(crowded.evaluated(content, found, "bbox"))), "", "", 0, 1, NAMES
        ).labels

    content, found = crowded.generate(2)
    first, *rest = content["annotations"]
    assert digest(content) == digest(content | {"annotations": [*rest[::-1], first]})
    changes = [{"category_id": 9}, {"bbox": [0, 0, 3, 3]}, {"iscrowd": 1 - first["iscrowd"]}]
    others = [content | {"annotations": [first | change, *rest]} for change in changes]
    others += [content | {"images": [*content["images"], {"id": 99, "width": 5, "height": 5}]}]
    assert len({digest(each) for each in (content, *others)}) == 5
