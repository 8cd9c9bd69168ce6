"""What a series' name says about it. Live runs, imported runs and the trackers all ask here."""

import re

# A result for one class, such as `bbox/AP-cat`. The class may be called anything.
_PER_CLASS = re.compile(r"(^|/)(\w*(AP|AR|IoU|ACC)|min\(IoU, B-Iou\))-")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOSS_WORDS = {"loss", "losses", "valloss", "validloss"}
_FACTOR_WORDS = {"scale", "weight", "weights"}  # `loss_scale` multiplies a loss, and is none.


def is_per_class(series: str) -> bool:
    """Return whether a series is an evaluation's result for one class."""
    return _PER_CLASS.search(series) is not None


def is_loss(series: str) -> bool:
    """Return whether a series is a loss: the word "loss" is in the last two parts of its name.

    `loss_cls`, `FocalLoss` and `train_loss/box` are losses. `blossom`, `loss_scale`, `bbox/AP-hair loss`
    and `hair_loss_val/bbox/AP` are not.
    """
    ending = " ".join(series.split("/")[-2:])
    words = {word.lower() for word in _WORD.findall(ending)}
    return bool(words & _LOSS_WORDS) and not words & _FACTOR_WORDS and not is_per_class(series)


def is_training_loss(series: str) -> bool:
    """Return whether a series is a loss other than the validation loss that we compute."""
    return is_loss(series) and not series.startswith("validation/")
