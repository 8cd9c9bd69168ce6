"""What a series' name says about it."""

import pytest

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
