"""`track` inside one process."""

import inspect
import logging
import signal
import threading

import numpy as np
import pytest
from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer, TrainerBase, default_setup, default_writers, hooks, launch
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.utils.events import EventStorage, JSONWriter
from fvcore.common.checkpoint import Checkpointer

import d2_tracking
from d2_tracking import Run
from tests.support import tiny, toy
from tests.support.checks import assert_delivered, find, only_run
from tests.support.jobs import stock_metrics
from tests.support.waiting import wait_for


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)


def state_of_the_process():
    return (
        [dict(vars(cls)) for cls in (EventStorage, JSONWriter, TrainerBase, Checkpointer)],
        [(f.__code__, dict(vars(f))) for f in (launch, default_setup, inference_on_dataset)],
        [
            signal.getsignal(number)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
        ],
        [type(handler) for handler in logging.getLogger("fvcore").handlers],
    )


def test_it_is_lazy_and_leaves_no_trace(start, tmp_path):
    def main(gate):
        before, signature = state_of_the_process(), inspect.signature(inference_on_dataset)
        with d2_tracking.track() as run:
            assert inspect.signature(inference_on_dataset) == signature
            trainer = toy.ToyTrainer("out")
            assert (run.id, run.status, run.metrics(), run.urls) == (None, None, {}, {})
            assert not (tmp_path / "out/tracking").exists()
            own_hooks = list(trainer._hooks)
            trainer.fit()
            assert run.status == "completed" and trainer._hooks == own_hooks
        assert run.status == "completed" and run.metrics()["bbox/AP"] == [(19, 4.75), (40, 10)]
        assert state_of_the_process() == before
        wait_for(
            lambda: not [t for t in threading.enumerate() if "d2_tracking" in t.name], "our threads to end"
        )
        toy.ToyTrainer("untracked").fit()

    start.function(main).wait()
    assert not (tmp_path / "untracked/tracking").exists()


def test_writers_of_ours_and_inner_blocks_report_nothing_twice(
    start, clearml_tracker, tensorboard_tracker, tmp_path
):
    project = clearml_tracker.project

    def main(gate):
        trainer = toy.ToyTrainer("out", ["ClearMLWriter"], project=project)
        with d2_tracking.track(to="clearml", name="outer"), d2_tracking.track(tags=["inner"]):
            trainer.fit()

    start.function(main, clearml_tracker.env).wait()
    for tracker in (clearml_tracker, tensorboard_tracker):
        assert_delivered(tracker, only_run(tracker), stock_metrics(tmp_path / "out"))
    assert clearml_tracker.task(only_run(clearml_tracker))["name"] == "outer"


def test_a_sweep_makes_a_run_for_each_training_and_a_later_exception_fails_none(start, tmp_path):
    def main(gate):
        with pytest.raises(KeyError), d2_tracking.track() as run:
            for directory in ("a", "a", "b"):
                toy.ToyTrainer(directory).fit()
            raise KeyError("after training")
        assert (run.id, run.status) == (Run.open("b").id, "completed")

    start.function(main).wait()
    runs = start.status("a") + start.status("b")
    assert [run["status"] for run in runs] == ["completed"] * 3
    assert [run["trackers"]["tensorboard"]["pending"] for run in runs] == [0, 0, 0]


@pytest.mark.parametrize("rank", [0, 1])
def test_buffers_stay_bounded_in_a_trainer_with_no_writers(start, tensorboard_tracker, tmp_path, rank):
    def main(gate):
        sizes = []

        def put(trainer):
            trainer.storage.put_image("image", np.zeros((3, 2, 2), np.uint8))
            sizes.append(len(trainer.storage._vis_data))

        trainer = toy.ToyTrainer("out", max_iter=200, each_step=put)
        trainer._hooks = [hook for hook in trainer._hooks if not isinstance(hook, hooks.PeriodicWriter)]
        with d2_tracking.track():
            trainer.fit()
        assert max(sizes) == (1 if rank else 20)

    start.function(main, {"RANK": rank}).wait()
    if not rank:
        assert [at for at, _ in tensorboard_tracker.images(only_run(tensorboard_tracker))["image"]] == [
            *range(200)
        ]


def test_every_evaluation_is_recorded_once_with_data_sets_told_apart(
    start, shapes, tensorboard_tracker, tmp_path
):
    def main(gate):
        tiny.register(shapes)
        cfg = tiny.config(shapes, "out", "DATASETS.TEST", ("shapes_val", "shapes_train"))
        with d2_tracking.track(evaluation_report=False):
            trainer = Trainer(cfg)
            silent = hooks.CallbackHook(after_step=lambda t: t.iter == 9 and trainer.test(cfg, trainer.model))
            trainer.register_hooks([silent])
            trainer.train()
            trainer.test(cfg, trainer.model)

    start.function(main).wait()
    run = Run.open(tmp_path / "out")
    metrics, stock = run.metrics(), stock_metrics(tmp_path / "out")
    assert {name for name in metrics if name.endswith("/AP")} == {
        "shapes_val/bbox/AP",
        "shapes_train/bbox/AP",
    }
    found = tensorboard_tracker.scalars(run.id)
    for name in ("shapes_val/bbox/AP50", "shapes_train/bbox/AP50"):
        assert [at for at, _ in found[name]] == [9, 19, 40]
        assert metrics[name][1:] == stock[name]

    texts = tensorboard_tracker.texts(run.id)
    assert "| SOLVER.MAX_ITER | 40000 | 40 |" in texts["config/changes from defaults"][0]
    counts = texts["training data/instances per class"][0].splitlines()[2:]
    assert [row.split("|")[1].strip() for row in counts] == list(tiny.CLASSES)
    assert sum(int(row.split("|")[2]) for row in counts) == 3 * tiny.SPLITS["train"]
    assert find(found, "parameters")[0][1] > 10_000
    assert metrics["throughput/images_per_second"] == [(at, 2 / seconds) for at, seconds in stock["time"]]
    scored = [(at, ap) for at, ap in metrics["shapes_val/bbox/AP"] if not np.isnan(ap)]
    best = max(scored, key=lambda point: point[1])
    assert found["summary/shapes_val/bbox/AP_best_iteration"][-1][1] == best[0]


@pytest.mark.parametrize("writers", ["none", "elsewhere"])
@pytest.mark.parametrize("steps", [True, False])
def test_a_plain_loop_is_recorded_in_the_configs_directory_whatever_its_writers(
    start, tmp_path, writers, steps
):
    def main(gate):
        cfg = get_cfg()
        cfg.OUTPUT_DIR = "~/out"  # Which detectron2 takes literally.
        with d2_tracking.track():
            default_setup(cfg, None)
            with EventStorage() as storage:  # As for counting operations.
                storage.put_scalar("rpn/num_pos_anchors", 1)
                storage.step()
            stock = default_writers("logs")[1] if writers == "elsewhere" else None
            with EventStorage() as storage:
                for iteration in range(50):
                    storage.iter = iteration
                    storage.put_scalar("total_loss", iteration, smoothing_hint=False)
                    if stock and iteration in (19, 39, 49):
                        stock.write()
                    if steps:
                        storage.step()

    (tmp_path / "logs").mkdir()
    start.function(main, {"HOME": tmp_path / "home"}).wait()
    assert [path.parent for path in tmp_path.glob("**/tracking/*")] == [tmp_path / "~/out/tracking"]
    assert Run.open(tmp_path / "~/out").metrics()["total_loss"] == [(19, 19), (39, 39), (49, 49)]
