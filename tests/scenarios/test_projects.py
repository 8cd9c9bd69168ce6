"""The examples run as they are."""

import shutil

import nbformat
import pytest

from d2_tracking import Run
from tests.support import scripts
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def projects(tmp_path):
    return shutil.copytree(ROOT / "projects", tmp_path / "projects", ignore=shutil.ignore_patterns("output"))


@pytest.mark.timeout(1200)  # Six real trainings, on cores that three other tests share.
def test_the_sweep_prunes_and_each_trial_is_one_run(start, projects, tmp_path):
    job = start.warm(projects / "Sweep/sweep.py").wait(seconds=1000)
    job.wait_until_gone()
    trials = [scripts.runs(folder) for folder in sorted(tmp_path.glob("output/sweep/trial*"))]
    statuses = [run.status for (run,) in trials]
    assert len(statuses) == 6 and set(statuses) == {"completed", "stopped"}
    assert job.stdout.count("PRUNED") == statuses.count("stopped")
    best = max(
        score for (run,) in trials if run.status == "completed" for _, score in run.metrics()["bbox/AP"]
    )
    assert f"Best: AP {best:.1f}" in job.stdout and best > 20


def test_the_notebook_runs_in_a_real_kernel(start, projects, tmp_path):
    folder = projects / "Notebook"
    execute = (
        "import nbclient, nbformat; notebook = nbformat.read('tracking.ipynb', 4);"
        "nbclient.execute(notebook); nbformat.write(notebook, 'executed.ipynb')"
    )
    start.script("-c", execute, cwd=folder, env={"JUPYTER_DATA_DIR": tmp_path}).wait().wait_until_gone()

    run = Run.open(folder / "output")
    assert run.status == "completed" and run.metrics()["bbox/AP50"][-1][1] > 20
    summary, _, table = (
        cell.outputs[0].data for cell in nbformat.read(folder / "executed.ipynb", 4).cells[-3:]
    )
    assert run.id in summary["text/html"] and summary["text/html"].count("<svg") == 4
    assert "Score threshold" in summary["text/html"] and "<img" in summary["text/html"]
    assert "'class': 'blue'" in table["text/plain"]
