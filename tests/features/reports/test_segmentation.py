import json
import math
from unittest import mock

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOPanopticEvaluator, SemSegEvaluator
from detectron2.utils import comm
from PIL import Image

from d2_tracking import Run, TrackingEvaluator, track
from d2_tracking.capture import facts, media
from d2_tracking.capture.drawing import MISTAKE, class_colour
from d2_tracking.features.reports import segmentation_pictures
from d2_tracking.journal import records
from tests.features.reports import scenes, streets
from tests.support import panoptic_standin, tiny

AMBER = (255, 190, 0)


def make_evaluators_work(monkeypatch):
    for name, kind in {"int": int, "float": float}.items():  # The 0.6 release's evaluator still uses them.
        monkeypatch.setattr(np, name, kind, raising=False)
    panoptic_standin.install(monkeypatch)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    make_evaluators_work(monkeypatch)
    streets.register(streets.generate(tmp_path / "data"))
    yield tmp_path / "data"
    DatasetCatalog.remove("streets")
    MetadataCatalog.remove("streets")


def evaluate(*evaluators):
    return scenes.evaluate(list(evaluators), streets.model, "streets")


def both():
    return SemSegEvaluator("streets"), COCOPanopticEvaluator("streets")


@pytest.fixture
def exact_pictures(monkeypatch):
    """Keeps the pixels as they are drawn, so that each can be checked."""
    monkeypatch.setitem(media._ENCODINGS, "jpg", media._ENCODINGS["png"])


def panels(directory, name):
    """The image, the truth, the prediction and the errors, each at the size of the labels."""
    folder, found = scenes.recorded(directory, (records.Image,))
    picture = np.asarray(Image.open(folder / [each for each in found if each.name == name][-1].path))
    rows, columns = (((np.arange(side) + 0.5) * 7.5).astype(int) for side in (streets.HEIGHT, streets.WIDTH))
    return [picture[np.ix_(rows + top, columns + left)] for top in (40, 440) for left in (0, 486)]


def test_the_semantic_report_equals_the_evaluators_values(in_process):
    untracked = evaluate(SemSegEvaluator("streets"))
    with track(journal_dir="out") as run:
        results = evaluate(SemSegEvaluator("streets"))
    assert json.dumps(results) == json.dumps(untracked)

    truth, found = (
        np.array([streets.labels(*side(n)) for n in range(7)]) for side in (streets.scene, streets.answer)
    )
    *rows, unseen = run.per_class("streets", "sem_seg")
    for label, row in enumerate(rows):
        true, predicted = truth == label, (found == label) & (truth != streets.IGNORED)
        assert row == {
            "class": streets.NAMES[label],
            "pixels": true.sum(),
            "IoU": pytest.approx(results["sem_seg"][f"IoU-{row['class']}"]),
            "precision": pytest.approx(100 * true[predicted].mean()),
            "recall": pytest.approx(results["sem_seg"][f"ACC-{row['class']}"]),
            "Dice": pytest.approx(200 * (true & predicted).sum() / (true.sum() + predicted.sum())),
        }
    assert math.isnan(results["sem_seg"]["IoU-never seen"])
    assert unseen == dict.fromkeys(rows[0]) | {"class": "never seen", "pixels": 0}
    matrix = scenes.report("out")["streets/sem_seg/confusion matrix"]
    assert matrix.labels == streets.NAMES
    assert matrix.counts == [[((truth == t) & (found == p)).sum() for p in range(5)] for t in range(5)]


@pytest.mark.parametrize("task", ["sem_seg", "panoptic_seg"])
@pytest.mark.usefixtures("exact_pictures")
def test_the_worst_image_is_drawn_in_the_data_sets_colours_with_its_errors(in_process, data, task):
    with track(journal_dir="out"):
        evaluate(*both())
    photo, *maps, errors = panels("out", f"streets/{task}/worst images/1")
    truth, found = (streets.labels(*side(5)) for side in (streets.scene, streets.answer))
    assert abs(photo.astype(int) - np.asarray(Image.open(data / "images/5.png"))).mean() < 5
    palette = np.array([*streets.COLOURS, (0, 0, 0)])
    for drawn, labels in zip(maps, (truth, found), strict=True):
        assert (drawn == palette[labels.clip(max=5)]).all()
    assert ((errors == MISTAKE).all(axis=2) == ((truth != found) & (truth != streets.IGNORED))).all()


def test_a_panoptic_class_without_a_match_has_no_sq(in_process):
    def no_cars(inputs):
        segments, listed = streets.model(inputs)[0]["panoptic_seg"]
        return [
            {
                "panoptic_seg": (
                    segments,
                    [each | {"category_id": 3} if each["isthing"] else each for each in listed],
                )
            }
        ]

    with track(journal_dir="out") as run:
        scenes.evaluate(COCOPanopticEvaluator("streets"), no_cars, "streets")
    cars = run.per_class("streets", "panoptic_seg")[2]
    assert (cars["PQ"], cars["SQ"], cars["RQ"]) == (0, None, 0)


@pytest.mark.usefixtures("exact_pictures")
def test_the_panoptic_report_equals_the_evaluators_values_and_shows_merged_objects(in_process):
    untracked = evaluate(COCOPanopticEvaluator("streets"))
    with track(journal_dir="out") as run:
        results = evaluate(COCOPanopticEvaluator("streets"))
    assert results == untracked
    *rows, unseen = run.per_class("streets", "panoptic_seg")
    assert unseen == {"class": "never seen", "thing": False, "PQ": None, "SQ": None, "RQ": None}
    assert [(row["class"], row["thing"]) for row in rows] == [(streets.NAMES[n], n > 1) for n in range(4)]
    for score in ("PQ", "SQ", "RQ"):
        for ending, kinds in {"": (True, False), "_th": (True,), "_st": (False,)}.items():
            mean = np.mean([row[score] for row in rows if row["thing"] in kinds])
            assert mean == pytest.approx(results["panoptic_seg"][score + ending])
    assert [row["RQ"] < 100 for row in rows] == [True, True, True, False]

    ordinary, merged = (panels("out", f"streets/panoptic_seg/predictions/{n}")[3] for n in (1, 3))
    assert not (ordinary == AMBER).all(axis=2).any()
    truth, found = (streets.labels(*side(3)) for side in (streets.scene, streets.answer))
    assert ((merged == AMBER).all(axis=2) == ((truth == 2) & (found == 2))).all()


def test_tracking_evaluator_reports_the_same_wherever_it_is_listed_and_alone(in_process):
    with track(journal_dir="tracked"):
        evaluate(*both())
    evaluate(TrackingEvaluator("streets", "first"), *both())
    evaluate(*both(), TrackingEvaluator("streets", "last"))
    evaluate(TrackingEvaluator("streets", "alone"))
    expected = scenes.report("tracked")
    assert len(expected) == 2 * 8 + 3
    assert scenes.report("first") == scenes.report("last") == expected
    assert scenes.report("alone") == {name: each for name, each in expected.items() if "sem_seg" in name}


@pytest.mark.slow
def test_two_ranks_report_what_one_does_and_track_adds_no_collective(start, tmp_path, data):
    def collectives(evaluation):
        with mock.patch.object(comm, "_get_global_gloo_group", wraps=comm._get_global_gloo_group) as group:
            evaluation()
        return group.call_count

    def job():
        make_evaluators_work(pytest.MonkeyPatch())
        streets.register(data)
        out = tmp_path / str(comm.get_world_size())
        untracked = collectives(lambda: evaluate(*both()))
        evaluate(TrackingEvaluator("streets", out / "alone"))
        with track(journal_dir=str(out / "tracked")):
            assert collectives(lambda: evaluate(*both())) == untracked

    for count in (1, 2):
        scenes.on_ranks(start, tmp_path, count, job)
    for way in ("alone", "tracked"):
        assert "streets/sem_seg/worst images/4" in scenes.report(tmp_path / "1" / way)
        assert scenes.report(tmp_path / "1" / way) == scenes.report(tmp_path / "2" / way)


def test_a_subclass_that_counts_in_its_own_way_gets_its_own_table_and_no_false_picture(in_process, caplog):
    class Lenient(SemSegEvaluator):
        def process(self, inputs, outputs):
            super().process(inputs, outputs)
            self._conf_matrix[1, 1] += self._conf_matrix[0, 1]
            self._conf_matrix[0, 1] = 0

    with track(journal_dir="out") as run:
        results = evaluate(Lenient("streets"))
    assert run.per_class("streets", "sem_seg")[1]["IoU"] == pytest.approx(
        results["sem_seg"]["IoU-<b>road</b>"]
    )
    assert not scenes.recorded("out", (records.Image,))[1]
    assert caplog.text.count("has no pictures") == 1


def test_past_the_limit_the_worst_images_are_sought_among_evenly_spread_ones():
    assert segmentation_pictures.searchable([2_000_000] * 250) == list(range(250))
    assert segmentation_pictures.searchable([2_000_000] * 500) == list(range(0, 500, 2))
    assert segmentation_pictures.searchable([10**9] * 8) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("dataset", "first", "count"),
    [
        ("streets", "sky", 5),
        ("coco_2017_train", "person", 80),
        ("coco_2017_train_panoptic", "person", 133),
        ("coco_2017_train_panoptic_separated", "person", 80),
        ("coco_2017_train_panoptic_stuffonly", "things", 54),
        ("cityscapes_fine_instance_seg_train", "person", 8),
        ("cityscapes_fine_sem_seg_train", "road", 19),
        ("cityscapes_fine_panoptic_train", "road", 19),
    ],
)
def test_a_checkpoints_classes_are_those_that_the_models_ids_index(dataset, first, count):
    names = facts.class_names([dataset])
    assert (names[0], len(names)) == (first, count)


def test_a_real_semantic_model_learns_and_gets_a_report_at_each_evaluation(in_process, shapes):
    class Trainer(DefaultTrainer):
        build_evaluator = classmethod(lambda cls, cfg, name: SemSegEvaluator(name))

    settings = {
        "MODEL.META_ARCHITECTURE": "SemanticSegmentor",
        "MODEL.SEM_SEG_HEAD.IN_FEATURES": ["res2"],
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 5,
        "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
        "MODEL.RESNETS.OUT_FEATURES": ["res2"],
        "DATASETS.TRAIN": ("streets",),
        "DATASETS.TEST": ("streets",),
        "SOLVER.MAX_ITER": 40,
        "TEST.EVAL_PERIOD": 20,
    }
    cfg = tiny.config(shapes, "out", *(word for setting in settings.items() for word in setting))
    with track(checkpoints="all"):
        Trainer(cfg).train()

    run = Run.open("out")
    metrics, rows = run.metrics(), run.per_class("streets", "sem_seg")[:4]
    assert metrics["sem_seg/mIoU"][-1][1] > 60
    assert [row["IoU"] for row in rows] == pytest.approx(
        [metrics[f"sem_seg/IoU-{r['class']}"][-1][1] for r in rows]
    )
    found = scenes.recorded("out", (records.Image, records.Checkpoint))[1]
    assert [each.iteration for each in found if each.name == "streets/sem_seg/predictions/1"] == [19, 40]
    assert next(each.classes for each in found if each.name == "model_final") == streets.NAMES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([(51, 102, 255), (0, 0, 1)], [(51, 102, 255), (0, 0, 1)]),
        ([(0.2, 0.4, 1.0), (1, 0, 0)], [(51, 102, 255), (255, 0, 0)]),
        (np.array([(51.0, 102, 255, 128), (9, 9, 9, 0)]), [(51, 102, 255), (9, 9, 9)]),
        (["#3366ff", "navy"], [(51, 102, 255), (0, 0, 128)]),
        ({1: (9, 9, 9), 0: (51, 102, 255)}, [(51, 102, 255), (9, 9, 9)]),
        ([(300, 0, 0), (9, 9, 9)], [class_colour(0), (9, 9, 9)]),
        (["no colour", 7], [class_colour(0), class_colour(1)]),
        (None, [class_colour(0), class_colour(1)]),
    ],
)
@pytest.mark.usefixtures("exact_pictures")
def test_colours_may_be_written_in_any_usual_way_or_be_missing(in_process, given, expected):
    metadata = vars(MetadataCatalog.get("streets"))
    metadata["stuff_colors"], metadata["thing_colors"] = given, None
    with track(journal_dir="out"):
        evaluate(*both())
    for task in ("sem_seg", "panoptic_seg"):
        truth = panels("out", f"streets/{task}/predictions/1")[1]
        sky, road, car = (tuple(truth[at]) for at in [(2, 2), (-2, -2), (30, 10)])
        assert [sky, road, car] == [*expected, class_colour(2)]


@pytest.mark.parametrize(("rows", "expected"), [(7, None), (8, 0)])
def test_a_class_predicted_only_on_unlabelled_pixels_has_no_pq_as_in_the_mean(in_process, rows, expected):
    def model(inputs):
        (output,) = streets.model(inputs)
        segments, listed = output["panoptic_seg"]
        segments[-rows:, :2] = 5  # The last four rows have no label there.
        listed.append({"id": 5, "category_id": 4, "isthing": False})
        return [output]

    with track(journal_dir="out") as run:
        results = scenes.evaluate(COCOPanopticEvaluator("streets"), model, "streets")
    scores = [row["PQ"] for row in run.per_class("streets", "panoptic_seg")]
    assert scores[-1] == expected
    assert np.mean([each for each in scores if each is not None]) == pytest.approx(
        results["panoptic_seg"]["PQ"]
    )
