"""The rules that live runs, imported runs and the trackers share."""

import math

import pytest

from d2_tracking.journal import rules
from d2_tracking.journal.rules import is_loss, is_training_loss

LOSSES = [
    "total_loss",
    "loss_cls_stage0",
    "FocalLoss",
    "LOSS",
    "valloss",
    "val-loss",
    "Loss/val",
    "weighted_loss",
    "train_loss/box",
]
OTHERS = [
    *("bbox/AP-blossom", "bbox/AP-hair loss", "AP-hair loss", "sem_seg/IoU-loss", "bbox/AP-gain/loss"),
    *("glossy_val/bbox/AP", "hair_loss_val/bbox/AP", "num_blossoms", "loss_scale", "loss_weight", "lossless"),
]


@pytest.mark.parametrize("name", [*LOSSES, *OTHERS])
def test_a_loss_is_known_by_a_whole_word_outside_the_names_of_classes_and_data_sets(name):
    assert is_loss(name) == is_training_loss(name) == (name in LOSSES)


def test_the_validation_loss_is_no_training_loss():
    assert is_loss("validation/cells/total_loss") and not is_training_loss("validation/cells/total_loss")


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (["loss_cls", "total_loss"], "total_loss"),
        (["loss_cls", "loss"], "loss"),
        (["loss_cls", "train/loss_total"], "train/loss_total"),
        (["validation/total_loss", "lr", "loss_box", "loss_cls"], "loss_box"),
        (["validation/total_loss", "lr"], None),
    ],
)
def test_the_main_loss_is_the_trainings_total_or_else_its_first(series, expected):
    assert rules.main_loss(series) == expected


OF_ONE_CLASS = [
    *("bbox/AP-cat", "AP-cat", "val/segm_2/AP-cat/dog", "bbox/AP50-cat", "AP-10K/bbox/AP-red-fox"),
    *("sem_seg/IoU-road", "sem_seg/BoundaryIoU-road", "sem_seg/min(IoU, B-Iou)-road", "sem_seg/ACC-road"),
]
OF_ALL_CLASSES = [
    *("bbox/AP", "AP-10K/keypoints/AP", "AP-10K/keypoints/AP50", "validation/AP-10K/total_loss"),
    *("cells-val/bbox/AP", "accuracy/top-1", "bbox/mAP-50"),
]


def test_a_checkpoint_is_described_by_the_results_that_are_of_all_classes():
    results = dict.fromkeys([*OF_ONE_CLASS, *OF_ALL_CLASSES], 1.0) | {"bbox/APs": math.nan}
    assert list(filter(rules.is_per_class, results)) == OF_ONE_CLASS
    assert rules.checkpoint_metrics(results) == dict.fromkeys(OF_ALL_CLASSES, 1.0)


def test_the_validation_loss_of_a_data_set_that_is_named_like_a_class_result_is_a_loss():
    assert is_loss("validation/AP-10K/total_loss")


def test_no_number_of_other_results_crowds_a_headline_out_of_a_checkpoints_metrics():
    results = {f"bbox/F1 of class {number}": 0.5 for number in range(200)} | {"segm/AP": 30.0}
    metrics = rules.checkpoint_metrics(results)
    assert (len(metrics), metrics["segm/AP"]) == (100, 30.0)


def test_an_evaluation_without_detections_is_neither_the_best_nor_the_last():
    points = [(9, math.nan), (19, 8.0), (39, 16.0), (59, 12.0), (60, math.nan)]
    expected = {"bbox/AP_best": 16.0, "bbox/AP_best_iteration": 39, "bbox/AP_last": 12.0}
    assert rules.best_and_last("bbox/AP", points) == expected


def test_only_the_final_weights_are_also_evaluated_one_iteration_later():
    assert list(rules.iterations_of_weights(59, is_final=False)) == [59]
    assert list(rules.iterations_of_weights(59, is_final=True)) == [59, 60]


def test_a_resume_abandons_from_its_start_on_but_keeps_the_final_evaluation_of_its_weights():
    assert rules.rewind_at(40, finished_at={60}) == 40
    assert rules.rewind_at(60, finished_at={60}) == 61


def test_a_name_is_given_once_even_if_a_numbered_one_was_asked_for():
    asked = ["a", "a (3)", "a", "a", "a (2)", "b"]
    assert list(map(rules.FreeNames().claim, asked)) == ["a", "a (3)", "a (2)", "a (4)", "a (2) (2)", "b"]


@pytest.mark.parametrize(
    ("again", "differs"),
    [
        ({"bbox/AP": 40.015}, False),
        ({"bbox/AP": 40.03}, True),
        ({"bbox/AP": 40, "bbox/APs": 10.1, "bbox/AP-a": 0.001}, False),
        ({"bbox/AP": 40, "bbox/APs": 11}, True),
        ({"bbox/AP": 40, "bbox/APl": float("nan")}, False),
        ({"bbox/AP": float("nan")}, True),
        ({"seconds": 0.0019}, True),
        ({"segm/AP": 1}, False),
    ],
)
def test_results_may_differ_by_a_gpus_rounding(again, differs):
    recorded = {
        "bbox/AP": 40,
        "bbox/APs": 10,
        "bbox/AP-a": 0.0012,
        "bbox/APl": float("nan"),
        "seconds": 0.0012,
    }
    assert rules.contradicts(again, recorded) == differs
