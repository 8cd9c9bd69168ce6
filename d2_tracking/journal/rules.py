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
    """Return whether a series is a loss: its last part has the word "loss", or it is in a folder `loss`.

    `loss_cls`, `FocalLoss` and `loss/box` are losses. `blossom`, `loss_scale`, `bbox/AP-hair loss` and
    `hair_loss_val/bbox/AP` are not.
    """
    folder, _, leaf = series.rpartition("/")
    words = {word.lower() for word in _WORD.findall(leaf)}
    if is_per_class(series) or words & _FACTOR_WORDS:
        return False
    return not _LOSS_WORDS.isdisjoint([*words, *folder.lower().split("/")])


def is_training_loss(series: str) -> bool:
    """Return whether a series is a loss other than the validation loss that we compute."""
    return is_loss(series) and not series.startswith("validation/")
