"""Early stopping and pruning on several ranks, in detectron2's own tools, and as each tracker shows it."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import optuna
import pytest
from detectron2.config import get_cfg
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm

import d2_tracking
from d2_tracking import EarlyStoppingHook, Run
from d2_tracking.features.stopping import ending
from tests.scenarios.test_tools import run_tool, wrap
from tests.support import checks, ranks, scored, scripts
from tests.support.scored import PEAKING
from tests.support.waiting import wait_for


def report(trainer):
    print(f"rank {comm.get_rank()} has taken {trainer.model.module.steps.item():.0f} steps")


def prune_at(iteration):
    def should_stop(now, value):
        if now == iteration:
            raise optuna.TrialPruned(f"at {now}")

    return should_stop


def assert_steps(jobs, steps):
    for rank, job in enumerate(jobs):
        assert f"rank {rank} has taken {steps} steps" in job.wait().stdout
    ranks.assert_quiet(*jobs)


@pytest.mark.slow
@pytest.mark.parametrize("evaluates_everywhere", [True, False])
def test_ranks_on_several_machines_stop_together_and_do_not_resume(
    start, tmp_path, backend, evaluates_everywhere
):
    def train(gate):
        for _ in range(2):
            trainer = scored.on_ranks(
                PEAKING, EarlyStoppingHook(2), evaluates_everywhere=evaluates_everywhere
            )
            trainer.fit()
            comm.synchronize()
        report(trainer)

    jobs = ranks.start_ranks(start, train, 3, backend, host_names=True)
    assert_steps(jobs, 40)
    assert "It does not train on" in jobs[0].output
    assert ranks.last_checkpoint(tmp_path / "out")["iteration"] == 39
    assert scored.saved("model_best", tmp_path / "out")["model"]["steps"].item() == 20


@pytest.mark.slow
@pytest.mark.parametrize(("scores", "steps"), [(PEAKING, 40), ([1, 2], 20)])
def test_a_plain_loop_may_step_its_checkpointer_on_the_main_process_alone(start, scores, steps):
    """Only that rank then knows the last iteration, and it may count iterations from 1."""

    def train(gate):
        model, taken = scripts.Net(), 0
        checkpointer = scripts.DetectionCheckpointer(model, ".")
        saver = scripts.PeriodicCheckpointer(checkpointer, 100, 10 * len(scores) + 1)
        with d2_tracking.track(patience=2), scripts.EventStorage() as storage:
            for iteration in range(10 * len(scores)):
                comm.synchronize()
                taken += 1
                if taken % 10 == 0:
                    scripts.evaluate(model, scored.score_at(scores, iteration))
                if comm.is_main_process():
                    saver.step(taken)
                storage.step()
            comm.synchronize()
        print(f"rank {comm.get_rank()} has taken {taken} steps")

    assert_steps(ranks.start_ranks(start, train), steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_tracked", "caught", "reason"),
    [
        ({"monitor": "mAP"}, True, ValueError, "MissingSeries: monitor is 'mAP'"),
        ({"should_stop": lambda *score: 1 / 0}, True, Exception, "ZeroDivisionError"),
        ({"should_stop": prune_at(9)}, True, optuna.TrialPruned, "pruned: at 9"),
        ({"should_stop": prune_at(9)}, False, optuna.TrialPruned, None),
    ],
)
def test_a_rank_that_asks_late_raises_too_and_is_not_blamed(
    start, tmp_path, options, is_tracked, caught, reason
):
    def train(gate):
        share = ending.DecisionChannel.share

        def main_first(*arguments):
            Path("told").touch() if comm.is_main_process() else wait_for(Path("told").exists)
            return share(*arguments)

        ending.DecisionChannel.share = main_first
        with pytest.raises(caught), d2_tracking.track() if is_tracked else nullcontext():
            scored.on_ranks(PEAKING, EarlyStoppingHook(2, **options), output_dir="first").fit()
        (trainer := scored.on_ranks(PEAKING, EarlyStoppingHook(2))).fit()
        report(trainer)

    for rank, job in enumerate(ranks.start_ranks(start, train)):
        assert f"rank {rank} has taken 40 steps" in job.wait().stdout
    assert not is_tracked or Run.open(tmp_path / "first").reason.startswith(reason)


def test_a_hook_on_the_main_process_alone_cannot_hang_the_job(start):
    def train(gate):
        ending._WAIT_SECONDS = ending._SECOND_WAIT_SECONDS = 0.1
        trainer = scored.on_ranks(PEAKING, EarlyStoppingHook(2) if comm.is_main_process() else None)
        trainer.fit()
        report(trainer)

    jobs = ranks.start_ranks(start, train)
    assert_steps(jobs, 80)
    assert jobs[0].output.count("register EarlyStoppingHook on all") == 1


@pytest.mark.slow
def test_a_signal_while_the_ranks_await_the_decision_loses_no_score(start, tmp_path, backend):
    def train(gate):
        def should_stop(iteration, value):
            if iteration == 29:
                gate("judging")

        with d2_tracking.track(patience=2):
            (trainer := scored.on_ranks(PEAKING, EarlyStoppingHook(should_stop=should_stop))).fit()
        report(trainer)

    jobs = ranks.start_ranks(start, train, 2, backend)
    jobs[0].reach("judging")
    os.kill(jobs[1].pid, signal.SIGTERM)
    jobs[0].wait_for_output("SIGTERM")
    jobs[0].go()
    for job in jobs:
        job.wait(128 + signal.SIGTERM)
    assert ranks.last_checkpoint(tmp_path / "out")["iteration"] == 29

    assert_steps(ranks.start_ranks(start, train, 2, backend), 40)
    assert "on 30 (iteration 19) in 2 evaluations" in Run.open(tmp_path / "out").reason


def trial_on_ranks(directory, how):
    pruning = {
        "should_stop": EarlyStoppingHook(should_stop=prune_at(19)),
        "own hook": ranks.at(15, lambda: prune_at(15)(15, 0)),
    }
    scored.on_ranks([1, 2, 3], pruning.get(how), output_dir=directory).fit()


def assert_pruned(tmp_path, *reasons):
    runs = [scripts.runs(tmp_path / f"out{number}") for number in range(len(reasons))]
    expected = [[("stopped" if reason else "completed", reason)] for reason in reasons]
    assert [[(run.status, run.reason) for run in each] for each in runs] == expected


@pytest.mark.slow
def test_a_study_that_launches_each_trial_hears_that_it_was_pruned(start, tmp_path):
    def sweep(gate):
        def objective(trial):
            how = ["should_stop", "own hook", None][trial.number]
            with d2_tracking.track():
                d2_tracking.launch(trial_on_ranks, 2, args=(f"out{trial.number}", how))
            return 1

        (study := optuna.create_study()).optimize(objective, n_trials=3)
        print([trial.state.name for trial in study.trials])

    job = start.function(sweep, warm_ranks=6).wait()
    job.wait_until_gone()
    assert "['PRUNED', 'PRUNED', 'COMPLETE']" in job.stdout
    assert_pruned(tmp_path, "pruned: at 19", "pruned: at 15", "")
    ranks.assert_quiet(job)


@pytest.mark.slow
def test_ranks_that_run_the_trials_themselves_all_go_on_to_the_next(start, tmp_path, backend):
    def sweep(gate):
        for number, how in enumerate(["should_stop", "should_stop", None]):
            try:
                with d2_tracking.track():
                    trial_on_ranks(f"out{number}", how)
            except optuna.TrialPruned as error:
                print(f"trial {number} pruned {error}")

    for job in (jobs := ranks.start_ranks(start, sweep, 2, backend)):
        assert "trial 1 pruned at 19" in job.wait().stdout
    assert_pruned(tmp_path, "pruned: at 19", "pruned: at 19", "")
    ranks.assert_quiet(*jobs)


@pytest.mark.slow
def test_a_tracker_shows_the_reason_and_gets_the_best_model_with_its_score(start, tracker, tmp_path):
    name, project = tracker.name, tracker.project

    def train(gate):
        with d2_tracking.track(to=name, project=project, patience=2, drain_seconds=200):
            scored.Trainer(PEAKING).fit()

    start.function(train, tracker.env).wait().wait_until_gone()
    run = checks.only_run(tracker, project)
    status, reason = tracker.status(run)
    assert status == "completed" and reason.startswith("stopped early at iteration 39: bbox/AP")
    if name == "tensorboard":
        assert b"Run completed: stopped early" in tracker.everything(run)
    else:
        assert tracker.models(run)["model_best"] == (tmp_path / "out/model_best.pth").read_bytes()


def predicted_ap(start, data):
    """Returns the AP of `model_best.pth` in a `DefaultPredictor`, in a process that is not tracked."""

    def predict(gate):
        register_coco_instances("val", {}, f"{data}/val.json", f"{data}/images")
        cfg = get_cfg()
        cfg.merge_from_file(f"{data}/tiny_faster_rcnn.yaml")
        cfg.MODEL.WEIGHTS = "out/model_best.pth"
        predictor, evaluator = DefaultPredictor(cfg), COCOEvaluator("val")
        evaluator.reset()
        for image in load_coco_json(f"{data}/val.json", f"{data}/images", "val"):
            evaluator.process([image], [predictor(read_image(image["file_name"], "BGR"))])
        print(evaluator.evaluate()["bbox"]["AP"])

    return float(start.function(predict).wait().stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("BCCD_DIR"), reason="BCCD_DIR does not name the BCCD data set")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("tool", ["train_net.py", "plain_train_net.py", "lazyconfig_train_net.py"])
def test_the_stock_tools_stop_early_on_bccd_and_the_best_model_has_its_ap(start, tmp_path, tool, size):
    data, lazy = Path(os.environ["BCCD_DIR"]).resolve(), "lazy" in tool
    ours = ["--patience", 2, "--min-delta", 100, "--no-evaluation-report"]
    for split in ("train", "val"):
        ours += ["--coco", f"bccd_{split}", data / f"{split}.json", data / "images"]
    config = data / ("tiny_lazy.py" if lazy else "tiny_faster_rcnn.yaml")
    wrap(start, ours, tool, size, config, opts=["train.max_iter=900"] if lazy else ["SOLVER.MAX_ITER", 900])

    (run,) = scripts.runs(tmp_path / "out")
    assert run.status == "completed" and run.reason.startswith("stopped early at iteration 59: bbox/AP")
    assert scripts.iterations(run, "bbox/AP") == scripts.iterations(run) == [19, 39, 59]
    assert scored.saved("model_final", tmp_path / "out")["iteration"] == 59
    best, scores = scored.saved("model_best", tmp_path / "out"), scripts.aps(run)
    assert (best["iteration"], best["score"]) == max(scores["bbox/AP"], key=lambda point: point[1])
    assert best["score"] > 0
    if not lazy:
        assert predicted_ap(start, data) == pytest.approx(best["score"])
    elif size == 2:  # `DefaultPredictor` takes no LazyConfig. Another score would get another name.
        wrap(start, ours, tool, 1, config, ["--eval-only"], ["train.init_checkpoint=out/model_best.pth"])
        assert [scripts.aps(each) for each in scripts.runs(tmp_path / "out")] == [scores]


@pytest.mark.slow
def test_a_stock_tool_goes_by_the_validation_loss(start, shapes, tmp_path):
    ours = ["--validation-loss", "--monitor", "validation/total_loss", "--patience", 1, "--min-delta", 100]
    run_tool(start, shapes, "plain_train_net.py", 1, opts=["SOLVER.MAX_ITER", 900], ours=ours)
    run, best = Run.open(tmp_path / "out"), scored.saved("model_best", tmp_path / "out")
    assert run.reason.startswith("stopped early at iteration 39: validation/total_loss")
    assert (best["iteration"], best["score"]) == min(run.metrics()[best["monitor"]], key=lambda p: p[1])
