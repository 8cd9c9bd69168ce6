"""tiny.yaml's model for `lazyconfig_train_net.py`, built by detectron2's own `from_config` methods."""

import os

import torch
from detectron2.config import LazyCall as L
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import build_model
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import CosineParamScheduler


def _model(path):
    cfg = get_cfg()
    cfg.merge_from_file(path)
    return build_model(cfg)


model = L(_model)(path=os.path.join(os.path.dirname(__file__), "tiny.yaml"))
dataloader = {
    "train": L(build_detection_train_loader)(
        dataset=L(get_detection_dataset_dicts)(names="shapes_train"),
        mapper=L(DatasetMapper)(is_train=True, image_format="BGR", augmentations=[]),
        total_batch_size=2,
    ),
    "test": L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names="shapes_val", filter_empty=False),
        mapper=L(DatasetMapper)(is_train=False, image_format="BGR", augmentations=[]),
    ),
    "evaluator": L(COCOEvaluator)(dataset_name="shapes_val"),
}
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=0.005, momentum=0.9)
lr_multiplier = L(CosineParamScheduler)(start_value=1.0, end_value=0.1)
train = {
    "output_dir": "./output",
    "init_checkpoint": "",
    "max_iter": 40,
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
    "checkpointer": {"period": 20, "max_to_keep": 100},
    "eval_period": 20,
    "log_period": 20,
    "device": "cpu",
    "seed": 1,
}
