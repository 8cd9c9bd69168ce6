#!/usr/bin/env python
"""An ordinary detectron2 script, which knows nothing of tracking. The manual's examples run it."""

from pathlib import Path

import shapes
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup, launch
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.file_io import PathManager

CONFIG_FILE = str(Path(__file__).with_name("shapes.yaml"))
DATA = "datasets/shapes"

PathManager.set_logging(False)  # Some releases of iopath print a traceback from their telemetry.

shapes.generate(DATA)
register_coco_instances("shapes_train", {}, f"{DATA}/train.json", f"{DATA}/images")
register_coco_instances("shapes_val", {}, f"{DATA}/val.json", f"{DATA}/images")


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name, output_dir=f"{cfg.OUTPUT_DIR}/inference")


def make_config(*opts, config_file=CONFIG_FILE):
    cfg = get_cfg()
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.merge_from_file(config_file)
    cfg.merge_from_list(opts)
    return cfg


def main(args):
    cfg = make_config(*args.opts, config_file=args.config_file)
    default_setup(cfg, args)

    if args.eval_only:
        model = Trainer.build_model(cfg)
        DetectionCheckpointer(model, cfg.OUTPUT_DIR).resume_or_load(cfg.MODEL.WEIGHTS, resume=args.resume)
        Trainer.test(cfg, model)
        return

    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.set_defaults(config_file=CONFIG_FILE)
    args = parser.parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args=(args,))
