"""The checkpoint to use, and the lines that end a training's log."""

import json
import logging
import shlex
from pathlib import Path

import pytest
from detectron2.engine import default_setup
from detectron2.utils.events import EventStorage

from d2_tracking import Run, TensorBoardWriter, launch, track
from d2_tracking.journal.folder import Save, find_runs
from d2_tracking.journal.progress import Progress
from d2_tracking.journal.records import Log, Scalars, Table
from tests.support import scored, scripts
from tests.support.in_process import new_process
from tests.support.written import Written


def save(run, **iterations):
    for name, iteration in iterations.items():
        (run.directory / f"{name}.pth").touch()
        run.folder.note_saved(Save(f"{name}.pth", iteration=iteration))
    return run


def facts(cli, run):
    return json.loads(cli("show", run.directory, "--json").out)


@pytest.mark.parametrize(
    "scores, saves, chosen",
    [
        ({9: 10, 19: 30, 30: 20}, {"early": 9, "peak": 19, "model_final": 29}, "peak"),
        ({9: 10, 19: 30, 30: 20}, {"early": 9, "model_final": 29}, "model_final"),
        ({9: 10, 19: 30, 30: 20}, {"model_best": 9, "peak": 19}, "model_best"),
        ({9: 30, 30: 30}, {"early": 9, "model_0000029": 29, "model_final": 29}, "model_final"),
        ({9: 10}, {"early": 9, "unscored": 19}, "early"),
        ({}, {"early": 9, "late": 19}, "late"),
    ],
)
def test_the_checkpoint_to_use(tmp_path, cli, scores, saves, chosen):
    run = save(Written(tmp_path, max_iteration=30), **saves).put("bbox/AP", scores).end()
    assert facts(cli, run)["checkpoint"]["name"] == chosen


@pytest.mark.parametrize(
    "ap, ap50, chosen",
    [(40, 60, "model_final"), (40, 59, "model_best"), (30, 60, "model_best"), (20, 70, "model_best")],
)
def test_a_best_model_from_before_a_resume_must_still_be_best_by_something(tmp_path, cli, ap, ap50, chosen):
    run = Written(tmp_path, max_iteration=20)
    run.add(Scalars(iteration=20, values={"bbox/AP": 30, "bbox/AP50": 60})).end()
    save(run, model_best=20).begin(iteration=20, max_iteration=40, rewind=21)
    run.add(Scalars(iteration=40, values={"bbox/AP": ap, "bbox/AP50": ap50}))
    assert facts(cli, save(run, model_final=39).end())["checkpoint"]["name"] == chosen


def test_the_first_test_set_decides_in_whichever_order_the_results_came(tmp_path, cli):
    run = save(Written(tmp_path, test_sets=["val", "test"]), early=9, late=19)
    run.put("test/bbox/AP", {9: 1, 19: 2}).put("val/bbox/AP", {9: 2, 19: 1}).end()
    assert facts(cli, run)["checkpoint"]["name"] == "early"


def test_a_moved_run_has_tensorboards_folder_where_it_is_now(tmp_path):
    run = Written(tmp_path / "before").end()
    (run.folder.path / "tensorboard").mkdir()
    Progress(key="", url=str(run.folder.path / "tensorboard")).save(run.folder, "tensorboard")
    moved = run.directory.rename(tmp_path / "after")
    assert Run.open(moved).urls == {"tensorboard": f"{moved}/tracking/{run.folder.id}/tensorboard"}


def test_the_threshold_is_the_checkpoints_once_the_run_has_ended(tmp_path, cli):
    run = save(Written(tmp_path, max_iteration=30), peak=19, model_final=29).put("bbox/AP", {19: 30, 30: 20})
    for iteration, threshold in ((19, 0.3), (30, 0.6)):
        columns = ["threshold", "precision", "recall", "F1"]
        rows = [[threshold, 50.0, 50.0, 0.5]]
        run.add(Table(iteration=iteration, name="val/bbox/thresholds", columns=columns, rows=rows))
    assert facts(cli, run)["evaluations"][0]["threshold"]["threshold"] == 0.6
    assert facts(cli, run.end())["evaluations"][0]["threshold"]["threshold"] == 0.3
    (tmp_path / "peak.pth").unlink()
    assert facts(cli, run)["evaluations"][0]["threshold"]["threshold"] == 0.6


def test_a_later_test_set_is_shown_for_the_checkpoint_and_not_for_the_last_one_tried(tmp_path, cli):
    run = save(Written(tmp_path, max_iteration=30), model_best=19, model_final=29)
    run.put("bbox/AP", {19: 30, 30: 20}).end().begin(role="evaluation")
    run.put("test/bbox/AP", {19: 28, 29: 18}).put("other/bbox/AP", {29: 5}).end()
    assert [each["iteration"] for each in facts(cli, run)["evaluations"]] == [19, 19, 29]


@pytest.fixture
def endings(in_process, caplog):
    """Returns the closing messages so far, each as a dict of its lines."""
    caplog.set_level(logging.INFO, "detectron2")

    def found():
        messages = [message.splitlines() for message in caplog.messages if message.startswith("Run ")]
        lines = [[line.split(":", 1) for line in message] for message in messages]
        return [{title.strip(): fact.strip() for title, fact in message} for message in lines]

    return found


def test_a_training_ends_with_its_result_and_a_command_that_works(endings, cli, caplog):
    with track(name="cells") as run:
        scored.Trainer([10, 30, 20], directory="my out").train()
    directory = Path("my out").resolve()
    assert endings() == [
        {
            "Run cells": "completed",
            "Score": "bbox/AP, best 30 at 19, last 20 at 30",
            "Checkpoint": f"{directory}/model_0000019.pth (iteration 19, bbox/AP 30)",
            "Findings": "none",
            "See more": f"d2-tracking show '{directory}' --run {run.id}",
        }
    ]
    assert caplog.messages[-1].startswith("Run cells")
    Written(directory)
    assert run.id in cli(*shlex.split(endings()[0]["See more"])[1:]).out


def test_the_findings_are_counted(endings):
    with track() as run:
        scored.Trainer([10, 20], "SOLVER.WARMUP_ITERS", 1000).train()
    assert int(endings()[0]["Findings"]) == len(run.findings) > 0


def test_a_plain_loops_result_waits_for_the_evaluation_after_it(endings):
    with track():
        scored.plain_loop([10, 20, 30, 40])
    assert [each["Score"] for each in endings()] == ["bbox/AP, best 40 at 39, last 40 at 39"]


def test_a_script_that_moves_its_directory_is_told_why_there_is_no_result(in_process, caplog):
    with track():
        scored.Trainer([10]).train()
        Path("out").rename("kept")
    assert caplog.messages[-1].endswith(f"has been moved or deleted from {in_process}/out/tracking.")


def test_under_a_writer_the_result_comes_when_training_returns(endings):
    class Trainer(scripts.Trainer):
        def build_writers(self):
            return [TensorBoardWriter(self), TensorBoardWriter(self.cfg)]

    Trainer(scripts.config()).train()
    assert [each["Run out"] for each in endings()] == ["completed"]
    new_process()
    assert len(endings()) == 1


def test_a_loop_with_a_storage_for_each_epoch_has_one_result(endings):
    writer = TensorBoardWriter("out")
    for epoch in range(3):
        with EventStorage(epoch) as storage:
            storage.put_scalar("total_loss", 1.0)
            writer.write()
    assert endings() == []
    writer.close()
    assert [(each["Score"], each["Checkpoint"]) for each in endings()] == [("none", "none")]


def test_each_run_of_a_block_has_its_own_result_and_records_no_others(endings):
    with track():
        scored.Trainer([10], directory="one").train()
        with pytest.raises(ValueError):
            failing = scripts.raising(15, ValueError("no\x1b[2J luck\nat all"))
            scored.Trainer([20, 30], directory="two", each_step=failing).train()
    one, two = endings()
    assert (one["Run one"], two["Run two"]) == ("completed", "failed (ValueError: no\\x1b[2J luck)")
    assert two["Checkpoint"].endswith("model_0000009.pth (iteration 9, bbox/AP 20)")
    segment = find_runs("two")[0].segments()[0]
    assert "Run one" not in "".join(record.text for record in segment.records(Log.kind))


def test_without_a_logger_the_result_is_printed_unless_the_script_has_silenced_that(
    in_process, capsys, caplog
):
    for level, count in ((logging.NOTSET, 1), (logging.ERROR, 0)):
        caplog.set_level(logging.WARNING)
        caplog.set_level(level, "detectron2")
        with track():
            scripts.plain_loop()
        assert capsys.readouterr().err.count("Run out: completed\n") == count


def test_the_log_says_where_an_evaluation_has_gone(endings, caplog):
    with track() as trained:
        scripts.Trainer(scripts.config("trained")).fit()
    new_process()
    for directory, lines in (("trained", 0), ("elsewhere", 1)):
        with track():
            default_setup(scripts.config(directory), None)
            scripts.evaluate(scripts.loaded("trained/model_final.pth"), 5.0, "test")
        command = f"d2-tracking show {Path('trained').resolve()} --run {trained.id}"
        assert caplog.messages.count(f"The evaluation is in the run of its weights: {command}") == lines
    assert "test/bbox/AP" in Run.open("trained").summary and len(endings()) == 1


def train_on_a_rank():
    scored.on_ranks([10, 20]).fit()


@pytest.mark.slow
def test_only_the_main_rank_prints_the_result(start, tmp_path):
    def main(gate):
        with track():
            launch(train_on_a_rank, 2)

    output = start.function(main, warm_ranks=2).wait().output
    assert output.count("Run out: completed") == output.count("d2-tracking show") == 1
    assert f"TensorBoard: {Run.open(tmp_path / 'out').urls['tensorboard']}" in output
