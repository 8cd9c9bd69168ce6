"""Labels that a head lacks, test images that are trained on, and an outdated conversion of a test set."""

import copy
import re
import shutil

import pytest
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.data.samplers import TrainingSampler
from PIL import Image
from torch.utils.data import SubsetRandomSampler

from d2_tracking import Run
from d2_tracking.features.checks import inspection
from tests.features.checks.setups import Trainer, facts, mistakes, with_mapper

MASKS = ("MODEL.MASK_ON", True, "MODEL.ROI_MASK_HEAD.CONV_DIM", 8, "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION", 3)
KEYPOINTS = (
    *("MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", (8,)),
    *("MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", 1, "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION", 3),
)
ONE_POINT = {"keypoint_names": ["centre"], "keypoint_flip_map": []}
FINAL = ("MODEL.WEIGHTS", "out/model_final.pth")


def with_shapes(records):
    """Gives each object a polygon and a keypoint."""
    for each in (each for record in records for each in record["annotations"]):
        x, y, width, height = each["bbox"]
        each["segmentation"] = [[x, y, x + width, y, x, y + height]]
        each["keypoints"] = [x + 1.0, y + 1.0, 2]
    return records


def test_a_mask_head_without_masks(setups):
    with pytest.raises(AttributeError, match="gt_masks"):
        setups.train(*MASKS)
    run = Run.open("out")
    assert mistakes(run) == [
        "The model has a mask head, but shapes_train gives it no masks: there is none in 16 images with "
        "48 objects. Set MODEL.MASK_ON to False, or add masks to the labels."
    ]
    assert run.reason.startswith(mistakes(run)[0])


def test_a_mapper_that_drops_the_masks(setups):
    setups.register("shapes_train", with_shapes(setups.records("train")))
    with pytest.raises(AttributeError, match="gt_masks"):
        setups.train(*MASKS, trainer=with_mapper(lambda instances: instances.remove("gt_masks")))
    assert Run.open("out").reason.startswith("The model has a mask head")


def test_a_keypoint_head_without_keypoints(setups):
    setups.register("shapes_train", setups.records("train"), **ONE_POINT)
    with pytest.raises(AttributeError, match="gt_keypoints"):
        setups.train(*KEYPOINTS, "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE", 0)
    assert "Set MODEL.KEYPOINT_ON to False" in Run.open("out").reason.splitlines()[0]


def test_detectron2_finding_no_image_with_keypoints_is_explained(setups, caplog):
    with pytest.raises(AssertionError, match="No valid data"):
        setups.train(*KEYPOINTS)
    assert "Set MODEL.KEYPOINT_ON to False" in caplog.text


def test_heads_that_have_their_labels(setups):
    for split in ("train", "val"):
        setups.register(f"shapes_{split}", with_shapes(setups.records(split)), **ONE_POINT)

    class BoxesOnly(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, name):
            evaluator = super().build_evaluator(cfg, name)
            evaluator._tasks = ("bbox",)
            return evaluator

    assert mistakes(setups.train(*MASKS, *KEYPOINTS, trainer=BoxesOnly)) == []


def leak(setups, file):
    """Has one test image be this file, and one more be the first training image itself."""
    records = setups.records("val")
    records[0]["file_name"] = str(file)
    records[1]["file_name"] = setups.records("train")[0]["file_name"]
    setups.register("shapes_val", records)


def test_test_images_that_are_trained_on_by_path_or_by_content(setups):
    original = setups.records("train")[3]["file_name"]
    leak(setups, shutil.copy(original, "copy.png"))
    (text,) = mistakes(setups.train())
    assert (
        text.startswith("shapes_val shares 2 of its 5 images with shapes_train") and "DATASETS.TEST" in text
    )


def test_files_of_one_size_that_differ_in_one_pixel(setups):
    for split, colour in (("train", 0), ("val", 1)):
        records = setups.records(split)
        for number, record in enumerate(records):
            image = Image.new("RGB", (80, 60))
            image.putpixel((0, 0), (number, colour, 0))
            record["file_name"] = f"{split}{number}.bmp"
            image.save(record["file_name"])
        setups.register(f"shapes_{split}", records)
    assert mistakes(setups.train()) == []


def test_a_large_sets_test_images_are_checked_at_their_first_evaluation(setups, monkeypatch):
    monkeypatch.setattr(inspection, "_MOST_IMAGES_TO_LOAD_TEST_SETS", 3)
    loads = []
    records = setups.records("train")[:2]
    setups.register("shapes_val", lambda: loads.append(None) or records)
    assert "shares 2 of its 2 images" in mistakes(setups.train())[0]
    checked = len(loads)
    loads.clear()
    setups.register("shapes_val", lambda: loads.append(None) or records)
    setups.train("OUTPUT_DIR", "unchecked", checks="off")
    assert len(loads) == checked
    with pytest.raises(ValueError, match="shares 2 of its 2 images"):
        setups.train("OUTPUT_DIR", "strict", checks="error")


def test_the_training_set_may_be_tested_beside_another_set_but_not_alone(setups):
    assert mistakes(setups.train("DATASETS.TEST", ("shapes_train", "shapes_val"))) == []
    assert "shares 16 of its 16 images" in mistakes(setups.train("DATASETS.TEST", ("shapes_train",)))[0]


def test_tiles_of_one_file_and_unlabelled_images_are_no_leak(setups):
    training = setups.records("train")
    tested = setups.records("val")
    training[1]["file_name"] = training[0]["file_name"]
    tested[0]["file_name"] = training[0]["file_name"]
    training.append({**tested[1], "annotations": []})
    setups.register("shapes_train", training)
    setups.register("shapes_val", tested)
    with_empty = ("DATALOADER.FILTER_EMPTY_ANNOTATIONS", False)
    assert mistakes(setups.train(*with_empty, trainer=with_mapper(lambda instances: None))) == []
    assert "shares 1 of its 5" in mistakes(setups.train(*with_empty))[0], "the stock mapper cuts no tiles"


@pytest.mark.parametrize("sampler", [TrainingSampler(10), SubsetRandomSampler(range(10))])
def test_a_sampler_may_hold_the_test_images_out(setups, sampler):
    class Splitting(Trainer):
        build_train_loader = classmethod(lambda cls, cfg: build_detection_train_loader(cfg, sampler=sampler))

    setups.register("shapes_val", setups.records("train")[10:])
    run = setups.train(trainer=Splitting, checks="error")
    assert mistakes(run) == [] and "epochs" not in facts(run)["length"]


def test_a_repeating_sampler_takes_every_image(setups):
    setups.register("shapes_val", setups.records("train")[10:])
    repeating = (
        "DATALOADER.SAMPLER_TRAIN",
        "RepeatFactorTrainingSampler",
        "DATALOADER.REPEAT_THRESHOLD",
        1.0,
    )
    assert "shares 6 of its 6" in mistakes(setups.train(*repeating))[0]


@pytest.mark.parametrize(("first", "shared"), [(16, []), (15, ["shares 1 of its 6 images"])])
def test_a_trainers_own_test_loader_decides_what_is_tested(setups, first, shared):
    records = setups.records("train") + setups.records("val")
    for number, record in enumerate(records):
        record["image_id"] = number
    setups.register("shapes_val", records)

    class Choosing(Trainer):
        @classmethod
        def build_test_loader(cls, cfg, name):
            return build_detection_test_loader(records[first:], mapper=DatasetMapper(cfg, False))

    found = mistakes(setups.train(trainer=Choosing, checks="error"))
    assert re.findall(r"shares \d+ of its \d+ images", " ".join(found)) == shared


def move_a_box(records):
    records[2]["annotations"][0]["bbox"][0] += 1


def relabel_an_object(records):
    first = records[2]["annotations"][0]
    first["category_id"] = (first["category_id"] + 1) % 3


@pytest.mark.parametrize("change", [move_a_box, relabel_an_object, lambda records: records.pop(2)])
def test_a_converted_file_of_earlier_labels(setups, change):
    setups.train()
    records = setups.records("val")
    change(records)
    setups.register("shapes_val", records)
    (text,) = mistakes(setups.evaluate(*FINAL))
    assert "out/inference/shapes_val_coco_format.json" in text and "in 1 image, such as val2.png" in text


def test_a_failure_on_an_image_that_the_converted_file_lacks(setups):
    setups.register("shapes_val", setups.records("val")[:2])
    setups.train()
    setups.register("shapes_val", setups.records("val"))
    with pytest.raises(AssertionError, match="do not correspond"):
        setups.train("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0)
    assert Run.open("out").reason.startswith("COCOEvaluator scores against")


def test_a_converted_file_of_the_same_labels_in_another_order(setups):
    records = setups.records("val")
    records[0]["annotations"][0]["bbox"] = [1 / 3, 2 / 3, 10.00049, 12.3456]
    setups.register("shapes_val", records)
    setups.train()
    reordered = copy.deepcopy(records)[::-1]
    for record in reordered:
        record["annotations"].reverse()
    setups.register("shapes_val", reordered)
    assert mistakes(setups.evaluate(*FINAL)) == []
