#!/usr/bin/env python
"""Train a small Faster R-CNN on two ranks, and track it in TensorBoard and, if it is set up, ClearML."""

import os
import shlex
import sys
from pathlib import Path

import shapes
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.file_io import PathManager

from d2_tracking import ClearMLWriter, Run, TensorBoardWriter, TrackingEvaluator, ValidationLossHook, launch

PathManager.set_logging(False)  # Some releases of iopath print a traceback from their telemetry.

# ClearML is set up by `clearml-init`, which writes ~/clearml.conf, or by its variables.
CLEARML_VARIABLES = ("CLEARML_API_ACCESS_KEY", "CLEARML_CONFIG_FILE", "CLEARML_OFFLINE_MODE")
HAS_CLEARML = os.path.exists(os.path.expanduser("~/clearml.conf")) or any(map(os.getenv, CLEARML_VARIABLES))
WRITERS = [TensorBoardWriter, ClearMLWriter] if HAS_CLEARML else [TensorBoardWriter]


class Trainer(DefaultTrainer):
    def build_writers(self):
        return super().build_writers() + [writer(self, project="Quickstart") for writer in WRITERS]

    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return [
            COCOEvaluator(dataset_name, output_dir=os.path.join(cfg.OUTPUT_DIR, "inference", dataset_name)),
            TrackingEvaluator(dataset_name, source=cfg),  # Per-class table, curves, confusions, pictures.
        ]


def main(cfg, datasets, args):
    """Runs on every rank."""
    for name, (json_file, image_root) in datasets.items():
        register_coco_instances(name, {}, json_file, image_root)
    DatasetCatalog.get(cfg.DATASETS.TRAIN[0])  # Loading a data set fills in its classes.
    classes = MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).thing_classes
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = len(classes)
    cfg.freeze()
    default_setup(cfg, args)

    if args.eval_only:
        model = Trainer.build_model(cfg)
        DetectionCheckpointer(model, cfg.OUTPUT_DIR).resume_or_load(cfg.MODEL.WEIGHTS, resume=args.resume)
        Trainer.test(cfg, model)
        return

    trainer = Trainer(cfg)
    if cfg.DATASETS.TEST:
        trainer.register_hooks([ValidationLossHook(cfg.TEST.EVAL_PERIOD)])
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


def parse_arguments():
    parser = default_argument_parser(epilog="With no arguments, it generates a data set and trains on that.")
    parser.add_argument("--train", nargs=2, metavar=("JSON", "IMAGES"), help="a COCO-format training set")
    parser.add_argument("--val", nargs=2, metavar=("JSON", "IMAGES"), help="a COCO-format validation set")
    parser.set_defaults(config_file=str(Path(__file__).with_name("config.yaml")))
    parser.set_defaults(
        num_gpus=1 if torch.cuda.device_count() == 1 else 2
    )  # Without GPUs, ranks on the CPU.
    args = parser.parse_args()
    for path in [args.config_file, *(args.train or ()), *(args.val or ())]:
        if "://" not in path and not os.path.exists(path):
            parser.error(f"{path} does not exist")
    return args


def configure(args):
    """The config, and the data sets that each rank has to register."""
    cfg = get_cfg()
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)

    datasets = {name: paths for name, paths in (("train", args.train), ("val", args.val)) if paths}
    if not args.train and not cfg.DATASETS.TRAIN:
        if args.val:
            sys.exit("--val needs --train, which also gives the model its classes.")
        folder = os.path.join(cfg.OUTPUT_DIR, "shapes")
        shapes.generate(folder)
        datasets = {name: (f"{folder}/{name}.json", f"{folder}/images") for name in shapes.SPLITS}
    if "train" in datasets:
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("train",), ()
    if "val" in datasets:
        cfg.DATASETS.TEST = ("val",)
    return cfg, datasets


def show(run):
    """Add to the lines that end the log."""
    urls = run.urls
    if "tensorboard" in urls:
        tensorboard = Path(sys.executable).with_name("tensorboard")
        command = [
            str(tensorboard) if tensorboard.exists() else "tensorboard",
            "--logdir",
            urls["tensorboard"],
        ]
        print(f"\nSee it with: {shlex.join(command)}")
    if not HAS_CLEARML:
        print("To report to ClearML as well, run `clearml-init` and train again.")


if __name__ == "__main__":
    args = parse_arguments()
    cfg, datasets = configure(args)
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (cfg, datasets, args))
    if args.machine_rank == 0 and os.getenv("RANK", "0") == "0":
        try:
            show(Run.open(cfg.OUTPUT_DIR))
        except FileNotFoundError:  # Tracking was switched off, or its journal moved.
            print(f"\nNo run was recorded in {cfg.OUTPUT_DIR}.")
