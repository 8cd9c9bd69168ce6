"""The pieces of which people's scripts are made, around a model of two weights."""

import os

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage, JSONWriter
from fvcore.common.checkpoint import PeriodicCheckpointer

from d2_tracking import Run
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs


class Net(torch.nn.Linear):
    """No two are alike, and every step changes it."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, batch):
        return {"loss": (self.weight.sum() - 5) ** 2 + self.bias.sum() ** 2} if self.training else [{}]


class Score(DatasetEvaluator):
    def __init__(self, value, dataset=None):
        self.value, self.dataset_name = value, dataset

    def evaluate(self):
        if isinstance(self.value, BaseException):
            raise self.value
        return {"bbox": {"AP": self.value, "AP50": 2 * self.value}}


def evaluate(model, value, dataset="val", cfg=None, labels=None):
    """`value` is the AP, or an error to raise. As in detectron2's tools, `cfg` shows in the calling frame."""
    return inference_on_dataset(model, labelled_loader(labels), Score(value, dataset))


def labelled_loader(labels):
    """A test loader of one image. Each number gives other labels, and None gives unknown ones."""
    if labels is None:
        return [[{}]]
    box = {"bbox": [0, 0, 10 + labels, 10], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    record = {"file_name": "a.png", "image_id": 1, "width": 99, "height": 99, "annotations": [box]}
    return build_detection_test_loader([record], mapper=dict)


def config(directory="out", *opts):
    cfg = get_cfg()
    cfg.merge_from_list(["OUTPUT_DIR", directory, "MODEL.DEVICE", "cpu", "DATASETS.TEST", ("val",)])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 40, "SOLVER.STEPS", (), "SOLVER.WARMUP_ITERS", 0])
    cfg.merge_from_list(["SOLVER.CHECKPOINT_PERIOD", 20, "TEST.EVAL_PERIOD", 20, "INPUT.MIN_SIZE_TEST", 60])
    cfg.merge_from_list(list(opts))
    os.makedirs(directory, exist_ok=True)
    return cfg


class Trainer(DefaultTrainer):
    """Its AP is the config's test size. `each_step` is called with the iteration."""

    build_model = classmethod(lambda cls, cfg: Net())
    build_train_loader = classmethod(lambda cls, cfg: iter(lambda: [{}], None))
    build_test_loader = classmethod(lambda cls, cfg, name: [[{}]])
    build_evaluator = classmethod(lambda cls, cfg, name: Score(float(cfg.INPUT.MIN_SIZE_TEST), name))

    def __init__(self, cfg, each_step=lambda iteration: None):
        super().__init__(cfg)
        self.each_step = each_step

    def build_writers(self):
        return [JSONWriter(f"{self.cfg.OUTPUT_DIR}/metrics.json")]

    def run_step(self):
        super().run_step()
        self.each_step(self.iter)

    def fit(self, resume=False):
        self.resume_or_load(resume)
        self.train()
        return self.model


def plain_loop(directory="out", model=None, start=0, stop=40, each_step=None, saves=True, writers=None):
    """Trains as `plain_train_net.py` does, and returns the model. `each_step` is given the storage."""
    model = Net() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    os.makedirs(directory, exist_ok=True)
    writers = [JSONWriter(f"{directory}/metrics.json")] if writers is None else writers
    saver = saves and PeriodicCheckpointer(
        DetectionCheckpointer(model, directory, optimizer=optimizer), 20, stop
    )
    with EventStorage(start) as storage:
        for storage.iter in range(start, stop):
            optimizer.zero_grad()
            (loss := model(None)["loss"]).backward()
            optimizer.step()
            storage.put_scalar("total_loss", loss.item())
            if each_step:
                each_step(storage)
            for writer in writers if storage.iter % 20 == 19 else ():
                writer.write()
            if saver:
                saver.step(storage.iter)
    return model


def raising(at, error):
    """Returns an `each_step` for either kind of training."""

    def each_step(now):
        if getattr(now, "iter", now) == at:
            raise error

    return each_step


def loaded(file):
    DetectionCheckpointer(model := Net()).load(str(file))
    return model


def runs(directory="out"):
    return [Run.open(directory, folder.id) for folder in find_runs(directory)]


def aps(run):
    return {name: points for name, points in run.metrics().items() if name.endswith("/AP")}


def iterations(run, name="total_loss"):
    return [at for at, _ in run.metrics()[name]]


def events(kind, directory="out"):
    """Those of the latest run."""
    return list(find_runs(directory)[-1].events(kind))


def environment(directory="out"):
    """That of the latest run's latest attempt."""
    segments = find_runs(directory)[-1].segments()
    found = [each for segment in segments for each in segment.records(records.Origin.kind)]
    return found[-1].environment


def legend(directory="out"):
    """The rows of the table `evaluations`, as trackers show it."""
    tables = [table for table in events(records.Table, directory) if table.name == "evaluations"]
    shown = max(reversed(tables), key=lambda table: table.iteration)
    return [dict(zip(shown.columns, row, strict=True)) for row in shown.rows]
