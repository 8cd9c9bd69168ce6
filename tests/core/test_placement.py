"""Which run, and which iteration, a training or an evaluation goes to."""

import copy
import json
import os
import shutil
import types
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import EvalHook, default_setup
from detectron2.evaluation import inference_on_dataset
from detectron2.utils.events import EventStorage, JSONWriter
from fvcore.common.checkpoint import PeriodicCheckpointer
from omegaconf import OmegaConf

from d2_tracking import Run, TensorBoardWriter, track
from d2_tracking.cli import main
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs
from tests.support.in_process import new_process
from tests.support.scripts import (
    Net,
    Score,
    Trainer,
    aps,
    config,
    evaluate,
    events,
    iterations,
    loaded,
    plain_loop,
    raising,
    runs,
)

pytestmark = pytest.mark.usefixtures("in_process")
TRAINED = {"bbox/AP": [(19, 60), (40, 60)]}


@pytest.fixture(params=["one block", "several blocks", "several processes"])
def then(request, in_process):
    """Enters `track`, and separates the parts of a script."""
    with ExitStack() as block:

        def next_part():
            if request.param != "one block":
                block.close()
                if request.param == "several processes":
                    new_process()
                block.enter_context(track())

        block.enter_context(track())
        yield next_part


def test_each_folds_result_goes_to_its_own_run_whichever_was_loaded_or_trained_last(then):
    for fold in range(3):
        Trainer(config(f"fold{fold}")).fit()
        then()
    models = [loaded(f"fold{fold}/model_final.pth") for fold in range(3)]
    for fold in (1, 0, 2):
        evaluate(models[fold], fold, "test")
    for fold in range(3):
        assert [aps(run) for run in runs(f"fold{fold}")] == [TRAINED | {"test/bbox/AP": [(39, fold)]}]


@pytest.mark.parametrize("saves", [True, False])
def test_models_that_stay_in_memory_find_their_runs_in_one_directory(saves):
    with track():
        models = [plain_loop(saves=saves) for _ in range(3)]
    with track():
        for trial in (2, 0, 1):
            evaluate(models[trial], trial)
        evaluate(copy.deepcopy(models[0]), 7, "test")
    expected = [{"bbox/AP": [(39, trial)]} for trial in range(3)]
    expected[0]["test/bbox/AP"] = [(39, 7)]
    assert [aps(run) for run in runs()] == expected


@pytest.mark.parametrize("how", ["renamed copy", "load_state_dict", "half precision", "wrapped", "predictor"])
def test_a_checkpoint_is_known_however_it_reaches_the_evaluation(then, how):
    Trainer(config()).fit()
    Trainer(config()).fit()
    shutil.copy("out/model_0000019.pth", "favourite.pth")
    Trainer(config("out", "SOLVER.CHECKPOINT_PERIOD", 100)).fit()
    then()
    default_setup(config(), None)
    model = loaded("favourite.pth" if how == "renamed copy" else "out/model_0000019.pth")
    if how == "load_state_dict":
        (model := loaded("out/model_final.pth")).load_state_dict(torch.load("favourite.pth")["model"])
    elif how == "half precision":
        model.half()
    elif how == "wrapped":
        model = torch.nn.Sequential(model)
    elif how == "predictor":
        model = type("Predictor", (), {"model": model, "__call__": lambda self, inputs: [{}]})()
    evaluate(model, 7, "test")
    assert [aps(run) for run in runs()] == [TRAINED, TRAINED | {"test/bbox/AP": [(19, 7)]}, TRAINED]


def test_a_job_with_an_output_directory_of_its_own_evaluates_into_the_run_of_the_weights(then):
    Trainer(config()).fit()
    then()
    default_setup(config("evaluation"), None)
    evaluate(loaded("out/model_final.pth"), 7)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(39, 7)]}
    assert not os.path.exists("evaluation/tracking")


def test_strangers_get_runs_of_their_own_and_one_trainings_checkpoints_share_one(then):
    plain_loop("untracked")
    shutil.rmtree("untracked/tracking")
    model = Trainer(config()).fit()
    then()
    default_setup(config(), None)
    evaluate(Net(), 1)
    model.load_state_dict(Net().state_dict())
    evaluate(model, 2)
    evaluate(loaded("untracked/model_0000019.pth"), 3)
    evaluate(loaded("untracked/model_final.pth"), 4)
    assert [aps(run)["bbox/AP"] for run in runs()] == [
        TRAINED["bbox/AP"],
        [(0, 1)],
        [(0, 2)],
        [(19, 3), (39, 4)],
    ]


def test_a_file_that_an_untracked_job_has_written_over_is_not_the_runs():
    with track():
        Trainer(config()).fit()
    Trainer(config()).fit()
    with track():
        default_setup(config(), None)
        evaluate(loaded("out/model_final.pth"), 7)
    assert [aps(run) for run in runs()] == [TRAINED, {"bbox/AP": [(39, 7)]}]


def test_a_checkpoint_that_is_saved_again_during_its_evaluation_keeps_its_iteration():
    def save_and_watch(storage):
        if storage.iter in (5, 15):
            DetectionCheckpointer(model, "out").save("model_best")
        if storage.iter == 10:
            watched.append(loaded("out/model_best.pth"))

    model, watched = Net(), []
    with track():
        plain_loop(model=model, each_step=save_and_watch)
        evaluate(watched[0], 7)
    assert [aps(run) for run in runs()] == [{"bbox/AP": [(5, 7)]}]


def test_a_moving_average_belongs_to_its_training_as_a_second_model(then):
    def update(iteration):
        for average, own in zip(trainer.average.parameters(), trainer.model.parameters(), strict=True):
            average.data.lerp_(own.data, 0.1)

    trainer = Trainer(config(), update)
    trainer.average = Net()
    trainer.checkpointer.add_checkpointable("average", trainer.average)
    trainer.fit()
    then()
    default_setup(config(), None)
    evaluate(trainer.average, 7)
    (earlier := Net()).load_state_dict(torch.load("out/model_0000019.pth")["average"])
    evaluate(earlier, 5)
    assert [aps(run) for run in runs()] == [TRAINED | {"bbox_2/AP": [(19, 5), (39, 7)]}]


@pytest.mark.parametrize("saves", [True, False])
def test_a_plain_loops_average_belongs_to_it_and_an_idle_model_does_not(saves):
    os.mkdir("out")
    with track():
        model, idle, holder = Net(), Net(), types.SimpleNamespace(average=Net())
        optimizer, writer = torch.optim.SGD(model.parameters(), lr=0.01), JSONWriter("out/metrics.json")
        saver = saves and PeriodicCheckpointer(DetectionCheckpointer(model, "out"), 20)
        with EventStorage() as storage:
            for storage.iter in range(20):
                model(None)["loss"].backward()
                optimizer.step()
                holder.average.bias.data.lerp_(model.bias.data, 0.1)
                storage.put_scalar("total_loss", 1)
                saver and saver.step(storage.iter)
            writer.write()
        for value, each in enumerate((model, holder.average, idle)):
            evaluate(each, value)
    assert [aps(run) for run in runs()] == [
        {"bbox/AP": [(19, 0)], "bbox_2/AP": [(19, 1)]},
        {"bbox/AP": [(0, 2)]},
    ]


@pytest.mark.parametrize("error", [None, MemoryError()])
def test_an_earlier_folds_model_in_sight_is_not_taken_for_a_later_ones(error):
    with track():
        earlier = plain_loop("first", saves=False)
        with suppress(MemoryError), EventStorage() as storage:
            default_setup(config("second"), None)
            for storage.iter in range(40):
                storage.put_scalar("total_loss", 1)
                raising(error and 30, error)(storage)
        evaluate(earlier, 7)
    assert (aps(Run.open("first")), aps(Run.open("second"))) == ({"bbox/AP": [(39, 7)]}, {})


def test_a_teacher_that_the_trainer_holds_stays_with_its_own_run(then):
    Trainer(config("teacher")).fit()
    trainer = Trainer(config())
    trainer.teacher = Net()
    trainer.teacher.load_state_dict(torch.load("teacher/model_final.pth")["model"])
    trainer.fit()
    evaluate(trainer.teacher, 7, "test")
    assert (aps(Run.open("teacher"))["test/bbox/AP"], aps(Run.open("out"))) == ([(39, 7)], TRAINED)


def test_an_untracked_trainings_checkpoints_make_one_curve_in_its_directory(then):
    plain_loop()
    shutil.rmtree("out/tracking")
    for file in ("model_0000019", "model_final"):
        then()
        default_setup(config(), None)
        evaluate(loaded(f"out/{file}.pth"), len(file))
    assert [aps(run) for run in runs()] == [{"bbox/AP": [(19, 13), (39, 11)]}]


def test_neither_inference_mode_nor_a_broken_config_in_sight_costs_a_result():
    with track():
        Trainer(config()).fit()
        with torch.inference_mode():
            model = loaded("out/model_0000019.pth")
            unrelated = OmegaConf.create({"output_dir": "${nowhere}", "train": "${nowhere}"})
            assert inference_on_dataset(model, [[{}]], Score(7, "test")) and len(unrelated) == 2
    assert aps(Run.open("out"))["test/bbox/AP"] == [(19, 7)]


def test_a_model_finds_its_run_in_a_renamed_directory():
    with track():
        model = Trainer(config()).fit()
        os.rename("out", "best")
        evaluate(model, 7, "test")
    assert aps(Run.open("best"))["test/bbox/AP"] == [(39, 7)] and not os.path.exists("out")


@pytest.mark.parametrize("how", ["resumes", "goes on", "starts late"])
def test_a_loop_may_set_its_first_iteration_after_entering_its_storage(how):
    with track():
        plain_loop(writers=[writer := JSONWriter(os.makedirs("out") or "out/metrics.json")])
        if how == "resumes":
            loaded("out/model_final.pth")
        with EventStorage() as storage:
            for storage.iter in range(30 if how == "starts late" else 40, 60):
                storage.put_scalar("total_loss", 1)
            writer.write()
    assert [iterations(run) for run in runs()] == (
        [[19, 39], [59]] if how == "starts late" else [[19, 39, 59]]
    )


def test_the_model_of_an_interrupted_cell_is_evaluated_in_its_run():
    trainer = Trainer(config(), raising(30, KeyboardInterrupt()))
    with suppress(KeyboardInterrupt), track():
        trainer.fit()
    with track():
        evaluate(trainer.model, 7)
    assert [(run.status, aps(run)) for run in runs()] == [("stopped", {"bbox/AP": [(19, 60), (30, 7)]})]


def test_other_weights_in_the_model_of_an_interrupted_cell_are_strangers():
    with track():
        trainer = Trainer(config(), raising(30, KeyboardInterrupt()))
        with suppress(KeyboardInterrupt):
            trainer.fit()
        trainer.model.load_state_dict(Net().state_dict())
        evaluate(trainer.model, 7)
    assert [aps(run)["bbox/AP"] for run in runs()] == [[(19, 60)], [(0, 7)]]


def test_only_the_baseline_of_the_same_weights_is_joined_by_the_training():
    with track():
        trainer = Trainer(config())
        evaluate(trainer.model, 1)
        evaluate(Net(), 2)
        trainer.fit()
    assert [aps(run)["bbox/AP"] for run in runs()] == [[(0, 1), (19, 60), (40, 60)], [(0, 2)]]


def test_a_second_stage_continues_the_first_and_leaves_an_earlier_job_alone():
    with suppress(RuntimeError), track():
        plain_loop(stop=200, each_step=raising(110, RuntimeError()))
    new_process()
    with track():
        model = plain_loop(saves=False)
    with track():
        plain_loop(model=model, start=40, stop=80, saves=False)
    assert [(run.status, iterations(run)) for run in runs()] == [
        ("failed", [19, 39, 59, 79, 99]),
        ("completed", [19, 39, 59, 79]),
    ]


@pytest.mark.parametrize("reloads", [True, False])
def test_a_stage_in_another_used_directory_abandons_nothing(reloads):
    with track():
        plain_loop("second", stop=80)
        model = Trainer(config("first")).fit()
        trainer = Trainer(config("second", "SOLVER.MAX_ITER", 60))
        trainer.start_iter = 40
        if reloads:
            plain_loop("second", loaded("first/model_final.pth"), 40, 60)
        else:
            trainer.model = model
            trainer.train()
    assert [iterations(run) for run in runs("second")] == [[19, 39, 59, 79], [59]]
    assert iterations(Run.open("first")) == [19, 39]


def test_a_resume_follows_its_own_checkpoint_and_not_a_teacher_that_is_loaded_later(then):
    plain_loop(stop=60)
    shutil.copy("out/model_0000039.pth", "out/student.pth")
    plain_loop(stop=20)
    then()
    student, _ = loaded("out/student.pth"), loaded("out/model_final.pth")
    plain_loop(model=student, start=40, stop=80)
    assert [iterations(run) for run in runs()] == [[19, 39, 59, 79], [19]]


def test_a_resume_passes_over_a_later_run_that_only_evaluates(then):
    plain_loop(saves=False)
    evaluate(Net(), 1)
    then()
    plain_loop(start=40, stop=60, saves=False)
    assert iterations(runs()[0]) == [19, 39, 59] and len(runs()) == 2


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("ours", [True, False])
def test_a_loop_with_a_storage_for_each_epoch_or_step_is_one_training(steps, ours):
    os.mkdir("out")
    with ExitStack() as block:
        if not ours:
            block.enter_context(track())
        writer = TensorBoardWriter("out") if ours else JSONWriter("out/metrics.json")
        for first in range(0, 100, steps):
            plain_loop(start=first, stop=first + steps, saves=False, writers=[writer])
        writer.close()
    assert [(run.status, iterations(run)) for run in runs()] == [("completed", [19, 39, 59, 79, 99])]
    assert len(find_runs("out")[0].segments()) == 2


def test_writers_on_two_directories_record_two_runs():
    plain_loop(writers=[TensorBoardWriter("a"), TensorBoardWriter("b")], saves=False)
    assert iterations(Run.open("a")) == iterations(Run.open("b")) == [19, 39]


@pytest.mark.parametrize("storage_first", [True, False])
@pytest.mark.parametrize("tracked", [True, False])
def test_a_trainer_with_its_own_train_is_described_and_ended(storage_first, tracked):
    class Own(Trainer):
        def build_writers(self):
            return super().build_writers() + ([] if tracked else [TensorBoardWriter(self)])

        def train(self):
            storage_first or self.before_train()
            with EventStorage(0) as self.storage:
                storage_first and self.before_train()
                for self.iter in range(40):
                    self.before_step(), self.run_step(), self.after_step()
                self.iter += 1
                self.after_train()

    with track(disabled=False) if tracked else ExitStack():
        Own(config()).train()
        assert (Run.open("out").status, aps(Run.open("out"))) == ("completed", TRAINED)
    (segment,) = find_runs("out")[0].segments()
    assert segment.start.max_iteration == 40 and len(list(segment.records("config"))) == 1


def test_a_trainer_whose_writers_are_closed_is_followed_when_it_trains_again():
    class Writing(Trainer):
        def build_writers(self):
            return [TensorBoardWriter(self, checkpoints="all")]

    trainer = Writing(config("out", "SOLVER.MAX_ITER", 60))
    trainer._hooks = [
        hook for hook in trainer._hooks if not isinstance(hook, EvalHook)
    ]  # It works only once.
    for trainer.start_iter, trainer.max_iter in ((0, 40), (40, 60)):
        trainer.train()
    assert [iterations(run) for run in runs()] == [[19, 39, 59]]
    assert "model_0000059" in [checkpoint.name for checkpoint in events(records.Checkpoint)]


@pytest.mark.parametrize(
    ("name", "is_training"),
    [
        *((name, True) for name in ("retrieval_loss", "objective", "latest_Loss", "train/nll")),
        *((name, False) for name in ("val_loss", "validation/loss", "rpn/num_pos_anchors")),
    ],
)
def test_a_loop_without_a_writer_trains_if_it_puts_values_of_its_own(caplog, name, is_training):
    with track() as run, EventStorage() as storage:
        for _ in range(40):
            storage.put_scalar(name, 1)
            storage.step()
    assert run.metrics().get(name) == ([(19, 1), (39, 1)] if is_training else None)
    assert caplog.text.count("nothing was recorded: a loop moved") == (not is_training)


def test_a_loop_without_gradients_is_no_training():
    with track():
        plain_loop()
        with EventStorage() as storage, torch.no_grad():
            for storage.iter in range(40):
                storage.put_scalar("loss", 1)
    assert len(runs()) == 1


def test_a_run_of_the_first_release_is_found_by_its_checkpoints(then):
    Trainer(config()).fit()
    for note in Path("out").glob("tracking/*/saved/*.json"):
        content = json.loads(note.read_text())
        note.write_text(json.dumps({key: content[key] for key in ("time", "iteration", "weights")}))
    Trainer(config("out", "SOLVER.MAX_ITER", 10)).fit()
    then()
    evaluate(loaded("out/model_0000019.pth"), 7, "test")
    plain_loop(model=loaded("out/model_0000039.pth"), start=40, stop=60)
    first, second = runs()
    assert (aps(first)["test/bbox/AP"], iterations(first), iterations(second)) == (
        [(19, 7)],
        [19, 39, 59],
        [9],
    )


def unreadable(run):
    """The tests may run as root, who can read a file with any permissions."""
    (run / "000009.jsonl").mkdir(parents=True)


def test_a_run_that_cannot_be_read_is_skipped_with_one_message(caplog, capsys):
    unreadable(Path("journal/20990101-000000-00000000"))
    for start in (0, 40):
        with track(journal_dir="journal"):
            plain_loop(start=start, stop=start + 40, saves=False)
        new_process()
    assert [iterations(run) for run in runs("journal")] == [[19, 39, 59, 79]]
    assert main(["status", "journal"]) == 0 and Run.open("out").id in capsys.readouterr().out
    assert caplog.text.count("Skipping a run that cannot be read") == 1


def test_a_resume_whose_run_cannot_be_read_does_not_take_an_older_one():
    with track():
        plain_loop(stop=80)
        plain_loop()
    unreadable(find_runs("out")[-1].path)
    new_process()
    with track():
        plain_loop(model=loaded("out/model_final.pth"), start=40, stop=60)
    assert [iterations(run) for run in runs()] == [[19, 39, 59, 79], [59]]
