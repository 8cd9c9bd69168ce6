"""Score thresholds, against the comparison that detectron2 makes."""

import random

import numpy as np
import pytest
import torch
from detectron2.engine import default_setup
from detectron2.evaluation import COCOEvaluator

from d2_tracking import Run, track
from d2_tracking.backends import display
from d2_tracking.features.reports.matching import Ranking, threshold_between
from d2_tracking.journal.records import Table
from tests.features.reports import scenes
from tests.support import scripts


def rankings(dtype):
    """Scores with ties, and ones that are neighbours in their type."""
    rng = random.Random(0)
    for _ in range(400):
        centre = rng.choice([0, 1e-6, 0.05, 0.5, 0.6, 1, rng.random()])
        spread = rng.choice([1e-7, 1e-3, 0.02, 0.5])
        values = [centre + spread * rng.randint(-4, 4) / 4 for _ in range(rng.randint(1, 12))]
        scores = torch.tensor(sorted(values, reverse=True), dtype=dtype)
        is_true = np.array([rng.random() < 0.6 for _ in values])
        yield scores, Ranking(scores.double().numpy(), is_true, int(is_true.sum()) + 1)


def f1(ranking, is_kept):
    return 2 * ranking.is_true[is_kept.numpy()].sum() / (int(is_kept.sum()) + ranking.positives)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_threshold_that_a_tracker_shows_gives_the_best_f1(dtype):
    for scores, ranking in rankings(dtype):
        best, threshold = ranking.best_f1()
        assert best == max(f1(ranking, scores >= score) for score in scores)
        if best:
            table = Table(iteration=0, name="val/bbox/per class", columns=["threshold"], rows=[[threshold]])
            typed = float(f"{display.table(table).rows[0][0]:.15g}")
            assert f1(ranking, scores > typed) == f1(ranking, scores.double() > typed) == best


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_curve_counts_what_detectron2_keeps(dtype):
    thresholds = [0, 0.05, 0.1, 0.3, 0.5, 0.6, 1]
    for scores, ranking in rankings(dtype):
        true, false = ranking.counts(thresholds)
        assert (true + false).tolist() == [int((scores > threshold).sum()) for threshold in thresholds]


@pytest.mark.parametrize(
    ("dropped", "kept", "expected"),
    [(0.2, 0.87, 0.8), (0.55, 0.6, 0.59), (0.61234, 0.61239, 0.61238), (None, 0.6, 0.5999)],
)
def test_a_threshold_is_short_and_stays_above_what_was_never_seen(dropped, kept, expected):
    assert threshold_between(dropped, float(np.float32(kept))) == expected


def test_the_matrix_and_the_pictures_have_what_detectron2_keeps(in_process, scenes_set):
    def answer(record):
        found = [(*each["bbox"][:3], each["category_id"], 0.31) for each in record["annotations"]]
        return [*found, (0, 0, 3, 0, 0.25)]

    with track(journal_dir="out"):
        scenes.evaluate(COCOEvaluator("scenes", ("bbox",)), scenes.Model(answer=answer))
    report = scenes.report("out")
    matrix = report["scenes/bbox/confusion matrix"]
    assert (matrix.threshold, np.trace(matrix.counts), np.sum(matrix.counts)) == (0.3, 11, 11)
    assert [box["score"] for box in report["scenes/predictions/2"][1]["predictions"]] == [0.31] * 4
    curve = report["scenes/bbox/precision-recall"].curves[-1]
    assert (curve["fp"][24:26], curve["tp"][30:32]) == ([3, 0], [11, 0])


def above(threshold):
    """The sloppy model, as detectron2 would run it with this `SCORE_THRESH_TEST`."""

    def answer(record):
        return [each for each in scenes.sloppy(record) if torch.tensor(each[4]) > threshold]

    return scenes.Model(answer=answer)


def test_each_row_is_what_pycocotools_counts_at_that_threshold(in_process, scenes_set, tmp_path):
    with track(journal_dir="out"):
        scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))
    rows = Run.open("out").table("scenes/bbox/thresholds")
    assert [row["threshold"] for row in rows] == [round(0.05 * step, 2) for step in range(1, 20)]
    assert rows[-1] == {"threshold": 0.95, "precision": None, "recall": 0, "F1": 0}
    for row in rows[:13:3]:
        scenes.evaluate(COCOEvaluator("scenes", ("bbox",), output_dir="cut"), above(row["threshold"]))
        official = scenes.official(tmp_path / "data", "cut/coco_instances_results.json", "bbox")
        images = [each for each in official.evalImgs if each and each["aRng"] == official.params.areaRng[0]]
        counted = np.concatenate([each["dtMatches"][0][~each["dtIgnore"][0].astype(bool)] for each in images])
        true = np.count_nonzero(counted)
        expected = [100 * true / len(counted), 100 * true / 11, 2 * true / (len(counted) + 11)]
        assert true and [row["precision"], row["recall"], row["F1"]] == pytest.approx(expected)


@pytest.mark.parametrize("applied, unknown_rows", [(0.5, 9), (0.05, 0)])
def test_rows_below_the_evaluations_own_threshold_are_unknown(in_process, scenes_set, applied, unknown_rows):
    with track():
        default_setup(scripts.config("out", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.5), None)
        scenes.evaluate(COCOEvaluator("scenes", ("bbox",)), above(applied))
    run = Run.open("out")
    is_unknown = [row["recall"] is None for row in run.table("scenes/bbox/thresholds")]
    assert is_unknown == [True] * unknown_rows + [False] * (19 - unknown_rows)
    assert ("where a better one may lie" in run._repr_html_()) == bool(unknown_rows)


def test_the_matrix_states_the_evaluations_own_threshold_if_that_is_higher(in_process, scenes_set):
    with track():
        default_setup(scripts.config("out", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7), None)
        scenes.evaluate(COCOEvaluator("scenes", ("bbox",)), above(0.7))
    assert scenes.report("out")["scenes/bbox/confusion matrix"].threshold == 0.7
