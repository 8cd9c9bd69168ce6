"""A run that is taken up in a copy of its directory becomes a new one, and the original is left alone."""

import shutil
from pathlib import Path

import pytest

from d2_tracking import Run, track
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.progress import Progress
from tests.support import scripts
from tests.support.in_process import new_process

pytestmark = pytest.mark.usefixtures("in_process")


def train(directory, steps, **options):
    new_process()
    with track(**options):
        return scripts.Trainer(scripts.config(directory, "SOLVER.MAX_ITER", steps)).fit(resume=True)


def content(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", [{}, {"journal_dir": "journal"}], ids=["inside", "elsewhere"])
def test_a_resume_in_a_copy_has_the_history_and_no_trackers_run(options):
    train("out", 20, **options)
    (original,) = find_runs("out")
    Progress(key=original.id, id="the original's task").save(original, "tensorboard")
    shutil.copytree("out", "branch")
    before = content(original)
    train("branch", 40, **options)
    train("branch", 60, **options)

    (branch,) = find_runs("branch")
    assert branch.id != original.id and content(original) == before
    assert Progress.load(branch, "tensorboard").id is None
    assert (Run.open("branch").name, scripts.iterations(Run.open("branch"))) == ("branch", [19, 39, 59])


def test_an_evaluation_after_the_resume_goes_to_the_new_run():
    train("out", 20)
    shutil.copytree("out", "branch")
    with track():
        earlier = scripts.loaded("branch/model_0000019.pth")
        scripts.Trainer(scripts.config("branch")).fit(resume=True)
        scripts.evaluate(earlier, 7, "test")
    assert ["test/bbox/AP" in Run.open(each).metrics() for each in ("out", "branch")] == [False, True]


@pytest.mark.parametrize("options", [{}, {"journal_dir": "journal"}], ids=["inside", "elsewhere"])
def test_a_moved_directory_continues_its_run(options):
    train("out", 20, **options)
    before = Run.open("out").id
    Path("out").rename("moved")
    train("moved", 40, **options)
    assert [run.id for run in scripts.runs("moved")] == [before]


@pytest.mark.parametrize("copy", ["a", "z"])
def test_below_a_parent_the_original_stands_for_a_copy_that_was_never_resumed(copy):
    train("all/m", 20)
    shutil.copytree("all/m", f"all/{copy}")
    train("all/m", 40)
    assert [scripts.iterations(run) for run in Run.find("all")] == [[19, 39]]


def test_a_linked_journal_is_no_copy():
    train("out", 20)
    shutil.copytree("out", "linked", ignore=shutil.ignore_patterns("tracking"))
    Path("linked/tracking").symlink_to("../out/tracking")
    before = Run.open("out").id
    train("linked", 40)
    assert [run.id for run in scripts.runs("out")] == [before]
