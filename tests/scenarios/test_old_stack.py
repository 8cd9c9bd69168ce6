"""The oldest supported stack, after the README's `pip install`. `make old-env` builds it and runs that."""

import os
import subprocess
from pathlib import Path

import pytest

from d2_tracking import Run
from d2_tracking.journal.records import Table
from tests.features.reports import scenes, streets
from tests.support import scripts, tiny
from tests.support.checks import assert_delivered, only_run
from tests.support.jobs import ROOT, stock_metrics

OLD = ROOT / ".conda-old"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (OLD / "install.stamp").exists(), reason="needs `make old-env`"),
]


def own_detectron2():
    """Variables that make the old stack use its own detectron2, and not a checkout on `PYTHONPATH`."""
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(each for each in folders if not Path(each, "detectron2").exists())}


def test_the_readmes_commands_have_replaced_nothing():
    listing = [OLD / "bin/python", "-I", "-m", "pip", "list", "--format=freeze"]
    before, after = (
        set((OLD / "before.txt").read_text().split()),
        set(subprocess.check_output(listing, text=True).split()),
    )
    for pin in ("torch==1.13.1", "numpy==1.23.", "pillow==9."):
        assert any(line.lower().startswith(pin) for line in before)
    assert before < after
    assert all(
        any(line.startswith(new) for line in after - before) for new in ("d2-tracking=", "clearml==1.18.")
    )


def test_the_stock_tool_trains_there_on_two_ranks(
    start, shapes, tmp_path, clearml_tracker, tensorboard_tracker
):
    ours = [
        "--to",
        "clearml",
        "--to",
        "tensorboard",
        "--project",
        clearml_tracker.project,
        *("--validation-loss", "--patience", 1, "--min-delta", 100),
    ]
    (tool,) = OLD.glob("lib/python3.10/site-packages/tools/train_net.py")
    theirs = [tool, "--num-gpus", 2, "--config-file", shapes / "tiny.yaml", "OUTPUT_DIR", "out"]
    theirs += ["SOLVER.MAX_ITER", 900]
    command = [OLD / "bin/d2-tracking", "run", *ours, *tiny.coco_flags(shapes), *theirs]
    env = clearml_tracker.env | own_detectron2()
    job = start.script(*command, env=env, python=OLD / "bin/python").wait()
    assert "detectron2.tracking WARNING" not in job.output + (tmp_path / "out/log.txt").read_text()
    run = Run.open(tmp_path / "out")
    assert run.status == "completed" and scripts.environment(tmp_path / "out")["torch"].startswith("1.13.1")
    assert (
        run.reason.startswith("stopped early at iteration 39") and (tmp_path / "out/model_best.pth").exists()
    )
    assert [row["class"] for row in run.per_class("shapes_val")] == list(tiny.CLASSES)
    for tracker in (clearml_tracker, tensorboard_tracker):
        assert_delivered(
            tracker, only_run(tracker), stock_metrics(tmp_path / "out"), ["lr", "fast_rcnn/cls_accuracy"]
        )
        assert_delivered(tracker, only_run(tracker), run.metrics(), ["bbox/AP", "validation/total_loss"])


REPORTS = """
import sys
from pathlib import Path
import numpy as np
from detectron2.evaluation import COCOEvaluator, SemSegEvaluator
from d2_tracking import track
from tests.features.reports import scenes, streets

vars(np).update(int=int, float=float)  # The 0.6 release's semantic evaluator uses them.
scenes.register(Path("scenes"))
streets.register(Path("streets"))
with track(journal_dir=sys.argv[1]):
    scenes.evaluate(COCOEvaluator("scenes", output_dir="results", kpt_oks_sigmas=scenes.SIGMAS))
    scenes.evaluate(SemSegEvaluator("streets"), streets.model, "streets")
"""


def test_the_reports_there_equal_those_here(start, tmp_path):
    scenes.generate(tmp_path / "scenes")
    streets.generate(tmp_path / "streets")
    start.script("-c", REPORTS, "old", env=own_detectron2(), python=OLD / "bin/python").wait()
    start.script("-c", REPORTS, "new").wait()
    old, new = (scenes.report(tmp_path / name) for name in ("old", "new"))
    assert {"scenes/segm/errors", "scenes/keypoints/per class", "streets/sem_seg/worst images/4"} < set(old)
    assert set(old) == set(new)
    for name, record in new.items():
        if isinstance(record, tuple):  # A picture, whose letters differ with Pillow's version.
            assert old[name][1] == record[1]
        elif isinstance(record, Table):
            assert old[name].rows == [pytest.approx(row) for row in record.rows]
        else:
            assert old[name] == record
