import hashlib
import json
import random
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig
from detectron2.data import (
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data import transforms as T
from detectron2.engine import BestCheckpointer, DefaultTrainer, EvalHook, SimpleTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter

from d2_tracking import Run, ValidationLossHook, track
from d2_tracking.journal.records import Image
from tests.features.reports.scenes import on_ranks, recorded
from tests.support import scripts, tiny, toy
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


def on_cpu(model, **arguments):
    """detectron2 would give DDP the id of a GPU."""
    if comm.get_world_size() == 1:
        return model
    return torch.nn.parallel.DistributedDataParallel(model, **arguments)


def train(shapes, output_dir, overrides, hooks=(), kind=Trainer):
    """Returns all that training leaves behind but for the validation loss, and then that."""
    seed(1)
    output_dir.mkdir(exist_ok=True)
    with mock.patch("detectron2.engine.defaults.create_ddp_model", on_cpu):
        trainer = kind(tiny.config(shapes, output_dir, *SHORT, *overrides))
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
    pictures = [each for each in recorded(tmp_path / "option", (Image,))[1] if each.name != "first batch"]
    assert len(pictures) == ("VIS_PERIOD" in model)
    found = Run.open(tmp_path / "option").metrics()
    assert [at for at, _ in found["validation/total_loss"]] == [at for at, _ in found["bbox/AP"]] == [2, 6]
    parts = [points[-1][1] for name, points in found.items() if name.startswith("validation/loss_")]
    assert found["validation/total_loss"][-1][1] == pytest.approx(sum(parts))
    assert stock_metrics(tmp_path / "hook")["validation/total_loss"] == found["validation/total_loss"]


class Unscored(Trainer):
    """Has an evaluator only for the training set."""

    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        if dataset_name != "shapes_train":
            raise NotImplementedError
        return COCOEvaluator(dataset_name)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_without_an_evaluator_the_option_gives_what_the_hook_does(start, shapes, tmp_path, ranks):
    def job():
        tiny.register(shapes)
        train(shapes, tmp_path / "first", [], kind=Unscored)
        plain, _ = train(shapes, tmp_path / "plain", [], kind=Unscored)
        _, by_hook = train(shapes, tmp_path / "hook", [], [ValidationLossHook(3)], Unscored)
        with track(validation_loss=True):
            tracked, by_option = train(shapes, tmp_path / "option", [], kind=Unscored)
        assert (tracked["weights"], tracked["random"]) == (plain["weights"], plain["random"])
        assert by_option == by_hook

    assert not any("could not" in rank.output for rank in on_ranks(start, tmp_path, ranks, job))
    assert [at for at, _ in Run.open(tmp_path / "option").metrics()["validation/total_loss"]] == [2, 6]


def test_a_test_set_without_an_evaluator_gets_its_loss_beside_one_that_has(start, shapes, tmp_path):
    def job(gate):
        tiny.register(shapes)
        with track(validation_loss=True, evaluation_report=False):
            train(shapes, tmp_path / "out", ["DATASETS.TEST", ["shapes_val", "shapes_train"]], kind=Unscored)

    assert "could not" not in start.function(job).wait().output
    series = Run.open(tmp_path / "out").metrics().items()
    found = {name: [at for at, _ in points] for name, points in series if name.endswith("/total_loss")}
    assert found == {f"validation/shapes_{split}/total_loss": [2, 6] for split in ("val", "train")}


def test_a_lazy_config_without_an_evaluator_can_stop_early_by_its_loss(start, shapes, tmp_path):
    def job(gate):
        from detectron2.config import instantiate
        from detectron2.engine import default_setup

        tiny.register(shapes)
        with track(validation_loss=True, patience=2, monitor="validation/total_loss"):
            cfg = LazyConfig.load(f"{shapes}/tiny_lazy.py")
            cfg.train.output_dir = str(tmp_path / "out")
            default_setup(cfg, None)
            model = instantiate(cfg.model)
            trainer = SimpleTrainer(
                model, instantiate(cfg.dataloader.train), torch.optim.SGD(model.parameters(), 0)
            )
            trainer.register_hooks([EvalHook(2, lambda: None)])
            trainer.train(0, 20)

    assert "could not" not in start.function(job).wait().output
    assert [at for at, _ in Run.open(tmp_path / "out").metrics()["validation/total_loss"]] == [1, 3, 5]


def test_a_rank_that_evaluates_alone_is_not_left_waiting(start, shapes, tmp_path):
    class Alone(Trainer):
        @classmethod
        def test(cls, cfg, model):
            if comm.is_main_process():
                records = get_detection_dataset_dicts("shapes_val")
                sampler = torch.utils.data.SequentialSampler(records)
                loader = build_detection_test_loader(
                    records, mapper=DatasetMapper(cfg, False), sampler=sampler
                )
                return inference_on_dataset(
                    model.module, loader, COCOEvaluator("shapes_val", distributed=False)
                )

    def job():
        tiny.register(shapes)
        with track(validation_loss=True, evaluation_report=False):
            train(shapes, tmp_path / "out", [], kind=Alone)

    main, _ = on_ranks(start, tmp_path, 2, job)
    assert "could not" not in main.output
    assert [at for at, _ in Run.open(tmp_path / "out").metrics()["validation/total_loss"]] == [2, 6]


def test_a_training_that_can_have_no_loss_says_why_once(in_process, caplog):
    with track(validation_loss=True):
        scripts.Trainer(scripts.config("no_test_set", "DATASETS.TEST", ())).train()
        trainer = scripts.Trainer(scripts.config("no_hook"))
        trainer._hooks = [hook for hook in trainer._hooks if not isinstance(hook, EvalHook)]
        trainer.train()
    assert caplog.text.count("no config names a test set; set DATASETS.TEST") == 1
    assert caplog.text.count("has no EvalHook and never evaluated") == 1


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


@pytest.mark.slow
def test_the_option_covers_lazy_configs_and_plain_loops_and_yields_to_a_hook(start, shapes, tmp_path):
    def job(gate):
        from detectron2.config import instantiate
        from detectron2.engine import default_setup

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
