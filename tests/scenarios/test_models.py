"""The best and the final model reach ClearML whole, and its last values stay those of the last iteration."""

import json
import os
import re
from pathlib import Path

import pytest

from d2_tracking import Run, track
from tests.scenarios.test_tools import TOOLS
from tests.support import detector, scored, scripts
from tests.support.checks import assert_delivered, assert_has_final_and_best_model, only_run
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow

WITH_WRITER = """
import sys
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator
from d2_tracking import launch

{snippet}
    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR)


def main(data, *opts):
    for split in ("train", "val"):
        register_coco_instances(f"bccd_{{split}}", {{}}, f"{{data}}/{{split}}.json", f"{{data}}/images")
    cfg = get_cfg()
    cfg.merge_from_file(f"{{data}}/tiny_faster_rcnn.yaml")
    cfg.merge_from_list(list(opts))
    default_setup(cfg, None)
    Trainer(cfg).train()


if __name__ == "__main__":
    launch(main, 2, args=sys.argv[1:])
"""


@pytest.mark.skipif("BCCD_DIR" not in os.environ, reason="BCCD_DIR is not set")
@pytest.mark.parametrize("how", ["writer", "run"])
def test_bccd_on_two_ranks_leaves_its_losses_and_its_best_and_final_model(
    clearml_tracker, start, tmp_path, how
):
    tracker, data, out = clearml_tracker, Path(os.environ["BCCD_DIR"]), tmp_path / "out"
    opts = ["OUTPUT_DIR", out, "SOLVER.MAX_ITER", 60, "SOLVER.STEPS", "()", "DATALOADER.NUM_WORKERS", 0]
    opts += ["TEST.EVAL_PERIOD", 20, "SOLVER.CHECKPOINT_PERIOD", 20]
    if how == "writer":
        snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
        (tmp_path / "train.py").write_text(WITH_WRITER.format(snippet=snippet[1]))
        command = ["train.py", data]
    else:
        command = ["-m", "d2_tracking", "run", "--to", "clearml", "--project", "cells"]
        for split in ("train", "val"):
            command += ["--coco", f"bccd_{split}", data / f"{split}.json", data / "images"]
        command += [TOOLS / "train_net.py", "--num-gpus", 2, "--config-file", data / "tiny_faster_rcnn.yaml"]
    start.warm(*command, *opts, env=tracker.env).wait()

    task = only_run(tracker, "cells")
    rows = [json.loads(line) for line in (out / "metrics.json").read_text().splitlines()]
    losses = [name for name in rows[0] if "loss" in name]
    written = {name: [(row["iteration"], row[name]) for row in rows if name in row] for name in losses}
    assert_delivered(tracker, task, written, losses)
    assert_has_final_and_best_model(tracker, task, out, Run.open(out).metrics()["bbox/AP"], max_iteration=60)
    assert tracker.status(task)[0] == "completed"


def test_the_last_value_stays_the_last_iterations_after_an_older_checkpoint_is_evaluated(
    clearml_tracker, start
):
    tracker, project = clearml_tracker, clearml_tracker.project

    def job(gate):
        with track("clearml", project=project):
            scripts.Trainer(scripts.config("out", "TEST.EVAL_PERIOD", 0)).fit()
            scripts.evaluate(scripts.loaded("out/model_0000019.pth"), 7)

    start.function(job, tracker.env).wait()
    task = only_run(tracker)
    last = [each for group in tracker.task(task)["last_metrics"].values() for each in group.values()]
    assert tracker.scalars(task)["bbox/AP"] == [(19, 7), (40, 60)]
    assert [each["value"] for each in last if (each["metric"], each["variant"]) == ("bbox", "AP")] == [60]


def test_a_best_model_that_was_set_aside_reaches_its_own_task_with_a_later_sync(
    clearml_tracker, start, tmp_path
):
    tracker, project = clearml_tracker, clearml_tracker.project

    def offline(gate):
        for scores in ([60, 50], [1, 2]):
            with track("clearml", project=project, save_best=True):
                scored.Trainer(scores).fit()

    start.function(offline, {"CLEARML_OFFLINE_MODE": "1"}).wait()
    start.cli("sync", tmp_path / "out", env=tracker.env)
    files = [*(tmp_path / "out").glob("model_best-*.pth"), tmp_path / "out/model_best.pth"]
    assert [tracker.models(task)["model_best"] for task in tracker.runs()] == [
        each.read_bytes() for each in files
    ]


def test_a_finding_is_in_the_console_once(clearml_tracker, start):
    project = clearml_tracker.project

    def job(gate):
        with track("clearml", project=project):
            detector.trainer(detector.batches({3: detector.nan_box}))

    start.function(job, clearml_tracker.env).wait(1)
    assert clearml_tracker.log(only_run(clearml_tracker)).count("Cause: bad data") == 1
