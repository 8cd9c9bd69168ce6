"""`d2-tracking run` around detectron2's own tools, unchanged."""

import json
import os
from pathlib import Path

import detectron2
import pytest

from d2_tracking import Run
from d2_tracking.journal.records import Table
from tests.support import tiny
from tests.support.checks import assert_delivered, only_run
from tests.support.jobs import stock_metrics
from tests.support.scripts import aps, events

# Beside the package, in the release as in a checkout.
TOOLS = Path(detectron2.__file__).parent.parent / "tools"
LOSSES = ["total_loss", "loss_cls", "lr"]
TTA = ["TEST.AUG.ENABLED", "True", "TEST.AUG.MIN_SIZES", "(60,)", "TEST.AUG.FLIP", "False"]


def run_tool(start, shapes, tool, ranks, *flags, opts=(), ours=()):
    config = shapes / ("tiny_lazy.py" if "lazy" in tool else "tiny.yaml")
    wrap(start, [*tiny.coco_flags(shapes), *ours], tool, ranks, config, flags, opts)


def wrap(start, ours, tool, ranks, config, flags=(), opts=(), env=None, fresh=False):
    output = ["train.output_dir=out"] if "lazy" in tool else ["OUTPUT_DIR", "out"]
    arguments = [TOOLS / tool, "--num-gpus", ranks, "--config-file", config, *flags, *output, *opts]
    job = (start.script if fresh else start.warm)("-m", "d2_tracking", "run", *ours, *arguments, env=env)
    job.wait().wait_until_gone()
    assert "nothing was recorded" not in job.stderr
    assert "detectron2.tracking WARNING" not in job.output + (start.directory / "out/log.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "ranks", "longer", "checkpoint", "evaluated_at"),
    [
        (
            "train_net.py",
            (2, 1, 2),
            ["SOLVER.MAX_ITER", 60],
            ["MODEL.WEIGHTS", "out/model_0000039.pth"],
            [19, 40, 60],
        ),
        (
            "plain_train_net.py",
            (2, 1, 1),
            ["SOLVER.MAX_ITER", 60],
            ["MODEL.WEIGHTS", "out/model_0000039.pth"],
            [19, 39, 59],
        ),
        (
            "lazyconfig_train_net.py",
            (1, 2, 1),
            ["train.max_iter=60"],
            ["train.init_checkpoint=out/model_0000039.pth"],
            [19, 40, 60],
        ),
    ],
    ids=["train_net", "plain", "lazy"],
)
def test_training_resuming_and_evaluating_make_one_run(
    start, shapes, tensorboard_tracker, tmp_path, tool, ranks, longer, checkpoint, evaluated_at
):
    run_tool(start, shapes, tool, ranks[0])
    before = Run.open(tmp_path / "out").metrics()["bbox/AP"]
    run_tool(start, shapes, tool, ranks[1], "--resume", opts=longer)
    run_tool(start, shapes, tool, ranks[2], "--eval-only", opts=checkpoint)

    run, stock = Run.open(tmp_path / "out"), stock_metrics(tmp_path / "out")
    assert (run.id, run.status) == (only_run(tensorboard_tracker), "completed")
    assert_delivered(tensorboard_tracker, run.id, stock, LOSSES)
    assert_delivered(tensorboard_tracker, run.id, run.metrics(), ["bbox/AP", "bbox/AP-red"])
    scores = dict(run.metrics()["bbox/AP"])
    assert list(scores) == evaluated_at
    assert [name for name in run.metrics() if name.endswith("/AP")] == ["bbox/AP"]
    assert scores[evaluated_at[1]] == before[-1][1]
    assert set(run.datasets) == {"shapes_train", "shapes_val"}
    assert dict(stock.get("bbox/AP", [])).items() <= scores.items()
    assert [row["class"] for row in run.per_class("shapes_val")] == list(tiny.CLASSES)
    assert "Environment info" in tensorboard_tracker.log(run.id)
    assert "training data/instances per class" in tensorboard_tracker.texts(run.id)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("BCCD_DIR"), reason="BCCD_DIR does not name the BCCD data set")
@pytest.mark.parametrize("tool", ["train_net.py", "plain_train_net.py", "lazyconfig_train_net.py"])
def test_bccd_is_trained_resumed_and_evaluated_on_two_ranks_and_reads_back_from_three_trackers(
    start, tmp_path, clearml_tracker, mlflow_tracker, tensorboard_tracker, tool
):
    data, lazy, plain = Path(os.environ["BCCD_DIR"]).resolve(), "lazy" in tool, "plain" in tool
    trackers = [clearml_tracker, mlflow_tracker, tensorboard_tracker]
    project = clearml_tracker.project
    ours = ["--project", project, "--drain-seconds", 200]
    ours += [word for tracker in trackers for word in ("--to", tracker.name)]
    for split in ("train", "val"):
        ours += ["--coco", f"bccd_{split}", data / f"{split}.json", data / "images"]
    config = data / ("tiny_lazy.py" if lazy else "tiny_faster_rcnn.yaml")
    env = clearml_tracker.env | mlflow_tracker.env
    longer = ["train.max_iter=60"] if lazy else ["SOLVER.MAX_ITER", 60]
    file = "out/model_0000039.pth"  # It has been evaluated already, and that must not show twice.
    weights = [f"train.init_checkpoint={file}"] if lazy else ["MODEL.WEIGHTS", file]

    wrap(start, ours, tool, 2, config, env=env, fresh=tool == "train_net.py")
    wrap(start, ours, tool, 2, config, ["--resume"], longer, env)
    wrap(start, ours, tool, 2, config, ["--eval-only"], weights, env)

    (status,) = start.status("out")
    journal, stock = Run.open(tmp_path / "out").metrics(), stock_metrics(tmp_path / "out")
    expected = {name: points for name, points in stock.items() if "loss" in name}
    assert len(expected) == 5 and [at for at, _ in expected["total_loss"]] == [19, 39, 59]
    scores = [name for name in journal if name.startswith("bbox/AP")]
    assert len(scores) == 9 and journal["bbox/AP50"][-1][1] > 0
    for name in scores:
        expected[name] = journal[name] if plain else stock[name]  # The plain loop writes no results.
        assert [at for at, _ in expected[name]] == ([19, 39, 59] if plain else [19, 40, 60])
    for tracker in trackers:
        run = only_run(tracker, project)
        assert (tracker.status(run)[0], status["trackers"][tracker.name]["pending"]) == ("completed", 0)
        assert_delivered(tracker, run, expected, expected)


@pytest.mark.slow
def test_test_time_augmentation_arrives_under_the_same_name_after_training_and_alone(start, shapes, tmp_path):
    run_tool(start, shapes, "train_net.py", 1, opts=TTA, ours=["--no-evaluation-report"])
    run_tool(start, shapes, "train_net.py", 1, "--eval-only", "--resume", opts=TTA)
    run = Run.open(tmp_path / "out")
    evaluated_at = {name: [at for at, _ in points] for name, points in aps(run).items()}
    assert evaluated_at == {"bbox/AP": [19, 40], "bbox_TTA/AP": [40]}
    tables = events(Table, tmp_path / "out")
    reports = {table.name: table.iteration for table in tables if table.name.endswith("/per class")}
    assert reports == {"shapes_val/bbox/per class": 40, "shapes_val/bbox_TTA/per class": 40}


@pytest.mark.slow
def test_a_script_with_its_own_list_of_writers_runs_as_usual(start, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("PERIOD = 10")
    (tmp_path / "code/train.py").write_text(
        """
import json, os, sys, __main__, neighbour
assert "torch" not in sys.modules
os.environ["DETECTRON2_DATASETS"] = "/my/data"
from d2_tracking import TensorBoardWriter
import torch
from detectron2.data import MetadataCatalog
from detectron2.engine import SimpleTrainer, hooks
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter
from tests.support.toy import Line

model = Line(0)
trainer = SimpleTrainer(model, iter(int, 1), torch.optim.SGD(model.parameters(), lr=0.01))
os.makedirs("out", exist_ok=True)
writers = [CommonMetricPrinter(30), JSONWriter("out/metrics.json", window_size=5), TensorboardXWriter("out")]
trainer.register_hooks([hooks.PeriodicWriter(writers, neighbour.PERIOD)])
trainer.train(0, 30)
assert MetadataCatalog.get("coco_2017_val").json_file.startswith("/my/data/")
print(json.dumps([__name__, __file__, __main__.trainer is trainer, sys.argv, sys.path[0]]))
sys.exit(3)
"""
    )
    arguments = ["code/train.py", "--to", "x", "--", "-h"]
    job = start.cli("run", "--name", "mine", "--drain-seconds", "100", *arguments, code=3)
    seen = json.loads(job.stdout.splitlines()[-1])
    assert seen == ["__main__", str(tmp_path / "code/train.py"), True, arguments, str(tmp_path / "code")]
    run = Run.open(tmp_path / "out")
    assert run.metrics()["total_loss"] == stock_metrics(tmp_path / "out")["total_loss"]
    assert (run.status, run.reason) == ("completed", "")  # Its training had ended before the exit.


@pytest.mark.slow
def test_a_wrong_call_is_named_before_anything_starts(start, shapes, tmp_path):
    assert "no script nowhere.py" in start.cli("run", "nowhere.py", code=2).stderr
    assert "comet" in start.cli("run", "--to", "comet", "x.py", code=2).stderr
    wrong = ["--coco", "cells", "missing.json", shapes, TOOLS / "train_net.py"]
    assert "missing.json" in start.cli("run", *wrong, code=2).stderr
    (tmp_path / "train.py").write_text("import detectron2; print('started')")
    job = start.cli(
        "run", "--coco", "coco_2017_val", shapes / "val.json", shapes / "images", "train.py", code=2
    )
    assert "is taken" in job.stderr and not job.stdout
    assert "nothing was recorded" in start.cli("run", "train.py").stderr
