"""Directories that an earlier release has imported. `format-2` has its journals of these jobs."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from d2_tracking import Run
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.records import Scalars
from tests.importing.output import Output


def finished(pause):
    out = Output().start().save("model_0000019").write(19, 39).crash().start(20).write(39).finish()
    out.append("metrics.json", "garbage\n")
    out.setup(load="out/model_0000019.pth", eval_only=True, INPUT={"MIN_SIZE_TEST": 400}).evaluate(5)
    pause()
    return out


def running(pause):
    out = Output().start(logger="detectron2").evaluate(3).write(19, 39)
    pause()
    return out.write(59).save("model_final").evaluate(4)


def false_start_without_a_log(pause):
    """That release made one run of both attempts."""
    out = Output(files=["metrics.json"]).start().write(4).start().write(19)
    pause()
    return out.write(39).finish()


@pytest.mark.parametrize(
    ("job", "points"),
    [
        (finished, {"total_loss": [19, 39, 59], "bbox/AP": [60], "bbox_2/AP": [19]}),
        (running, {"total_loss": [19, 39, 59], "bbox/AP": [19, 59]}),
        (false_start_without_a_log, {"total_loss": [4, 19, 39, 59], "bbox/AP": [60]}),
    ],
)
def test_importing_again_doubles_nothing_and_loses_nothing(job, points, capsys):
    journal = Path(__file__).with_name("format-2") / job.__name__
    out = job(lambda: shutil.copytree(journal, "out/tracking"))
    before = Run.open("out")
    (run,) = out.imported()

    assert (run.id, run.status) == (before.id, "completed")
    assert ("nothing new" in capsys.readouterr().out) == (job is finished)
    written = [(name, each.iteration) for each in find_runs("out")[0].events(Scalars) for name in each.values]
    assert max(Counter(written).values()) == 1
    assert {name: [at for at, _ in run.metrics()[name]] for name in points} == points
    assert [each.name for each in out.records("checkpoint")] == ["model_final"]
    if "log.txt" in out.files:
        assert out.imported_log() == out.plain_log()
