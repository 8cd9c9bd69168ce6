import hashlib
import json
import random

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.engine import BestCheckpointer, DefaultTrainer, SimpleTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter

from d2_tracking import Run, ValidationLossHook, track
from d2_tracking.journal.records import Image
from tests.features.reports.scenes import on_ranks, recorded
from tests.support import tiny, toy
from tests.support.isolation import seed
from tests.support.jobs import stock_metrics

SHORT = ["SOLVER.MAX_ITER", 6, "TEST.EVAL_PERIOD", 3]
BATCH_NORM = ["MODEL.RESNETS.NORM", "BN"]
RETINANET = [
    *("MODEL.META_ARCHITECTURE", "RetinaNet", "MODEL.RETINANET.IN_FEATURES", ["res2"]),
    *("MODEL.RETINANET.NUM_CLASSES", 3, "MODEL.RETINANET.NUM_CONVS", 1, "MODEL.RETINANET.NORM", "BN"),
]


class Trainer(DefaultTrainer):
    def build_writers(self):
        return [JSONWriter(f"{self.cfg.OUTPUT_DIR}/metrics.json")]

    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name)


def train(shapes, output_dir, overrides, hooks=()):
    """Returns all that training leaves behind but for the validation loss, and then that."""
    seed(1)
    output_dir.mkdir(exist_ok=True)
    trainer = Trainer(tiny.config(shapes, output_dir, *SHORT, *overrides))
    trainer.register_hooks(list(hooks))
    trainer.train()
    series = {name: history.values() for name, history in trainer.storage.histories().items()}
    traces = {
        "weights": {name: value.tolist() for name, value in trainer.model.state_dict().items()},
        "random": [random.random(), np.random.rand(), torch.rand(1).item()],
        "series": {n: v for n, v in series.items() if "time" not in n and not n.startswith("validation/")},
        "images": len(trainer.storage._vis_data),
    }
    traces = {key: hashlib.sha256(json.dumps(trace).encode()).hexdigest() for key, trace in traces.items()}
    return traces, {name: v for name, v in series.items() if name.startswith("validation/")}


@pytest.mark.parametrize("model", [[*BATCH_NORM, "VIS_PERIOD", 6], RETINANET], ids=["rcnn", "retinanet"])
@pytest.mark.slow
def test_training_is_bit_identical_with_the_hook_or_the_option(start, shapes, tmp_path, model):
    def job(gate):
        tiny.register(shapes)
        train(shapes, tmp_path / "first", model)  # A process's first training differs in the last bit.
        plain, _ = train(shapes, tmp_path / "plain", model)
        hooked, by_hook = train(shapes, tmp_path / "hook", model, [ValidationLossHook(3)])
        with track(validation_loss=True, evaluation_report=False):
            tracked, by_option = train(shapes, tmp_path / "option", model)
        assert hooked == plain
        assert tracked | {"images": plain["images"]} == plain  # `track` takes images out of the storage.
        assert by_option == by_hook

    assert "could not" not in start.function(job).wait().output
    assert len(recorded(tmp_path / "option", (Image,))[1]) == ("VIS_PERIOD" in model)
    found = Run.open(tmp_path / "option").metrics()
    assert [at for at, _ in found["validation/total_loss"]] == [at for at, _ in found["bbox/AP"]] == [2, 6]
    parts = [points[-1][1] for name, points in found.items() if name.startswith("validation/loss_")]
    assert found["validation/total_loss"][-1][1] == pytest.approx(sum(parts))
    assert stock_metrics(tmp_path / "hook")["validation/total_loss"] == found["validation/total_loss"]


class Reducing(torch.nn.Module):
    """Normalises by the objects of all ranks, as DETR does."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        objects = torch.tensor(float(sum(len(each["instances"]) for each in batch)))
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(objects)
        return {name: loss / objects for name, loss in self.model(batch).items()}


def validate(hook, model, cfg=None):
    trainer = SimpleTrainer(model, [], None)
    trainer.cfg = cfg
    trainer.register_hooks([hook])
    trainer.train(0, 0)
    return {name: value for name, (value, _) in trainer.storage.latest().items()}


def test_uneven_and_empty_shards_give_the_value_of_one_rank(start, shapes, tmp_path):
    def job():
        from detectron2.data import DatasetCatalog

        tiny.register(shapes)
        DatasetCatalog.register("single", lambda: DatasetCatalog.get("shapes_val")[:1])
        cfg = tiny.config(shapes, tmp_path, *BATCH_NORM, "DATASETS.TEST", ["shapes_val", "single"])
        seed(1)
        model = Reducing(Trainer.build_model(cfg))
        ranks = comm.get_world_size()
        if ranks > 1:
            model = torch.nn.parallel.DistributedDataParallel(model)
        seed(comm.get_rank())
        found = {"default": validate(ValidationLossHook(0), model, cfg)}
        mapper = DatasetMapper(cfg, True, augmentations=[T.RandomFlip(), T.RandomBrightness(0.5, 1.5)])
        loader = build_detection_test_loader(
            DatasetCatalog.get("shapes_val"), mapper=mapper, num_workers=ranks - 1
        )
        loader.multiprocessing_context = "fork" if ranks > 1 else None
        found["augmented"] = validate(ValidationLossHook(0, loader, model), torch.nn.Identity())
        (tmp_path / f"{comm.get_rank()} of {ranks}").write_text(json.dumps(found))

    for count in (1, 2):
        on_ranks(start, tmp_path, count, job)
    one, *two = (json.loads((tmp_path / name).read_text()) for name in ("0 of 1", "0 of 2", "1 of 2"))
    assert two == [one, one]
    totals = [one["default"][f"validation/{name}/total_loss"] for name in ("shapes_val", "single")]
    assert len({*totals, one["augmented"]["validation/total_loss"]}) == 3


def test_the_value_is_the_mean_of_the_images_losses():
    class Echo(torch.nn.Module):
        def forward(self, batch):
            return {"loss_a": torch.tensor(batch[0]["value"]), "loss_b": torch.tensor(1.0)}

    batches = [[{"value": 1.0}, {"value": 2.0}], [{"value": 6.0}]]
    found = validate(ValidationLossHook(0, batches), Echo())
    assert found == {"validation/loss_a": 3, "validation/loss_b": 1, "validation/total_loss": 4}


def test_a_failure_on_one_rank_is_one_warning_and_no_deadlock(start, shapes, tmp_path):
    def job():
        tiny.register(shapes)
        cfg = tiny.config(shapes, tmp_path)
        mapper = DatasetMapper(cfg, is_train=comm.get_rank() == 0)
        loader, model = (
            build_detection_test_loader(cfg, "shapes_val", mapper=mapper),
            Trainer.build_model(cfg),
        )
        assert [validate(ValidationLossHook(0, loader), model) for _ in range(2)] == [{}, {}]

    assert on_ranks(start, tmp_path, 2, job)[0].output.count("a mapper with is_train=True") == 1


def test_the_option_covers_lazy_configs_and_plain_loops_and_yields_to_a_hook(start, shapes, tmp_path):
    def job(gate):
        from detectron2.config import instantiate
        from detectron2.engine import default_setup
        from detectron2.evaluation import inference_on_dataset

        tiny.register(shapes)
        with track(validation_loss=True, evaluation_report=False):
            train(shapes, tmp_path / "hook", [], [ValidationLossHook(4)])
        with track(validation_loss=True, evaluation_report=False):
            cfg = LazyConfig.load(f"{shapes}/tiny_lazy.py")
            cfg.train.output_dir = str(tmp_path / "lazy")
            default_setup(cfg, None)
            parts = (instantiate(part) for part in (cfg.model, cfg.dataloader.test, cfg.dataloader.evaluator))
            inference_on_dataset(*parts)
        with track(validation_loss=True, evaluation_report=False):
            cfg = tiny.config(shapes, tmp_path / "plain", "DATASETS.TEST", ["shapes_val", "shapes_train"])
            default_setup(cfg, None)
            model, writer = Trainer.build_model(cfg), JSONWriter(f"{cfg.OUTPUT_DIR}/metrics.json")
            with EventStorage() as storage:
                for storage.iter in range(2):
                    storage.put_scalar("total_loss", 1)
                Trainer.test(cfg, model)
                writer.write()

    assert "could not" not in start.function(job).wait().output

    def iterations(name):
        series = Run.open(tmp_path / name).metrics().items()
        return {key: [at for at, _ in points] for key, points in series if key.endswith("/total_loss")}

    assert iterations("hook") == {"validation/total_loss": [3, 6]}
    assert iterations("lazy") == {"validation/total_loss": [0]}
    assert iterations("plain") == {f"validation/shapes_{split}/total_loss": [1] for split in ("val", "train")}


def test_wrong_arguments_are_errors_before_training():
    with pytest.raises(ValueError, match="period"):
        ValidationLossHook(-1)
    with pytest.raises(ValueError, match="never ends"):
        ValidationLossHook(1, build_detection_train_loader([{}], mapper=None, total_batch_size=1))
    with pytest.raises(ValueError, match="Give ValidationLossHook a data_loader"):
        validate(ValidationLossHook(1), torch.nn.Identity())
    with pytest.raises(TypeError, match="not a data set's name"):
        ValidationLossHook(1, "shapes_val")
    trainer = SimpleTrainer(torch.nn.Identity(), [], None)
    trainer.register_hooks([ValidationLossHook(1, []), ValidationLossHook(1, [])])
    with pytest.raises(ValueError, match="overwrite each other"):
        trainer.train(0, 1)


def test_an_earlier_best_checkpointer_judges_the_loss_of_the_same_iteration(tmp_path):
    model = toy.Line(0)
    trainer = SimpleTrainer(model, iter(int, 1), torch.optim.SGD(model.parameters(), lr=0.01))
    best = BestCheckpointer(2, DetectionCheckpointer(model, str(tmp_path)), "validation/total_loss", "min")
    trainer.register_hooks([best, ValidationLossHook(2, [[{}]])])
    trainer.train(0, 6)
    assert (best.best_metric, best.best_iter) == trainer.storage.latest()["validation/total_loss"]
