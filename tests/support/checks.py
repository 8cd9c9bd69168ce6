"""Comparisons between a tracker, the journal and `metrics.json`."""

import pytest

from d2_tracking import Run

from .waiting import wait_for

WAITING = "its points wait on disk"


def find(series, name):
    """The one series whose name in the tracker ends with detectron2's."""
    keys = [key for key in series if key == name or key.endswith(f"/{name}")]
    assert len(keys) <= 1, keys
    return series[keys[0]] if keys else []


def assert_points(found, expected):
    """Trackers keep single precision."""
    assert [at for at, _ in found] == [at for at, _ in expected]
    assert [value for _, value in found] == pytest.approx([value for _, value in expected], rel=1e-6)


def assert_delivered(tracker, run, expected, names=("total_loss", "loss_fit", "bbox/AP")):
    """Exactly these points, each once."""
    found = tracker.scalars(run)
    for name in names:
        assert expected[name]
        assert_points(find(found, name), expected[name])


def assert_has_final_and_best_model(tracker, run, output_dir, evaluations, max_iteration):
    """The run has the final model, the best-scoring checkpoint if that is another, and nothing else.

    `evaluations` are pairs of an iteration and a score. A tie goes to the final model.
    """
    scores = dict(evaluations)
    best = max(scores, key=lambda at: (scores[at], at == max_iteration))
    names = {"model_final", "model_final" if best == max_iteration else f"model_{best:07d}"}
    assert tracker.models(run) == {name: (output_dir / f"{name}.pth").read_bytes() for name in names}


def only_run(tracker, project=None):
    (run,) = wait_for(lambda: tracker.runs(project), "the tracker's run")
    return run


def wait_for_point(tracker, iteration, name="total_loss"):
    run = wait_for(tracker.runs, "the tracker's run")[-1]
    wait_for(lambda: iteration in dict(find(tracker.scalars(run), name)), f"{name} at {iteration}")
    return run


def assert_whole_run_arrived(tracker, output_dir, status="completed"):
    run = only_run(tracker)
    assert_delivered(tracker, run, Run.open(output_dir).metrics())
    assert tracker.status(run)[0] == Run.open(output_dir).status == status
    return run


def warnings(job):
    return [line for line in job.output.splitlines() if "detectron2.tracking WARNING" in line]
