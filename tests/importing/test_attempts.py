"""Which runs a directory's trainings and evaluations make, and how they end."""

import math

import pytest

from tests.importing.output import LONG_AGO, Output, live, losses

WITHOUT_LOG = ("metrics.json", "config.yaml")


def test_a_finished_job_becomes_a_completed_run():
    out = Output().start().write(19).save("model_0000019").write(39).finish()
    (run,) = out.imported("--project", "cells", "--tags", "old")

    assert (run.status, run.reason, run.id[:15]) == ("completed", "", "20210304-050617")
    assert losses(run) == {19: 1, 39: 1, 59: 1}
    assert run.metrics()["bbox/AP"] == [(60, 30.123456)] and math.isnan(run.metrics()["bbox/APs"][0][1])
    assert run.metrics()["throughput/images_per_second"][0] == (19, 2)
    assert run.metrics()["eta_seconds"][0] == (19, 40)
    assert run.config["SOLVER.MAX_ITER"] == 60
    start, origin, end = out.records("start", "origin", "end")
    assert (start.max_iteration, start.process, end.iteration) == (60, None, 60)
    assert start.trackers == {"tensorboard": {"project": "cells", "tags": ["old"]}}
    assert origin.environment == {"ranks": "2", "python": "3.7.9", "gpus": "2 x Tesla V100"}
    assert (origin.cwd, origin.python, origin.command) == ("", "", [])
    assert out.imported_log() == out.plain_log()
    times = [start.time, *(each.time for each in out.records("scalars")), end.time]
    assert [each - LONG_AGO for each in times] == pytest.approx([10, 30, 50, 70, 75, 75], abs=0.1)


@pytest.mark.parametrize("kind", ["whole", "no log", "no printer"])
def test_going_back_is_a_resume_and_a_start_from_zero_a_new_run(kind):
    out = Output(files=WITHOUT_LOG) if kind == "no log" else Output()
    prints = kind != "no printer"
    out.start(max_iter=200).write(19, 39, 59, 79, 99, prints=prints)
    out.start(40, max_iter=200).write(59, 79, prints=prints)
    out.start(80, max_iter=200).write(99, prints=prints)
    out.start(max_iter=200).write(19, 39, prints=prints)
    first, second = out.imported()

    assert losses(first) == {19: 1, 39: 1, 59: 2, 79: 2, 99: 3}
    assert losses(second) == {19: 4, 39: 4}


def test_a_resume_abandons_what_lies_beyond_its_checkpoint():
    out = Output().start(max_iter=100).write(19, 39, 59, 79).start(20, max_iter=100).write(39)
    assert losses(*out.imported()) == {19: 1, 39: 2}


def test_a_resume_that_fails_before_its_first_write_keeps_its_last_row():
    out = Output().start().write(19, 39).start(40).crash()
    out.log(" iter: 45  total_loss: 2.044", "d2.utils.events")
    out.row(44, total_loss=2.044)
    assert losses(*out.imported()) == {19: 1, 39: 1, 44: 2}


def test_a_longer_training_keeps_the_final_evaluation_of_the_first():
    out = Output().start(max_iter=40).write(19).finish(10).start(40, max_iter=60).finish(20)
    (run,) = out.imported()
    assert (run.metrics()["bbox/AP"], run.status) == ([(40, 10), (60, 20)], "completed")


def test_resuming_a_finished_training_leaves_it_completed():
    out = Output().start().write(19, 39).finish()
    out.start(60, load="out/model_final.pth").log("Total training time: 0:00:00 (0:00:00 on hooks)")
    out.evaluate(30.123456).row(61, **{"bbox/AP": 30.123456, "bbox/APs": math.nan})
    (run,) = out.imported()
    assert (run.status, [at for at, _ in run.metrics()["bbox/AP"]]) == ("completed", [60])


def test_rows_that_one_write_gives_out_of_order_are_no_resume():
    out = Output(files=WITHOUT_LOG).start().write(19, 39)
    out.row(29, **{"bbox/AP": 5})
    (run,) = out.finish().imported()
    assert list(losses(run)) == [19, 39, 59] and len(out.records("start")) == 1


@pytest.mark.parametrize("removed", ["log.txt", "metrics.json"])
def test_a_file_that_was_removed_between_two_jobs_does_not_mix_them(removed):
    out = Output().start().write(19, 39)
    (out.path / removed).unlink()
    first, second = out.start().write(19, 39).finish().imported()
    assert (losses(first), losses(second)) == ({19: 1, 39: 1}, {19: 2, 39: 2, 59: 2})


def test_a_resume_from_another_directory_is_a_new_run():
    out = Output().start().write(19, 39).finish().start(40, load="other/model_0000039.pth").write(59)
    assert [losses(run) for run in out.imported()] == [{19: 1, 39: 1, 59: 1}, {59: 2}]


def _ctrl_c(out):
    out.log("Total training time: 0:00:40 (0:00:00 on hooks)")


def _rank_1_fails(out):
    out.crash("RuntimeError: Connection closed by peer").crash("OSError: bad image", "log.txt.rank1")


def _final_evaluation_fails(out):
    out.save("model_final").write(59).log("Start inference on 5 batches")


@pytest.mark.parametrize(
    ("then", "status", "reason"),
    [
        (Output.crash, "failed", "RuntimeError: the model broke\n\nTraceback"),
        (_rank_1_fails, "failed", "rank 1: OSError: bad image\n"),
        (_ctrl_c, "stopped", "training ended at iteration 39 of 60 with no error"),
        (lambda out: None, "failed", "log.txt ends at iteration 39 of 60 and does not say why"),
        (_final_evaluation_fails, "failed", "log.txt ends in the middle of an evaluation"),
    ],
)
def test_the_status_is_what_the_log_supports(then, status, reason):
    then(out := Output().start().write(19, 39))
    (run,) = out.imported()
    assert run.status == status and run.reason.startswith(reason)


def test_another_ranks_old_error_does_not_fail_the_resume():
    out = Output().start().write(19, 39).crash(file="log.txt.rank1").start(40).finish()
    assert [run.status for run in out.imported()] == ["completed"]
    assert [end.status for end in out.records("end")] == ["failed", "completed"]


@pytest.mark.parametrize(("last", "status"), [(39, "stopped"), (59, "completed")])
def test_metrics_alone_make_a_run_that_ends_when_they_were_written(last, status):
    out = Output(files=["metrics.json"]).start().write(19, last)
    (run,) = out.imported()
    assert run.status == status
    assert [each.time for each in out.records("scalars")] == [out.now - (last - 19), out.now]


def _metrics_alone(*iterations):
    out = Output(files=["metrics.json"])
    for at in iterations:
        out.row(at, total_loss=1.0)
    return out


@pytest.mark.parametrize(
    ("written", "runs"),
    [
        ([6, 19, 39], [[6], [19, 39]]),
        ([6, 19], [[6], [19]]),
        ([9, 19, 39], [[9], [19, 39]]),
        ([2, 11, 19, 39], [[2], [11], [19, 39]]),
        ([29, 49, 99, 149], [[29], [49, 99, 149]]),
        ([19, 39, 46, 59, 79], [[19, 39, 46, 59, 79]]),
        ([9, 19, 29, 33], [[9, 19, 29, 33]]),
        ([49, 99], [[49, 99]]),
        ([0, 1, 2], [[0, 1, 2]]),
        ([20, 40, 60, 65], [[20, 40, 60, 65]]),
        ([19, 39, 59, 79, 80, 81, 82], [[19, 39, 59, 79, 80, 81, 82]]),
    ],
)
def test_without_a_log_a_step_out_of_turn_ends_an_attempt(written, runs):
    assert [list(losses(run)) for run in _metrics_alone(*written).imported()] == runs


@pytest.mark.parametrize(
    ("eta", "limit", "status"),
    [
        (0, None, "completed"),
        (0.55, None, "completed"),  # Older versions count the step that has just been trained.
        (0.55, 80, "completed"),
        (0.55, 81, "stopped"),
        (1.1, None, "stopped"),
        (50, 80, "stopped"),  # The config is an earlier training's.
        (None, 80, "completed"),
        (None, 40, "stopped"),
        (None, None, "stopped"),
    ],
)
def test_without_a_log_the_last_step_must_show_the_end_itself(eta, limit, status):
    out = _metrics_alone(19, 39, 59)
    out.save("model_final")
    out.row(79, total_loss=1.0, time=0.5, **({} if eta is None else {"eta_seconds": eta}))
    if limit:
        (out.path / "config.yaml").write_text(f"SOLVER: {{MAX_ITER: {limit}}}")
    (run,) = out.imported()
    assert run.status == status
    assert [each.name for each in out.records("checkpoint")] == ["model_final"] * (status == "completed")


def test_ctrl_c_before_the_last_step_is_not_the_end():
    out = _metrics_alone(19, 39, 58)
    out.row(59, eta_seconds=0)
    assert out.imported()[0].status == "stopped"


def test_an_extension_that_the_log_lacks_has_its_own_end():
    out = Output().start().write(19, 39).finish()
    out.files = ["metrics.json"]
    (run,) = out.start(60, max_iter=300).write(79).imported()
    assert (run.status, run.metrics()["bbox/AP"]) == ("stopped", [(60, 30.123456)])


def test_a_printer_with_its_own_smoothing_still_has_its_rows():
    out = Output().start()
    for at in (19, 39):
        out.log(f" iter: {at}  total_loss: 7.5", "d2.utils.events")
        out.row(at, total_loss=1.0)
    assert [losses(run) for run in out.imported()] == [{19: 1, 39: 1}]


def test_a_log_alone_gives_losses_results_and_the_config():
    out = Output(files=["log.txt"]).start().evaluate(12.5).write(19, 39).finish()
    (run,) = out.imported()
    assert (run.status, run.config["SOLVER.MAX_ITER"], list(losses(run))) == ("completed", 60, [19, 39, 59])
    assert run.metrics()["bbox/AP"] == [(19, 12.5), (60, 30.1235)]


def test_a_plain_loops_results_come_from_its_log():
    out = Output().start(logger="detectron2", TEST={"EVAL_PERIOD": 30}, DATASETS={"TEST": ["val", "test"]})
    out.write(19).evaluate(1).evaluate(2, "test").write(39, 59).save("model_final").evaluate(3).evaluate(
        4, "test"
    )
    metrics = out.imported()[0].metrics()
    assert (metrics["val/bbox/AP"], metrics["test/bbox/AP"]) == ([(29, 1), (59, 3)], [(29, 2), (59, 4)])
    assert metrics["val/bbox/AP-red cell"] == [(29, 1), (59, 3)]


def test_evaluations_of_a_runs_checkpoints_join_it_and_replace_nothing():
    out = (
        Output().start().save("model_0000019").evaluate(10).write(19, **{"bbox/AP": 10, "bbox/APs": math.nan})
    )
    out.write(39).save("model_0000039").finish()
    for score, iteration, size in [(10, 19, 800), (20, 39, 800), (5, 39, 400)]:
        out.setup(load=f"out/model_{iteration:07d}.pth", eval_only=True, INPUT={"MIN_SIZE_TEST": size})
        out.evaluate(score)
    (run,) = out.imported()

    assert run.metrics()["bbox/AP"] == [(19, 10), (39, 20), (60, 30.123456)]
    assert run.metrics()["bbox_2/AP"] == [(39, 5)]
    assert (run.status, run.config["INPUT.MIN_SIZE_TEST"]) == ("completed", 800)


def test_a_directory_that_only_evaluates_gets_one_curve_for_one_folders_checkpoints():
    out = Output()
    for weights, score in [("a/model_0000019.pth", 1), ("a/model_0000039.pth", 2), ("zoo/model.pkl", 3)]:
        out.setup(load=weights, eval_only=True).evaluate(score)
    runs = out.imported()
    assert [run.metrics()["bbox/AP"] for run in runs] == [[(19, 1), (39, 2)], [(0, 3)]]
    assert [run.status for run in runs] == ["completed"] * 2 and runs[1].config


def test_an_evaluation_beside_a_running_training_does_not_end_it():
    out = live().start().write(19).save("model_0000019")
    out.setup(load="out/model_0000019.pth", eval_only=True).write(39).evaluate(7)
    assert [run.status for run in out.imported()] == ["running"]
    (run,) = out.write(49).finish(9).imported()
    assert (run.status, list(losses(run))) == ("completed", [19, 39, 49, 59])
    assert run.metrics()["bbox/AP"] == [(19, 7), (60, 9)]


def test_the_final_and_the_best_checkpoint_are_offered_and_all_are_noted():
    out = Output().start().evaluate(1).save("model_best").write(19, **{"bbox/AP": 1})
    out.save("model_0000039").evaluate(50).save("model_best").write(39, **{"bbox/AP": 50}).finish(30)
    (run,) = out.imported()

    offered = [(each.name, each.iteration, each.metrics) for each in out.records("checkpoint")]
    assert offered == [("model_best", 39, {"bbox/AP": 50}), ("model_final", 59, {"bbox/AP": 30})]
    assert {each["name"] for each in run.checkpoints} == {"model_0000039", "model_best", "model_final"}
    assert out.records("checkpoint")[0].classes == ["red cell", "b"]


def test_a_checkpoint_belongs_to_the_run_that_saved_it_last_and_a_torn_one_to_none():
    out = Output().start().finish().start().finish().start().write(19)
    out.log("Saving checkpoint to out/model_best.pth")
    (out.path / "model_best.pth").write_bytes(b"half")
    assert [[each["name"] for each in run.checkpoints] for run in out.imported()] == [[], ["model_final"], []]


def test_with_no_best_model_the_best_scoring_checkpoint_is_offered_once():
    out = Output().start().save("model_0000019").evaluate(50).write(19, **{"bbox/AP": 50})
    out.save("model_0000039").evaluate(40).write(39, **{"bbox/AP": 40}).finish(30)
    out.imported()
    out.imported()
    assert [each.name for each in out.records("checkpoint")] == ["model_0000019", "model_final"]


def test_without_a_log_checkpoints_are_known_by_their_names():
    out = Output(files=WITHOUT_LOG).start().write(19, **{"bbox/AP": 50}).save("model_best").write(39).finish()
    out.imported()
    assert {each.name: each.iteration for each in out.records("checkpoint")} == {
        "model_best": 19,
        "model_final": 59,
    }
