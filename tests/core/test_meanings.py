"""A name keeps one meaning, the same weights are held against themselves, and idle resumes change nothing."""

import json
import os
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from detectron2.config import LazyConfig
from detectron2.engine import BestCheckpointer, CallbackHook, default_setup
from detectron2.evaluation import COCOEvaluator

from d2_tracking import Run, TensorBoardWriter, compare, track
from d2_tracking.capture.facts import ConfigSnapshot
from d2_tracking.cli import main
from d2_tracking.journal import records
from d2_tracking.journal.folder import RunFolder, find_runs
from d2_tracking.journal.meanings import Definition, EvaluationNames, Meaning
from d2_tracking.util import digest
from tests.features.reports import scenes
from tests.support.in_process import new_process
from tests.support.scripts import (
    Net,
    Score,
    Trainer,
    aps,
    config,
    evaluate,
    events,
    labelled_loader,
    legend,
    loaded,
    plain_loop,
    raising,
    runs,
)

pytestmark = pytest.mark.usefixtures("in_process")


def job(*opts, out="out", labels=0, score=None, writer_alone=False, each_step=lambda at: None, **options):
    """A process that trains or resumes. Its AP is `score`, which may be an error, or else its test size."""

    class Own(Trainer):
        build_test_loader = classmethod(lambda cls, cfg, name: labelled_loader(labels))

        @classmethod
        def build_evaluator(cls, cfg, name):
            return Score(cfg.INPUT.MIN_SIZE_TEST if score is None else score, name)

        def build_writers(self):
            return [TensorBoardWriter(self)] if writer_alone else super().build_writers()

    new_process()
    with nullcontext() if writer_alone else track(**options), suppress(KeyError):
        Own(config(out, *opts), each_step).fit(resume=True)


def eval_only(checkpoint, value, *opts, out="out", labels=0):
    new_process()
    with track():
        default_setup(config(out, *opts), None)
        evaluate(loaded(f"{out}/{checkpoint}.pth"), value, labels=labels)


def shown(capsys, out="out"):
    capsys.readouterr()
    assert main(["show", out]) == 0
    return " ".join(capsys.readouterr().out.split())


LONGER = ("SOLVER.MAX_ITER", 80)
EITHER_WAY = pytest.mark.parametrize("writer_alone", [False, True], ids=["track", "writer"])


def test_corrected_labels_get_a_curve_of_their_own_and_are_never_the_best(capsys, caplog):
    job("TEST.EVAL_PERIOD", 0)
    eval_only("model_0000019", 70, labels=1)
    eval_only("model_final", 80, labels=1)
    eval_only("model_0000019", 50, labels=0)
    run = Run.open("out")
    assert aps(run) == {"bbox/AP": [(19, 50), (40, 60)], "bbox_2/AP": [(19, 70), (39, 80)]}
    assert run.summary["bbox/AP_best"] == 60
    digests = {row["name"]: row["labels"] for row in legend()}
    assert digests == {
        "bbox": run.datasets["val"]["digest"][:8],
        "bbox_2": run.datasets["val (2)"]["digest"][:8],
    }
    assert "bbox_2 stands for model_final.pth on val, with other labels." in caplog.text
    assert f"bbox_2: other labels (val {digests['bbox_2']})" in shown(capsys)
    assert "bbox_2: other labels" in run._repr_html_()


@EITHER_WAY
@pytest.mark.parametrize("period", [20, 1])
@pytest.mark.parametrize(
    ("opts", "labels"),
    [(("INPUT.MAX_SIZE_TEST", 99), 0), ((), 1), (("DATASETS.TEST", ("other",)), None)],
    ids=["settings", "labels", "data set"],
)
def test_a_resume_that_measures_otherwise_begins_another_curve(opts, labels, period, writer_alone):
    job("TEST.EVAL_PERIOD", period, labels=None if labels is None else 0, writer_alone=writer_alone)
    job("TEST.EVAL_PERIOD", period, *LONGER, *opts, labels=labels, score=7, writer_alone=writer_alone)
    found = aps(Run.open("out"))
    assert {name: {value for _, value in points} for name, points in found.items()} == {
        "bbox/AP": {60},
        "bbox_2/AP": {7},
    }
    assert events(records.Checkpoint)[-1].metrics["bbox_2/AP"] == 7


def test_results_of_an_evaluation_that_is_not_seen_have_the_settings_of_the_config(capsys):
    class Unseen(Trainer):
        test = classmethod(lambda cls, cfg, model: {"bbox": {"AP": cfg.INPUT.MIN_SIZE_TEST}})

    for opts in ((), (*LONGER, "INPUT.MIN_SIZE_TEST", 30)):
        with track():
            Unseen(config("out", *opts)).fit(resume=True)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(59, 30), (80, 30)]}
    assert "bbox_2: INPUT.MIN_SIZE_TEST = 30, not 60" in shown(capsys)


@EITHER_WAY
def test_a_resume_with_other_training_settings_or_paths_goes_on_with_the_curve(writer_alone):
    def opts(attempt):
        return "SOLVER.BASE_LR", 0.001 / attempt, "MODEL.BACKBONE.NAME", f"/scratch/job{attempt}/words.npy"

    job(*opts(1))
    job(*LONGER, *opts(2), writer_alone=writer_alone)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60), (59, 60), (80, 60)]}


def test_a_writer_alone_records_the_test_set_and_no_result_that_the_script_keeps_to_itself():
    class Own(Trainer):
        def build_writers(self):
            return [TensorBoardWriter(self), TensorBoardWriter("second")]

        def test(self, cfg, model):
            return {"bbox": {"AP": super().test(cfg, model)["bbox"]["AP"]}}

    trainer = Own(config(), lambda at: at == 5 and evaluate(trainer.model, 7, "test", labels=3))
    trainer.fit()
    assert aps(Run.open("out")) == aps(Run.open("second")) == {"bbox/AP": [(19, 60), (40, 60)]}
    assert Run.open("out").datasets["test"]["objects"] == 1 and "bbox/AP50" not in Run.open("out").metrics()


def test_a_function_in_a_lazy_config_is_the_same_at_each_load():
    Path("base.py").write_text("model = dict(norm=lambda channels: None)")
    Path("top.py").write_text("from .base import model")
    first, second = (ConfigSnapshot(LazyConfig.load("top.py")).parameters for _ in range(2))
    assert "<lambda>" in first["model.norm"]
    assert not Meaning(settings=first).changed_keys(Meaning(settings=second))
    in_a_rank = Meaning(settings={"model.norm": "__mp_main__.norm"})
    assert not in_a_rank.changed_keys(Meaning(settings={"model.norm": "__main__.norm"}))
    assert in_a_rank.changed_keys(Meaning(settings={"model.norm": "__main__.other"}))


def test_a_requeued_teacher_and_student_add_nothing():
    class Both(Trainer):
        def test(self, cfg, model):
            return {"bbox_student": evaluate(model, 1)["bbox"], **evaluate(self.teacher, 2)}

    for _ in range(2):
        new_process()
        with track():
            trainer = Both(config())
            trainer.teacher = Net()
            trainer.checkpointer.model = torch.nn.ModuleList([trainer.teacher, trainer.model])
            trainer.fit(resume=True)
    assert aps(Run.open("out")) == {"bbox_student/AP": [(19, 1), (40, 1)], "bbox/AP": [(19, 2), (40, 2)]}


def test_a_first_look_with_other_settings_does_not_take_the_trainings_name():
    with track():
        trainer = Trainer(config())
        evaluate(trainer.model, 7, cfg=config("out", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7))
        trainer.fit()
    assert [aps(run) for run in runs()] == [{"bbox/AP": [(0, 7)]}, {"bbox/AP": [(19, 60), (40, 60)]}]


@pytest.mark.parametrize(
    ("key", "agrees"), [("MODEL.ROI_HEADS.NUM_CLASSES", True), ("INPUT.MIN_SIZE_TEST", False)]
)
def test_an_imported_config_may_lack_what_the_script_has_set_later(key, agrees):
    names = EvaluationNames(RunFolder(Path("run")))
    assert names.claim(Definition(["bbox"], Meaning(settings={key: 80}), is_imported=True))
    assert names.claim(Definition(["bbox"], Meaning(settings={key: 3}))) == agrees


def test_a_scripts_name_does_not_pass_to_another_model_in_a_resume():
    class Averaged(Trainer):
        def test(self, cfg, model):
            return evaluate(Net(), 7)

    job()
    with track():
        Averaged(config("out", *LONGER)).fit(resume=True)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(59, 7), (80, 7)]}


def test_an_average_that_takes_over_within_a_training_keeps_the_scripts_name_across_resumes():
    class Averaged(Trainer):
        def test(self, cfg, model):
            return evaluate(model if self.iter < 20 else Net(), 7)

    for opts in ((), LONGER):
        new_process()
        with track():
            Averaged(config("out", *opts)).fit(resume=True)
    assert list(aps(Run.open("out"))) == ["bbox/AP"]


@EITHER_WAY
@pytest.mark.parametrize(("again", "further"), [(60, {}), (60.004, {}), (60.1, {"bbox_2/AP": [(39, 60.1)]})])
@pytest.mark.parametrize("checkpoint", ["model_final", "model_0000039"])
def test_the_final_weights_are_held_against_their_evaluation(
    checkpoint, again, further, writer_alone, capsys
):
    job(writer_alone=writer_alone)
    if checkpoint != "model_final":
        job(*LONGER, writer_alone=writer_alone)
    before = aps(Run.open("out"))
    eval_only(checkpoint, again)
    assert aps(Run.open("out")) == before | further
    assert ("bbox_2: a further result for the same weights" in shown(capsys)) == bool(further)


def test_a_best_model_of_the_final_weights_is_the_final_model():
    trainer = Trainer(config("out", "TEST.EVAL_PERIOD", 0))
    trainer.register_hooks([BestCheckpointer(0, trainer.checkpointer, "bbox/AP")])
    with track():
        trainer.fit()
    for checkpoint in ("model_final", "model_best"):
        eval_only(checkpoint, 5, "INPUT.MIN_SIZE_TEST", 30)
    assert aps(Run.open("out")) == {"bbox/AP": [(40, 60)], "bbox_2/AP": [(39, 5)]}


@pytest.mark.parametrize(("again", "further"), [(60, {}), (7, {"bbox_2/AP": [(20, 7)]})])
def test_a_resume_that_first_evaluates_its_checkpoint_is_held_against_that(again, further):
    job(each_step=raising(25, KeyError()))
    trainer = Trainer(config())
    trainer.register_hooks([CallbackHook(before_train=lambda trainer: evaluate(trainer.model, again))])
    with track():
        trainer.fit(resume=True)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)]} | further


def test_a_repeat_adds_a_report_only_where_there_is_none(scenes_set):
    job(writer_alone=True)
    for has_report in (False, True, True):
        new_process()
        with track(evaluation_report=has_report):
            loaded("out/model_final.pth")
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))
    tables = [each.name for each in events(records.Table) if each.name.endswith("per class")]
    assert tables == ["scenes/bbox/per class"]
    assert sum("scenes/bbox/AP" in each.values for each in events(records.Scalars)) == 1


def test_a_data_sets_only_evaluation_is_found_whatever_its_number(scenes_set):
    def evaluate_at(size):
        new_process()
        with track():
            default_setup(config("out", "INPUT.MIN_SIZE_TEST", size), None)
            loaded("out/model_final.pth")
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))

    job()
    evaluate_at(30)
    run = Run.open("out")
    assert run.per_class("scenes") == run.per_class("scenes", "bbox_2") != []
    assert run.table("scenes/bbox/errors") == run.table("scenes/bbox_2/errors") != []
    evaluate_at(45)
    for task in ("bbox", "bbox_4", "segm"):
        with pytest.raises(KeyError, match="It has: scenes/bbox_2, scenes/bbox_3"):
            run.per_class("scenes", task)


def test_a_numbered_evaluation_does_not_stand_in_for_one_without_a_report(scenes_set):
    for size, has_report in ((60, False), (30, True)):
        with track(evaluation_report=has_report):
            default_setup(config("out", "INPUT.MIN_SIZE_TEST", size, "DATASETS.TEST", ("scenes",)), None)
            loaded("out/model_final.pth") if has_report else plain_loop()
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))
    with pytest.raises(KeyError, match="It has: scenes/bbox_2"):
        Run.open("out").per_class("scenes")


@EITHER_WAY
def test_a_resume_with_no_step_left_changes_nothing(writer_alone):
    def state():
        run = Run.open("out")
        origins = [each for segment in find_runs("out")[0].segments() for each in segment.records("origin")]
        return run.status, run.metrics(), run.config, run.checkpoints, events(records.Checkpoint), origins

    job(writer_alone=writer_alone)
    before = state()
    job("DATASETS.TRAIN", ("other",), writer_alone=writer_alone)
    job("SOLVER.MAX_ITER", 20, score=60.001, writer_alone=writer_alone)
    job(score=KeyError(), writer_alone=writer_alone)
    assert state() == before and find_runs("out")[0].trainings()[-1].start.max_iteration == 40

    job(*LONGER, writer_alone=writer_alone)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60), (59, 60), (80, 60)]}


@EITHER_WAY
def test_a_resume_with_no_step_left_numbers_another_result(writer_alone):
    job(writer_alone=writer_alone)
    for _ in range(2):
        job("INPUT.MIN_SIZE_TEST", 30, writer_alone=writer_alone)
    assert aps(Run.open("out")) == {"bbox/AP": [(19, 60), (40, 60)], "bbox_2/AP": [(40, 30)]}
    assert Run.open("out").config["INPUT.MIN_SIZE_TEST"] == 60


def test_a_resume_with_no_step_left_abandons_nothing():
    job()
    Path("out/last_checkpoint").write_text("model_0000019.pth")
    before = Run.open("out").metrics()
    job("SOLVER.MAX_ITER", 20)
    assert Run.open("out").metrics() == before


@EITHER_WAY
def test_the_config_of_a_resume_counts_from_its_first_step(writer_alone):
    job(writer_alone=writer_alone)
    job(*LONGER, "SOLVER.IMS_PER_BATCH", 999, each_step=raising(40, KeyError()), writer_alone=writer_alone)
    assert (Run.open("out").status, Run.open("out").config["SOLVER.IMS_PER_BATCH"]) == ("failed", 16)
    job(*LONGER, "SOLVER.IMS_PER_BATCH", 8, each_step=raising(41, KeyError()), writer_alone=writer_alone)
    assert Run.open("out").config["SOLVER.IMS_PER_BATCH"] == 8


@EITHER_WAY
@pytest.mark.parametrize("was_offered", [True, False])
def test_a_job_that_only_makes_up_for_the_final_evaluation_completes_the_run(was_offered, writer_alone):
    job("TEST.EVAL_PERIOD", 0, score=KeyError(), checkpoints="best" if was_offered else "none")
    assert Run.open("out").status == "failed"
    for _ in range(2):
        job("TEST.EVAL_PERIOD", 0, writer_alone=writer_alone)
    run = Run.open("out")
    assert (run.status, aps(run)) == ("completed", {"bbox/AP": [(40, 60)]})
    offered = [each.metrics.get("bbox/AP") for each in events(records.Checkpoint)]
    assert offered == [None] * was_offered + [60]
    assert run.checkpoints[-1]["metrics"]["bbox/AP"] == 60


def test_a_final_model_without_a_score_gets_that_of_a_later_job():
    with track():
        default_setup(config(), None)
        plain_loop()
    for _ in range(2):
        eval_only("model_final", 7, "SOLVER.MAX_ITER", 12345)
    first, second = events(records.Checkpoint)
    assert (first.metrics, second.metrics["bbox/AP"], second.config) == ({}, 7, first.config)


def test_early_stopping_counts_anew_on_other_labels_and_keeps_the_earlier_best_model(caplog):
    job(score=90, patience=3)
    earlier = Path("out/model_best.pth").read_bytes()
    job("SOLVER.MAX_ITER", 100, labels=1, score=50, patience=3)
    run = Run.open("out")
    assert run.reason == "" and "bbox/AP has another meaning now, as bbox_2/AP" in caplog.text
    assert Path(f"out/model_best-{run.id}.pth").read_bytes() == earlier
    best = [each for each in events(records.Checkpoint) if each.name == "model_best"][-1]
    assert (best.iteration, best.metrics["bbox_2/AP"], "bbox/AP" in best.metrics) == (59, 50, False)

    job("SOLVER.MAX_ITER", 200, labels=1, score=50, patience=3)
    assert "not improved on 50 (iteration 59)" in Run.open("out").reason


def test_only_equal_meanings_are_compared():
    for out in "ab":
        job(out=out)
    eval_only("model_final", 10, "INPUT.MIN_SIZE_TEST", 30, out="a")
    eval_only("model_final", 20, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7, out="b")
    eval_only("model_final", 11, "INPUT.MIN_SIZE_TEST", 30, out="b")
    eval_only("model_final", 30, out="a")  # Nothing tells why these two differ from the first result.
    eval_only("model_final", 33, out="b")
    eval_only("model_final", 40, out="a", labels=1)
    eval_only("model_final", 44, out="b", labels=2)
    differences = compare("a", "b").to_dict()["differences"]
    assert [(each["task"], each["AP"]) for each in differences] == [("bbox", 0), ("bbox_2", 1)]


def test_runs_whose_own_configs_test_differently_are_compared():
    job(out="a")
    job("INPUT.MIN_SIZE_TEST", 30, out="b")
    assert [each["AP"] for each in compare("a", "b").to_dict()["differences"]] == [-30]


def test_the_names_of_a_format_2_journal_keep_their_meaning(capsys):
    job()
    eval_only("model_final", 10, "INPUT.MIN_SIZE_TEST", 30)
    directory = find_runs("out")[0].path / "evaluations"
    shutil.rmtree(directory)
    os.mkdir(directory)
    for name, differences in (("bbox", ""), ("bbox_2", "INPUT.MIN_SIZE_TEST = 30, not 60")):
        content = {"names": [name], "dataset": "val", "weights": "model_final.pth", "command": ""}
        content |= {"differences": differences, "model": "", "is_plain": not differences}
        (directory / f"{digest(name)}.json").write_text(json.dumps(content))
    assert "bbox_2: INPUT.MIN_SIZE_TEST = 30, not 60" in shown(capsys)

    eval_only("model_0000019", 12, "INPUT.MIN_SIZE_TEST", 45)
    eval_only("model_0000019", 9, "INPUT.MIN_SIZE_TEST", 30)
    job(*LONGER)
    assert aps(Run.open("out")) == {
        "bbox/AP": [(19, 60), (40, 60), (59, 60), (80, 60)],
        "bbox_2/AP": [(19, 9), (39, 10)],
        "bbox_3/AP": [(19, 12)],
    }
