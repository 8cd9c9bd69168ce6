"""`model_best.pth` has the weights that earned the score, and reaches the run with that."""

import copy
import errno
from pathlib import Path

import pytest
import torch
from detectron2.engine import hooks
from torch.optim.swa_utils import AveragedModel

from d2_tracking import Run, TensorBoardWriter, track
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.overview import Overview
from d2_tracking.journal.records import Checkpoint
from tests.support import scored, scripts
from tests.support.in_process import new_process
from tests.support.scored import PEAKING, Trainer, saved

pytestmark = pytest.mark.usefixtures("in_process")


def offered(name):
    return [
        (each.iteration, each.metrics["bbox/AP"]) for each in scripts.events(Checkpoint) if each.name == name
    ]


def test_it_is_offered_with_its_score_and_last_checkpoint_never_names_it():
    named = set()
    last = Path("out/last_checkpoint")
    with track(patience=2):
        trainer = Trainer(PEAKING, each_step=lambda at: named.add(last.exists() and last.read_text()))
        trainer.fit()
    assert scripts.loaded("out/model_best.pth").weight.item() == dict(trainer.evaluated)[19]
    assert (offered("model_best")[-1], offered("model_final")) == ((19, 30), [(39, 25)])
    assert named == {False, "model_0000009.pth", "model_0000019.pth", "model_0000029.pth"}

    with track():
        scripts.evaluate(scripts.loaded("out/model_best.pth"), 7, "test")
    assert [run.metrics()["test/bbox/AP"] for run in scripts.runs()] == [[(19, 7)]]


@pytest.mark.parametrize("monitor", ["bbox/AP", "ema/bbox/AP", "teacher_AP"])
def test_it_has_the_weights_of_the_evaluation_that_gave_the_score(monitor):
    class Averaging(Trainer):
        def test(self, cfg, model):
            results, own = super().test(cfg, model), model.weight.data
            model.weight.data = torch.full_like(own, 100 + self.iter)
            results["ema"] = scripts.evaluate(model, 60 - abs(self.iter - 9))
            model.weight.data = own
            torch.nn.init.constant_((teacher := AveragedModel(model)).module.weight, 200 + self.iter)
            return results | {"teacher_AP": scripts.evaluate(teacher, 99 - abs(self.iter - 29))["bbox"]["AP"]}

    with track(save_best=True, monitor=monitor):
        (trainer := Averaging([10, 30, 20, 25])).fit()
    expected = {"bbox/AP": dict(trainer.evaluated)[19], "ema/bbox/AP": 109, "teacher_AP": 229}[monitor]
    assert scripts.loaded("out/model_best.pth").weight.item() == expected


@pytest.mark.parametrize(("scores", "best"), [([10, 20, 30], (29, 30)), ([10, 20, 15], (19, 20))])
def test_a_plain_loops_evaluation_after_training_counts_and_one_on_other_data_does_not(scores, best):
    with track(save_best=True):
        scored.plain_loop(scores)
        scripts.evaluate(scripts.loaded("out/model_final.pth"), 99, "test")
    assert (
        (saved("model_best")["iteration"], saved("model_best")["score"]) == best == offered("model_best")[-1]
    )


@pytest.mark.parametrize("is_stock", [True, False])
def test_it_is_left_to_a_script_that_keeps_its_own(is_stock, caplog):
    def save(trainer):
        if trainer.iter == 9:
            trainer.checkpointer.save("model_best", iteration=9)

    with track(patience=2):
        trainer = Trainer(PEAKING)
        stock = hooks.BestCheckpointer(10, trainer.checkpointer, "bbox/AP", mode="min")
        trainer.register_hooks([stock if is_stock else hooks.CallbackHook(after_step=save)])
        trainer.fit()
    assert saved("model_best")["iteration"] == 9 and "trainer" in saved("model_best")
    assert trainer.trained[-1] == 39 and caplog.text.count("The best model is left to") == 1


def test_a_file_that_the_script_writes_with_torch_is_left_alone_too(caplog):
    def save(trainer):
        if trainer.iter == 9:
            torch.save({"mine": True}, "out/model_best.pth")

    with track(patience=2):
        Trainer(PEAKING, extra=[hooks.CallbackHook(after_step=save)]).fit()
    assert saved("model_best") == {"mine": True} and caplog.text.count("The best model is left to") == 1


def test_a_save_that_fails_leaves_the_earlier_file_and_the_training_whole(monkeypatch, caplog):
    def save(content, file, real=torch.save):
        if content.get("score") == 30:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(content, file)

    monkeypatch.setattr(torch, "save", save)
    with track(patience=2):
        Trainer([10, 30, 5, 5, 50]).fit()
    assert saved("model_best")["score"] == 10 and not list(Path("out").glob(".draft*"))
    assert "No space left" in caplog.text and "improved on 30" in Run.open("out").reason


class Wrapper(torch.nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            self.add_module(name, member)

    def forward(self, batch):
        return next(self.children())(batch)


@pytest.mark.parametrize("evaluated", ["a wrapper", "a wrapped copy", "a member"])
def test_it_loads_where_the_final_model_does(evaluated):
    class Wrapping(Trainer):
        def build_model(self, cfg):
            model = scripts.Net()
            return Wrapper(student=model, teacher=scripts.Net()) if evaluated == "a member" else model

        def test(self, cfg, model):
            ways = {
                "a wrapper": lambda: Wrapper(tiled=model),
                "a wrapped copy": lambda: Wrapper(tiled=copy.deepcopy(model)),
                "a member": lambda: model.teacher,
            }
            return scripts.evaluate(ways[evaluated](), scored.score_at(self.scores, self.iter), cfg=cfg)

    with track(save_best=True):
        Wrapping([10, 30, 20]).fit()
    best, same = saved("model_best")["model"], saved("model_0000019")["model"]
    assert best.keys() == saved("model_final")["model"].keys()
    assert all(torch.equal(best[key], same[key]) for key in same)


@pytest.mark.parametrize("is_tracked", [True, False])
def test_an_earlier_trainings_best_model_is_kept_under_another_name(is_tracked):
    with track(save_best=True, disabled=not is_tracked):
        Trainer([60, 50]).fit()
    with track(save_best=True):
        Trainer([1, 2, 3]).fit()
    (kept,) = Path("out").glob("model_best-*.pth")
    assert (saved(kept.stem)["score"], saved("model_best")["score"]) == (60, 3)
    if is_tracked:
        assert [each["name"] for each in scripts.runs()[0].checkpoints] == [kept.stem]


def test_a_score_that_is_stuck_at_0_is_passed_over_once_another_has_a_value(caplog):
    class Masks(Trainer):
        def test(self, cfg, model):
            return {"bbox": {"AP": 0.0}, "segm": {"AP": scored.score_at(self.scores, self.iter)}}

    with track(patience=3) as run:
        (trainer := Masks([0, 0, 10, 30, 20, 20, 20, 90])).fit()
    assert (trainer.trained[-1], saved("model_best")["iteration"]) == (69, 39)
    assert saved("model_best")["monitor"] == "segm/AP" and "segm/AP has not improved on 30" in run.reason
    assert Overview(find_runs("out")[-1]).headlines == ["segm/AP", "bbox/AP"]


def all_offered():
    return [(each.name, each.metrics["bbox/AP"]) for each in scripts.events(Checkpoint)]


def with_writer(scores, *opts, resume=False, **options):
    trainer = Trainer(scores, *opts, **options)
    trainer.register_hooks([hooks.PeriodicWriter([TensorBoardWriter(trainer)])])
    trainer.fit(resume)


@pytest.mark.parametrize(
    ("scores", "opts", "expected"),
    [
        ([10, 30, 20, 25], [], [("model_0000019", 30), ("model_final", 25)]),
        ([10, 30, 20, 30], [], [("model_final", 30)]),
        ([0, 0, 0, 0], [], [("model_final", 0)]),
        ([90, 30, 20, 25], ["SOLVER.CHECKPOINT_PERIOD", 20], [("model_0000019", 30), ("model_final", 25)]),
    ],
    ids=["peak", "tie", "nothing learnt", "peak without a checkpoint"],
)
def test_with_no_hook_the_best_checkpoint_that_exists_goes_before_the_final_one(scores, opts, expected):
    with_writer(scores, *opts)
    assert all_offered() == expected


def test_the_best_checkpoint_is_offered_once_across_a_failure_and_a_resume():
    with pytest.raises(KeyError):
        with_writer([10, 30, 20, 25], each_step=scripts.raising(35, KeyError()))
    assert all_offered() == [("model_0000019", 30)]
    new_process()
    with_writer([10, 30, 20, 25], resume=True)
    assert all_offered() == [("model_0000019", 30), ("model_final", 25)]


def test_a_best_checkpoint_that_was_deleted_gives_way_to_the_next():
    with_writer([10, 30, 26, 25], each_step=lambda at: at == 35 and Path("out/model_0000019.pth").unlink())
    assert all_offered() == [("model_0000029", 26), ("model_final", 25)]


def test_a_later_evaluation_uploads_nothing_that_the_training_kept_back():
    with track(checkpoints="none"):
        Trainer([10, 30, 20]).fit()
    new_process()
    with track():
        scripts.evaluate(scripts.loaded("out/model_final.pth"), 7, "test")
    assert all_offered() == []
