"""Reports on a model that has diverged, and on evaluations that are not the stock one."""

import math

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from pycocotools.cocoeval import Params

from d2_tracking import track
from tests.features.reports import scenes


def true_answer(record):
    return [(*each["bbox"][:3], each["category_id"], 0.9) for each in record["annotations"]]


def boxes_only():
    return COCOEvaluator("scenes", ("bbox",))


@pytest.mark.parametrize(
    ("box", "drawn"),
    [
        ([1, 2, 3, 1e9], [4, 8, 12, 320]),
        ([1, 2, 1, math.inf], [4, 8, 4, 320]),
        ([-1e9, 2, 0, 3], [0, 8, 0, 12]),
        ([math.nan] * 4, [0, 0, 0, 0]),
    ],
)
def test_a_wild_box_is_cut_to_the_picture(start, tmp_path, box, drawn):
    data = scenes.generate(tmp_path / "data", 1)

    def model(inputs):
        found = scenes.instances([(0, 0, 3, 0, 0.99)])
        found.pred_boxes.tensor[0] = torch.tensor(box)
        found.pred_keypoints[0, :, 1] = torch.tensor([math.inf, math.nan, 2**29])
        return [{"instances": found}]

    def job(gate):  # Pillow can crash on such a box, so this has a process of its own.
        scenes.register(data)
        with track(journal_dir=str(tmp_path / "out")):
            scenes.evaluate(COCOEvaluator("scenes", kpt_oks_sigmas=scenes.SIGMAS), model)

    start.function(job).wait()
    _, layers = scenes.report(tmp_path / "out")["scenes/predictions/1"]
    assert [each["xyxy"] for each in layers["predictions"]] == [drawn]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_score_of_nan_reaches_no_threshold(in_process, scenes_set):
    def answer(record):  # Only the second class has scores, and on the second image it is always chosen.
        found = [(*each[:4], 0.9 if each[3] == 1 else math.nan) for each in true_answer(record)]
        return found + [(*each[:3], 1, 0.8) for each in found if each[3] != 1 and record["image_id"] == 2]

    with track(journal_dir="out") as run:
        scenes.evaluate(boxes_only(), scenes.Model(answer=answer))
    rows = [(row["recall"], row["best_f1"], row["threshold"]) for row in run.per_class("scenes")]
    assert rows[:2] == [(100, 0, None), (100, 1, 0.89)]
    misnamed = [each for each in DatasetCatalog.get("scenes")[1]["annotations"] if each["category_id"] != 1]
    suspects = run.table("scenes/bbox/suspect labels")
    assert [row["reason"] for row in suspects] == ["probably another class"] * len(misnamed) != []


@pytest.mark.parametrize("is_fast", [True, False])
def test_an_evaluation_that_ignores_classes_has_one_for_all(in_process, scenes_set, monkeypatch, is_fast):
    class Agnostic(COCOEvaluator):
        def _derive_coco_results(self, evaluation, task, class_names=None):
            return super()._derive_coco_results(evaluation, task)

    def ignore_classes(params, stock=Params.setDetParams):
        stock(params)
        params.useCats = 0

    monkeypatch.setattr(Params, "setDetParams", ignore_classes)
    with track(journal_dir="out") as run:
        results = scenes.evaluate(Agnostic("scenes", ("bbox", "segm"), use_fast_impl=is_fast))
    for task in ("bbox", "segm"):
        (row,) = run.per_class("scenes", task)
        assert (row["class"], row["instances"]) == ("all classes", 11)
        assert row["AP"] == pytest.approx(results[task]["AP"])
        assert run.table(f"scenes/{task}/errors")[0] == {"error": "class", "count": 0, "dAP": 0}
    assert "scenes/worst images/1" in scenes.report("out")


def test_images_that_the_loader_leaves_out_are_missed_as_they_are_for_the_evaluator(in_process, scenes_set):
    records = DatasetCatalog.get("scenes")
    with track(journal_dir="out") as run:
        results = inference_on_dataset(scenes.Model(answer=true_answer), [records[:2]], boxes_only())
    assert run.per_class("scenes")[1]["AP"] == pytest.approx(results["bbox"]["AP-café"])
    assert run.table("scenes/bbox/errors")[-1]["count"] == len(records[2]["annotations"]) == 4
