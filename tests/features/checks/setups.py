"""Real detectors that train for two steps on generated shapes, with one thing changed at a time."""

import json
import os

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from detectron2.structures import BoxMode
from detectron2.utils.events import JSONWriter

from d2_tracking import track
from tests.support import tiny

NAMES = list(tiny.CLASSES)
RETINANET = (
    *("MODEL.META_ARCHITECTURE", "RetinaNet", "MODEL.RETINANET.IN_FEATURES", ["res2"]),
    *("MODEL.RETINANET.NUM_CONVS", 1, "MODEL.RETINANET.NUM_CLASSES", 3),
)


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, output_dir=f"{cfg.OUTPUT_DIR}/inference")

    def build_writers(self):
        return [JSONWriter(f"{self.cfg.OUTPUT_DIR}/metrics.json")]


def with_mapper(change):
    """Returns a trainer whose own mapper hands each sample's `Instances` to `change`."""

    class Mapping(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            stock = DatasetMapper(cfg, True)

            def mapper(record):
                sample = stock(record)
                change(sample["instances"])
                return sample

            return build_detection_train_loader(cfg, mapper=mapper)

    return Mapping


class Setups:
    """Registers `shapes_train` and `shapes_val` as plain records, which a test may register anew."""

    def __init__(self, shapes):
        self.shapes = shapes
        self.registered = set()
        for split in tiny.SPLITS:
            self.register(f"shapes_{split}", self.records(split))

    def records(self, split, relabel=lambda class_id: class_id):
        content = json.loads((self.shapes / f"{split}.json").read_text())
        records = {}
        for image in content["images"]:
            file = str(self.shapes / "images" / image["file_name"])
            records[image["id"]] = {"file_name": file, "image_id": image["id"], "width": 80, "height": 60}
        for each in content["annotations"]:
            label = {"bbox": each["bbox"], "bbox_mode": BoxMode.XYWH_ABS}
            label["category_id"] = relabel(each["category_id"] - 1)
            records[each["image_id"]].setdefault("annotations", []).append(label)
        return list(records.values())

    def register(self, name, records, classes=NAMES, **metadata):
        self.remove(name)
        self.registered.add(name)
        DatasetCatalog.register(name, records if callable(records) else lambda: records)
        MetadataCatalog.get(name).set(**metadata)
        if classes:
            MetadataCatalog.get(name).thing_classes = list(classes)

    def remove(self, name):
        DatasetCatalog.pop(name, None)
        MetadataCatalog.pop(name, None)

    def config(self, *opts):
        cfg = tiny.config(self.shapes, "out", "SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 0, *opts)
        os.makedirs(cfg.OUTPUT_DIR, exist_ok=True)
        return cfg

    def train(self, *opts, trainer=Trainer, resume=False, **options):
        """Returns the run. With `resume=None`, the script forgets to load any weights."""
        with track(**options) as run:
            training = trainer(self.config(*opts))
            if resume is not None:
                training.resume_or_load(resume=resume)
            training.train()
        return run

    def evaluate(self, *opts, prepare=None, **options):
        """Evaluates on the config's test set. `prepare(model)` takes the place of loading MODEL.WEIGHTS."""
        cfg = self.config(*opts)
        (name,) = cfg.DATASETS.TEST
        with track(**options) as run:
            model = build_model(cfg)
            if prepare:
                prepare(model)
            else:
                DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
            inference_on_dataset(
                model, build_detection_test_loader(cfg, name), Trainer.build_evaluator(cfg, name)
            )
        return run


def mistakes(run):
    return [each["text"] for each in run.findings if each["kind"] == "setup"]


def facts(run):
    return {row["about"]: row["fact"] for row in run.table("config/set-up")}
