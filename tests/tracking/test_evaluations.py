"""Under `track`, each evaluation keeps its own name and iteration, whatever else is evaluated."""

import os

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, inference_on_dataset

from d2_tracking import Run, track
from d2_tracking.journal import records
from tests.features.reports import scenes
from tests.support import toy
from tests.support.scripts import runs

pytestmark = pytest.mark.usefixtures("in_process")


class Score(DatasetEvaluator):
    """Like many people's own, it does not know its data set."""

    def __init__(self, value):
        self.value = value

    def evaluate(self):
        return {"bbox": {"AP": self.value, "AP50": 0.0, "APs": float("nan")}}


def evaluate(dataset_name, value, model=lambda inputs: inputs):
    return inference_on_dataset(model, [[{}]], Score(value))


def config(*test_sets, directory="out"):
    cfg = get_cfg()
    cfg.OUTPUT_DIR, cfg.DATASETS.TEST = directory, test_sets
    return cfg


def evaluate_checkpoint(cfg, checkpoint, dataset, value):
    with track():
        default_setup(cfg, None)
        DetectionCheckpointer(toy.Line(0)).load(checkpoint)
        evaluate(dataset, value)


def scores(directory, id=None):
    return {name: found for name, found in Run.open(directory, id).metrics().items() if name.endswith("/AP")}


@pytest.mark.parametrize("configured", [("val",), ()])
def test_a_later_job_on_another_data_set_leaves_the_runs_own_curve_alone(tmp_path, configured):
    with track():
        toy.ToyTrainer("out", cfg=config(*configured), evaluate=lambda: evaluate("val", 1)).fit()
    evaluate_checkpoint(config("test"), "out/model_0000019.pth", "test", 2)
    evaluate_checkpoint(config("test", "val"), "out/model_0000039.pth", "val", 1)
    assert scores(tmp_path / "out") == {"bbox/AP": [(19, 1), (40, 1)], "test/bbox/AP": [(19, 2)]}


def test_the_trainers_test_method_needs_neither_set_up_nor_evaluators_that_know_their_set(tmp_path):
    class Trainer(DefaultTrainer):
        build_test_loader = classmethod(lambda cls, cfg, name: [[{}]])
        build_evaluator = classmethod(lambda cls, cfg, name: Score(len(name)))

    with track():
        Trainer.test(config("val", "test"), lambda inputs: inputs)
    assert scores(tmp_path / "out") == {"val/bbox/AP": [(0, 3)], "test/bbox/AP": [(0, 4)]}


def test_evaluations_of_one_iteration_neither_hide_nor_replace_each_other(tmp_path):
    def each_step(trainer):
        if trainer.iter == 19:
            evaluate("test", 0)  # The very scores of the one that `EvalHook` puts.
            evaluate("val", 7)  # A second model.
        if trainer.iter == 25:
            trainer.storage.put_scalar("bbox/AP", evaluate("val", 8)["bbox"]["AP"], smoothing_hint=False)
        if trainer.iter == 27:
            results = evaluate("val", 9)["bbox"]
            trainer.storage.put_scalars(**{f"mine/{name}": value for name, value in results.items()})

    with track():
        arguments = {"each_step": each_step, "evaluate": lambda: evaluate("val", 0)}
        toy.ToyTrainer("out", cfg=config("val"), **arguments).fit()
    assert scores(tmp_path / "out") == {
        "bbox/AP": [(19, 0), (25, 8), (40, 0)],
        "test/bbox/AP": [(19, 0)],
        "bbox_2/AP": [(19, 7)],
        "mine/AP": [(27, 9)],
    }
    assert 25 in dict(Run.open(tmp_path / "out").metrics()["bbox/AP50"])


@pytest.mark.parametrize("renamed", [False, True])
def test_a_second_model_gets_a_report_of_its_own_and_one_that_finds_nothing_scores_0(
    tmp_path, scenes_set, renamed
):
    cfg = config("scenes")
    cfg.MODEL.MASK_ON = True

    def both():
        coco = COCOEvaluator("scenes", kpt_oks_sigmas=scenes.SIGMAS)
        first = scenes.evaluate(coco, scenes.Model(answer=lambda record: []))
        return {**scenes.evaluate(coco), **({"student": first} if renamed else {})}

    with track():
        toy.ToyTrainer("out", cfg=cfg, max_iter=20, evaluate=both).fit()
    run = Run.open(tmp_path / "out")
    best = max(run.per_class("scenes"), key=lambda row: row["AP"] or 0)
    assert best["AP"] == pytest.approx(run.metrics()[f"bbox/AP-{best['class']}"][0][1]) and best["AP"] > 0
    for task in ("student/bbox", "student/segm") if renamed else ("bbox_2", "segm_2"):
        assert {row["AP"] for row in run.per_class("scenes", task) if row["instances"]} == {0}


@pytest.mark.parametrize("by_the_trainer", [True, False])
def test_a_baseline_never_brings_another_jobs_iteration_into_a_training(tmp_path, by_the_trainer):
    torch.save({"model": toy.Line(0).state_dict(), "iteration": 999}, "pretrained.pth")
    with track():
        trainer = toy.ToyTrainer("out")
        if by_the_trainer:
            trainer.checkpointer.resume_or_load("pretrained.pth", resume=False)
        else:
            DetectionCheckpointer(trainer.model).load("pretrained.pth")
        evaluate("val", 50)
        trainer.train(0, 40)
    found = [scores(tmp_path / "out", run.id)["bbox/AP"] for run in runs()]
    trained = [(19, 4.75), (40, 10)]
    assert found == ([[(0, 50), *trained]] if by_the_trainer else [[(999, 50)], trained])


def test_a_checkpoint_in_a_linked_folder_and_with_no_iteration_is_offered_and_found_again(tmp_path):
    def save(trainer):
        if trainer.iter == 14:
            DetectionCheckpointer(trainer.model, "out/linked").save("model_best")

    os.makedirs("out")
    os.makedirs("scratch")
    os.symlink("../scratch", "out/linked")
    with track():
        toy.ToyTrainer("out", each_step=save).fit()
    evaluate_checkpoint(config("val"), "out/linked/model_best.pth", "val", 5)
    assert scores(tmp_path / "out")["bbox/AP"][0] == (14, 5)
    folder, offered = scenes.recorded(tmp_path / "out", (records.Checkpoint,))
    assert (folder / offered[0].path).samefile(tmp_path / "scratch/model_best.pth")


def test_weights_are_known_however_they_were_loaded_and_strangers_stay_out_of_the_run(tmp_path):
    with track():
        toy.ToyTrainer("out").fit()
    model, stranger = toy.Line(0), toy.Line(0)
    model.load_state_dict(torch.load("out/model_0000019.pth")["model"])
    with track():
        default_setup(config("val"), None)
        for value in (1, 2, 1):
            evaluate("test", value, model)
        evaluate("val", 3, stranger)
    trained, other = (scores(tmp_path / "out", run.id) for run in runs())
    assert trained == {
        "bbox/AP": [(19, 4.75), (40, 10)],
        "test/bbox/AP": [(19, 1)],
        "test/bbox_2/AP": [(19, 2)],
    }
    assert other == {"bbox/AP": [(0, 3)]}


def test_trainings_in_one_block_keep_their_own_final_results(tmp_path):
    with track():
        toy.ToyTrainer("out", max_iter=20).fit()
        toy.ToyTrainer("out", max_iter=20, offset=100).fit()
        toy.ToyTrainer("out", max_iter=40, offset=100).fit(resume=True)
    assert scores(tmp_path / "out") == {"bbox/AP": [(20, 105), (40, 110)]}
    offered = scenes.recorded(tmp_path / "out", (records.Checkpoint,))[1]
    assert [each.metrics["bbox/AP"] for each in offered] == [105, 110]
