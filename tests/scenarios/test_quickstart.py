import os
from pathlib import Path

import pytest

from d2_tracking import Run
from tests.support.checks import find
from tests.support.jobs import ROOT, stock_metrics

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "projects/Quickstart/train.py"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_quickstart_learns_its_own_data_and_says_how_to_see_the_run(start, tmp_path, tensorboard_tracker):
    job = start.warm(SCRIPT, "SOLVER.MAX_ITER", 60, env={**ON_CPU, "HOME": tmp_path}).wait()

    run = Run.open(tmp_path / "output")
    assert (run.status, list(run.urls)) == ("completed", ["tensorboard"])
    assert "World size: 2" in job.stdout
    assert f"--logdir {run.urls['tensorboard']}" in job.stdout
    assert "Traceback" not in job.stderr
    assert run.metrics()["bbox/AP50"][-1][1] > 5
    assert [row["class"] for row in run.per_class("val")] == ["circle", "square", "triangle"]
    assert {"bbox/AP", "validation/total_loss"} < set(tensorboard_tracker.scalars(run.id))
    assert "val/predictions/1" in tensorboard_tracker.images(run.id)


@pytest.mark.timeout(600)
@pytest.mark.skipif(not os.environ.get("BCCD_DIR"), reason="BCCD_DIR does not name the BCCD data set")
def test_bccd_on_two_ranks_with_workers_reads_back_from_clearml_and_tensorboard(
    start, tmp_path, clearml_tracker, tensorboard_tracker
):
    data = Path(os.environ["BCCD_DIR"]).resolve()
    start.warm(
        SCRIPT,
        *("--train", data / "train.json", data / "images", "--val", data / "val.json", data / "images"),
        *("DATALOADER.NUM_WORKERS", 2, "VIS_PERIOD", 20, "SOLVER.MAX_ITER", 100, "TEST.EVAL_PERIOD", 50),
        env={**ON_CPU, **clearml_tracker.env},
    ).wait().wait_until_gone()

    expected = stock_metrics(tmp_path / "output")
    names = [name for name in expected if "loss" in name or name.startswith("bbox/AP")]
    assert [at for at, _ in expected["bbox/AP"]] == [49, 100]
    assert expected["bbox/AP50"][-1][1] > 5
    [status] = start.status(tmp_path / "output")
    for tracker in (clearml_tracker, tensorboard_tracker):
        run = status["trackers"][tracker.name]["id"]
        assert tracker.status(run)[0] == "completed"
        scalars, images = tracker.scalars(run), tracker.images(run)
        for name in names:
            if finite := [(at, value) for at, value in expected[name] if value == value]:
                found = [series for key, series in scalars.items() if key == name or key.endswith(f"/{name}")]
                assert any(_equal(series, finite) for series in found), (tracker.name, name)
        [proposals] = [series for name, series in images.items() if "Predicted proposals" in name]
        assert [at for at, _ in proposals] == [0, 20, 40, 60, 80]
        for kind in ("predictions", "worst images"):
            for number in range(1, 5):
                assert [at for at, _ in find(images, f"val/{kind}/{number}")] == [49, 100]


def _equal(found, expected):
    found = {at: value for at, value in found if value == value}
    return found == pytest.approx(dict(expected), rel=1e-5)
