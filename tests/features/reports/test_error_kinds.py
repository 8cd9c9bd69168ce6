"""Error kinds, suspect labels and kept matches, as a run has them."""

import json
import random

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.events import EventStorage

from d2_tracking import Run, TrackingEvaluator, track
from d2_tracking.journal.folder import find_runs
from tests.features.reports import scenes
from tests.support import scripts
from tests.support.in_process import new_process
from tests.support.written import kept_matches

KINDS = ["class", "location", "both", "duplicate", "background", "missed"]


def coco():
    return COCOEvaluator("scenes", ("bbox", "segm"))


def true_answer(record, score=0.9):
    return [(*each["bbox"][:3], each["category_id"], score) for each in record["annotations"]]


def finding(share):
    return scenes.Model(answer=lambda record: true_answer(record)[: round(4 * share)])


@pytest.fixture
def many_scenes(tmp_path):
    data = scenes.generate(tmp_path / "data", 40)
    scenes.register(data)
    yield data / "scenes.json"
    DatasetCatalog.remove("scenes")
    MetadataCatalog.remove("scenes")


def relabel(file, change):
    content = json.loads(file.read_text())
    change(content["annotations"])
    file.write_text(json.dumps(content))


def test_each_kind_of_error_is_counted_in_the_table_and_in_its_series(in_process, scenes_set):
    def answer(record):
        first, second, third, _ = found = true_answer(record)
        if record["image_id"] == 1:
            return found[1:]  # The first object is a crowd.
        wrong_class = (*second[:3], (second[3] + 1) % 3, 0.95)
        too_small = (*third[:2], third[2] * 0.6, third[3], 0.95)
        nowhere = [(0, 0, 3, 0, 0.95)] * 3
        return [first, (*first[:4], 0.5), wrong_class, too_small, *nowhere]

    with track(journal_dir="out") as run, EventStorage(7):
        scenes.evaluate(coco(), scenes.Model(answer=answer))
    for task in ("bbox", "segm"):
        name, metrics = f"scenes/{task}/errors", run.metrics()
        assert [(row["error"], row["count"]) for row in run.table(name)] == list(
            zip(KINDS, [2, 2, 0, 2, 6, 2], strict=True)
        )
        assert [row["dAP"] > 0 for row in run.table(name)] == [True, True, False, False, True, True]
        for row in run.table(name):
            assert all(metrics[f"{name}/{key}/{row['error']}"] == [(7, row[key])] for key in ("count", "dAP"))


def test_a_class_with_no_object_is_left_out_of_dap(in_process, scenes_set):
    model = scenes.Model(answer=lambda record: [*true_answer(record), (0, 0, 3, 3, 0.1)])
    with track(journal_dir="out") as run:
        assert scenes.evaluate(coco(), model)["bbox"]["AP50"] == pytest.approx(100)
    assert [row["dAP"] for row in run.table("scenes/bbox/errors")] == [0] * 6


@pytest.mark.parametrize("found", [(), (0,), (0, 2)])
@pytest.mark.parametrize("false_alarms", [[], [(0, 0, 3, 1, 0.9)]])
def test_classes_that_are_missed_altogether_cost_their_whole_ap(in_process, scenes_set, found, false_alarms):
    model = scenes.Model(
        answer=lambda record: [a for a in true_answer(record) if a[3] in found] + false_alarms
    )
    with track(journal_dir="out") as run:
        scenes.evaluate(coco(), model)
    gains = [row["dAP"] for row in run.table("scenes/bbox/errors")]
    assert gains == pytest.approx([0, 0, 0, 0, 0, 100 * (3 - len(found)) / 3])


def test_planted_label_errors_head_the_suspects_and_are_drawn(in_process, many_scenes):
    model = scenes.Model(
        answer=lambda record: true_answer(record) + [(*f[:4], 0.2) for f in scenes.sloppy(record)]
    )
    planted = {}

    def plant(objects):
        for place, each in enumerate(random.Random(0).sample(objects[1:], 40)):
            where = (f"{each['image_id']}.png", *each["bbox"])
            true = scenes.NAMES[each["category_id"] // 3]
            if place % 2:
                objects.remove(each)
                planted[where] = ("probably unlabelled", None, true)
            else:
                each["category_id"] = {2: 5, 5: 8, 8: 2}[each["category_id"]]
                planted[where] = ("probably another class", scenes.NAMES[each["category_id"] // 3], true)

    relabel(many_scenes, plant)
    with track(journal_dir="out") as run:
        scenes.evaluate(coco(), model)
    rows = run.table("scenes/bbox/suspect labels")
    places = [tuple(row[key] for key in ("file", "x", "y", "width", "height")) for row in rows]
    assert (
        dict(zip(places, [(r["reason"], r["label"], r["predicted"]) for r in rows], strict=True)) == planted
    )
    assert len(rows) == len(run.table("scenes/segm/suspect labels")) == 40
    for number, row in enumerate(rows[:4], 1):
        (box,) = scenes.report("out")[f"scenes/suspect labels/{number}"][1]["predictions"]
        assert (box["label"], box["xyxy"][:2]) == (row["predicted"], [4 * row["x"], 4 * row["y"]])


def test_suspects_are_ranked_and_limited_and_one_reason_leaves_room_for_the_other(in_process, many_scenes):
    def answer(record):
        found = true_answer(record, 0.6 + record["image_id"] / 100)
        return found + [(x + 1, y, size, 3, 0.55) for x, y, size, *_ in found]  # A second box on each.

    model = scenes.Model(answer=answer)

    def plant(objects):
        del objects[12:]
        for each in objects[4:]:
            each["category_id"] = {2: 5, 5: 8, 8: 2}[each["category_id"]]

    relabel(many_scenes, plant)
    with track(journal_dir="out") as run:
        scenes.evaluate(coco(), model)
    rows = run.table("scenes/bbox/suspect labels")
    assert [row["reason"] for row in rows] == ["probably unlabelled"] * 42 + ["probably another class"] * 8
    assert [row["file"] for row in rows[:5]] == ["40.png"] * 4 + ["39.png"]


def test_a_models_own_mistakes_and_what_lies_in_a_crowd_raise_no_suspicion(in_process, scenes_set):
    def answer(record):
        first, second, third, fourth = true_answer(record)
        if record["image_id"] == 1:  # The first object is a crowd.
            return [(first[0] + 4, first[1] + 8, 8, (first[3] + 1) % 3, 0.9)]
        poor_box = (*second[:2], second[2] / 2, second[3], 0.9)
        second_guess = (*third[:3], (third[3] + 1) % 3, 0.8)
        return [first, first, poor_box, third, second_guess, fourth, (0, 0, 3, 0, 0.4), (0, 0, 0, 0, 0.9)]

    with track(journal_dir="out") as run:
        scenes.evaluate(coco(), scenes.Model(answer=answer))
    assert run.table("scenes/bbox/suspect labels") == []
    with pytest.raises(KeyError, match="no table 'errors'. It has: .*scenes/bbox/errors"):
        run.table("errors")


def test_the_latest_and_the_best_matches_are_kept_and_can_be_read_without_torch(
    in_process, scenes_set, start
):
    with track(journal_dir="out") as run, EventStorage() as storage:
        for storage.iter, share in {10: 0.25, 20: 1, 30: 0.75, 40: 0.5}.items():
            scenes.evaluate(coco(), finding(share))
    (folder,) = find_runs("out")
    assert len(list(folder.path.rglob("*.npz"))) == 4
    for task in ("bbox", "segm"):
        last, best = (kept_matches(folder, "scenes", task, at) for at in ("last", "best"))
        scores = dict(run.metrics()[f"{task}/AP"])
        assert (last.iteration, best.iteration, last.labels) == (40, 20, best.labels)
        assert pytest.approx([scores[40], scores[20]]) == [last.AP, best.AP]
        assert (last.images, last.classes, last.outcome.shape) == ([1, 2, 3], scenes.NAMES, (10, 6))
    assert kept_matches(folder, "scenes", "keypoints") is None

    reader = (
        "import sys; from d2_tracking.analysis import matches; from d2_tracking.journal.folder import *; "
        "kept = matches.find(find_runs(sys.argv[1])[0], 'scenes', 'bbox', 'last'); "
        "print(matches.read(kept.path).iteration, 'torch' in sys.modules)"
    )
    assert start.script("-c", reader, folder.path).wait().stdout.split() == ["40", "False"]


def test_matches_that_a_resume_has_abandoned_are_neither_the_latest_nor_the_best(in_process, scenes_set):
    def train(start, stop, shares):
        def each_step(storage):
            if storage.iter in shares:
                scenes.evaluate(coco(), finding(shares[storage.iter]))

        with track():
            model = scripts.loaded("out/model_0000019.pth") if start else None
            scripts.plain_loop("out", model, start, stop, each_step)
        new_process()
        kept = (kept_matches(find_runs("out")[-1], "scenes", "bbox", at) for at in ("last", "best"))
        return [each.iteration for each in kept]

    assert train(0, 40, {10: 0.5, 35: 1}) == [35, 35]
    assert train(20, 30, {25: 0.25}) == [25, 25]
    assert len(list(find_runs("out")[-1].path.rglob("*.npz"))) == 2


def test_an_earlier_checkpoint_does_not_become_the_latest(in_process, scenes_set):
    for iteration, share in {30: 0.5, 10: 0.25}.items():
        scenes.evaluate([coco(), TrackingEvaluator("scenes", "out", iteration)], finding(share))
    assert kept_matches(find_runs("out")[-1], "scenes", "bbox").iteration == 30
    assert Run.open("out").table("scenes/bbox/errors")[-1]["count"] == 6
