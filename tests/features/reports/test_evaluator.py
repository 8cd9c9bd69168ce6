import json
import random
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators
from detectron2.utils import comm
from PIL import Image

from d2_tracking import Run, TrackingEvaluator, track
from d2_tracking.journal import records
from tests.features.reports import scenes
from tests.features.reports.scenes import report

TASKS = ("bbox", "segm", "keypoints")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.generate(tmp_path_factory.mktemp("scenes"))


def config(output_dir):
    cfg = get_cfg()
    cfg.OUTPUT_DIR, cfg.TEST.KEYPOINT_OKS_SIGMAS = str(output_dir), scenes.SIGMAS
    return cfg


def coco(output_dir=None):
    return COCOEvaluator("scenes", output_dir=output_dir and str(output_dir), kpt_oks_sigmas=scenes.SIGMAS)


def f1_by_threshold(evaluation, category):
    everything = evaluation.params.areaRng[0]
    images = [
        e for e in evaluation.evalImgs if e and e["category_id"] == category and e["aRng"] == everything
    ]
    positives = sum(int((e["gtIgnore"] == 0).sum()) for e in images)
    found = [
        (score, match > 0)
        for e in images
        for score, match, ignored in zip(e["dtScores"], e["dtMatches"][0], e["dtIgnore"][0], strict=True)
        if not ignored
    ]
    kept = {threshold: [hit for score, hit in found if score >= threshold] for threshold, _ in found}
    return positives, {threshold: 2 * sum(hits) / (len(hits) + positives) for threshold, hits in kept.items()}


def test_the_table_equals_pycocotools_and_results_stay_the_same_wherever_it_is_listed(start, data, tmp_path):
    def job(gate):
        scenes.register(data)
        expected = json.dumps(scenes.evaluate(coco(tmp_path)))
        before = random.getstate(), np.random.get_state()[1].tolist()
        for place, listed in {
            "first": lambda ours: [ours, coco()],
            "last": lambda ours: DatasetEvaluators([DatasetEvaluators([coco()]), ours]),
        }.items():
            ours = TrackingEvaluator("scenes", config(tmp_path / place), iteration=7)
            assert json.dumps(scenes.evaluate(listed(ours))) == expected
        assert scenes.evaluate(TrackingEvaluator("scenes", config(tmp_path / "alone"), iteration=7)) == {}
        assert before == (random.getstate(), np.random.get_state()[1].tolist())

    assert "could not" not in start.function(job).wait().output
    assert report(tmp_path / "first") == report(tmp_path / "last") == report(tmp_path / "alone")
    assert {record.iteration for record in scenes.recorded(tmp_path / "last")[1]} == {7}
    for task in TASKS:
        official = scenes.official(data, tmp_path / "coco_instances_results.json", task)
        *rows, unseen = Run.open(tmp_path / "last").per_class("scenes", task)
        assert unseen == dict.fromkeys(rows[0]) | {"class": "never seen", "instances": 0}
        curves = {c["label"]: c for c in report(tmp_path / "last")[f"scenes/{task}/precision-recall"].curves}
        for place, row in enumerate(rows):
            precision = 100 * official.eval["precision"][:, :, place, 0, -1]
            positives, f1 = f1_by_threshold(official, official.params.catIds[place])
            assert 0 < row["AP"] < row["AP50"] < 100
            assert row == {
                "class": scenes.NAMES[place],
                "instances": positives,
                "AP": pytest.approx(precision.mean()),
                "AP50": pytest.approx(precision[0].mean()),
                "AP75": pytest.approx(precision[5].mean()),
                "recall": pytest.approx(100 * official.eval["recall"][0, place, 0, -1]),
                "best_f1": pytest.approx(max(f1.values())),
                "threshold": mock.ANY,
            }
            lowest_kept = min(score for score in f1 if score > row["threshold"])
            assert lowest_kept == max(f1, key=lambda score: (f1[score], score))
            assert 100 * curves[row["class"]]["tp"][0] / positives == pytest.approx(row["recall"])


@pytest.mark.parametrize("images", [pytest.param(9, marks=pytest.mark.slow), 1])
def test_two_ranks_report_what_one_does_and_track_adds_no_collective(start, tmp_path, images):
    data = scenes.generate(tmp_path / "data", images)

    def gathers(evaluate):
        with mock.patch.object(comm, "gather", wraps=comm.gather) as gather:
            return json.dumps(evaluate()), gather.call_count

    def job():
        scenes.register(data)
        out = tmp_path / str(comm.get_world_size())
        untracked = gathers(lambda: scenes.evaluate(coco()))
        scenes.evaluate(TrackingEvaluator("scenes", config(out / "alone")))
        if comm.get_world_size() > 1:
            with track(journal_dir=str(out / "tracked")):
                assert gathers(lambda: scenes.evaluate(coco())) == untracked

    for count in (1, 2):
        assert not any("could not" in rank.output for rank in scenes.on_ranks(start, tmp_path, count, job))
    expected = report(tmp_path / "1/alone")
    assert {"scenes/predictions/1", "scenes/worst images/1", "scenes/segm/per class"} < set(expected)
    assert report(tmp_path / "2/alone") == expected
    assert report(tmp_path / "2/tracked") == expected


def test_mix_ups_misses_and_false_alarms_land_in_their_cells_and_pictures(start, data, tmp_path):
    objects = json.loads((data / "scenes.json").read_text())["annotations"][1:]
    sizes = [sum(each["category_id"] == category for each in objects) for category in (2, 5, 8)]

    def answer(record):
        """Finds class 0, calls class 1 class 3, and misses class 2. Image 5 has false alarms too."""
        labels = {0: 0, 1: 3}
        shown = [a for a in record["annotations"] if a["category_id"] in labels and not a["iscrowd"]]
        alarms = [(0, 0, 3, 2, 0.8)] * 6 + [(0, 0, 3, 2, 0.1)] if record["image_id"] == 5 else []
        return [(*a["bbox"][:3], labels[a["category_id"]], 0.9) for a in shown] + alarms

    def job(gate):
        scenes.register(data)
        for name, model in {"a": scenes.Model(answer=answer), "b": scenes.Model()}.items():
            scenes.evaluate([coco(), TrackingEvaluator("scenes", tmp_path / name)], model)

    start.function(job).wait()
    found, other = report(tmp_path / "a"), report(tmp_path / "b")
    matrix = found["scenes/bbox/confusion matrix"]
    assert (matrix.labels, matrix.threshold) == ([*scenes.NAMES, "background"], 0.5)
    assert matrix.counts == [
        [sizes[0], 0, 0, 0, 0],
        [0, 0, 0, sizes[1], 0],
        [0, 0, 0, 0, sizes[2]],
        [0, 0, 0, 0, 0],
        [0, 0, 6, 0, 0],
    ]
    assert [box["label"] for box in found["scenes/worst images/1"][1]["predictions"]].count("=1+1") == 6
    for name in (f"scenes/predictions/{number}" for number in range(1, 5)):
        assert found[name][1]["ground_truth"] == other[name][1]["ground_truth"]
    folder, pictures = scenes.recorded(tmp_path / "a", (records.Image,))
    backdrop = pytest.approx(scenes.BACKDROP, abs=4)
    assert Image.open(folder / pictures[0].overlay["path"]).getpixel((1, 1)) == backdrop
    assert Image.open(folder / pictures[0].path).getpixel((1, pictures[0].height - 1)) == backdrop


def test_nothing_predicted_scores_zero(start, data, tmp_path):
    def job(gate):
        scenes.register(data)
        for name, others in {"beside": [coco()], "alone": []}.items():
            ours = TrackingEvaluator("scenes", tmp_path / name)
            scenes.evaluate([*others, ours], scenes.Model(answer=lambda record: []))

    start.function(job).wait()
    assert report(tmp_path / "beside") == report(tmp_path / "alone")
    rows = Run.open(tmp_path / "alone").per_class("scenes")
    assert [(r["AP"], r["recall"], r["best_f1"], r["threshold"]) for r in rows[:3]] == [(0, 0, 0, None)] * 3
    matrix = report(tmp_path / "alone")["scenes/bbox/confusion matrix"].counts
    assert [row[-1] for row in matrix[:-1]] == [row["instances"] for row in rows]


@pytest.mark.slow
def test_with_1203_classes_the_table_holds_all_and_the_charts_stay_small(start, tmp_path):
    data = scenes.generate(tmp_path / "data", 30, [f"class {number}" for number in range(1203)])

    def job(gate):
        scenes.register(data)
        scenes.evaluate([COCOEvaluator("scenes", ("bbox",)), TrackingEvaluator("scenes", tmp_path / "out")])

    start.function(job).wait()
    found = report(tmp_path / "out")
    assert len(found["scenes/bbox/per class"].rows) == 1203
    assert len(found["scenes/bbox/precision-recall"].curves) == 21
    matrix = found["scenes/bbox/confusion matrix"]
    assert matrix.labels[100:] == ["1103 other classes", "background"]
    assert sum(map(sum, matrix.counts[:-1])) == 30 * 4 - 1


@pytest.mark.slow
def test_a_data_set_without_a_coco_file_gets_the_same_tables(start, data, tmp_path):
    def job(gate):
        kept = scenes.register(data)
        before = json.dumps(kept)
        scenes.register_records("own", kept)
        for name in ("scenes", "own"):
            scenes.evaluate(TrackingEvaluator(name, config(tmp_path / name)), dataset=name)
        assert json.dumps(kept) == before

    assert "could not" not in start.function(job).wait().output
    own, registered = (Run.open(tmp_path / name) for name in ("own", "scenes"))
    for task in ("bbox", "segm"):
        assert own.per_class("own", task) == registered.per_class("scenes", task)
    assert own.per_class("own", "keypoints")[0]["AP50"] > 0
    boxes = [report(tmp_path / name)[f"{name}/predictions/2"][1] for name in ("own", "scenes")]
    assert boxes[0] == boxes[1]


@pytest.mark.slow
def test_track_reports_once_keeps_augmented_results_apart_and_leaves_other_kinds(start, data, tmp_path):
    def job(gate):
        class ModelWithTTA(scenes.Model):
            pass

        class Counting(DatasetEvaluator):
            def evaluate(self):
                return {"count": {"images": 9}}

        scenes.register(data)
        with track(journal_dir=str(tmp_path / "out")):
            scenes.evaluate([coco(), TrackingEvaluator("scenes")])
            scenes.evaluate(coco(), ModelWithTTA(answer=lambda record: []))
            assert scenes.evaluate(Counting()) == {"count": {"images": 9}}
            assert scenes.evaluate(None) == {}

    start.function(job).wait()
    assert {"scenes/predictions/1", "scenes/predictions_TTA/1"} < set(report(tmp_path / "out"))
    run = Run.open(tmp_path / "out")
    assert run.per_class("scenes")[0]["AP"] > run.per_class("scenes", "bbox_TTA")[0]["AP"] == 0
    assert run.metrics()["count/images"] == [(0, 9)]


@pytest.mark.faults("collect predictions for the report")
def test_a_fault_on_one_rank_or_a_missing_run_costs_one_warning(start, data, tmp_path):
    def job():
        scenes.register(data)
        for _ in range(2):
            scenes.evaluate([TrackingEvaluator("scenes"), coco()])
        model = scenes.Model()

        def without_scores(inputs):
            outputs = model(inputs)
            if comm.get_rank() == 1:
                outputs[0]["instances"].remove("scores")
            return outputs

        assert scenes.evaluate(TrackingEvaluator("scenes", tmp_path / "out"), without_scores) == {}

    first, second = scenes.on_ranks(start, tmp_path, 2, job)
    assert first.output.count("has no run to report to") == 1
    assert second.output.count("could not collect predictions") == 1
    assert "has no run" not in second.output
    assert not (tmp_path / "out").exists()


def test_wrong_arguments_are_errors_at_once():
    with pytest.raises(ValueError, match="No data set is registered as 'nowhere'"):
        TrackingEvaluator("nowhere")
    with pytest.raises(ValueError, match="iteration"):
        TrackingEvaluator("coco_2017_val", iteration=-1)
    with pytest.raises(TypeError, match="source"):
        TrackingEvaluator("coco_2017_val", torch.nn.ReLU())
