from enum import Enum
from functools import partial

import torch
from omegaconf import DictConfig

from d2_tracking.upstream.configs import plain


class Mode(Enum):
    FAST = 1


def test_the_objects_that_lazy_configs_hold_keep_their_values():
    values = {
        "norm": partial(torch.nn.GroupNorm, 32, eps=1e-6),
        "precision": torch.bfloat16,
        "device": torch.device("cpu"),
        "mode": Mode.FAST,
        "other": object(),
    }
    assert plain(DictConfig(values, flags={"allow_objects": True})) == {
        "norm": {"partial": "torch.nn.modules.normalization.GroupNorm", "args": [32], "eps": 1e-6},
        "precision": "torch.bfloat16",
        "device": "cpu",
        "mode": "Mode.FAST",
        "other": "<object>",
    }
