"""The examples run as they are."""

import shutil

import nbformat
import pytest

from d2_tracking import Run
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow


def test_the_notebook_runs_in_a_real_kernel(start, tmp_path):
    folder = (
        shutil.copytree(ROOT / "projects", tmp_path / "projects", ignore=shutil.ignore_patterns("output"))
        / "Notebook"
    )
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
    assert run.id in summary["text/html"] and summary["text/html"].count("<svg") == 2
    assert "'class': 'blue'" in table["text/plain"]
