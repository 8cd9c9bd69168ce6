"""An imported job's results are named by the rules of a tracked one."""

import math

import pytest

from d2_tracking import compare
from tests.importing.output import Output
from tests.support.scripts import aps

FINAL = 30.123456
SMALL = {"INPUT": {"MIN_SIZE_TEST": 400}}


def resume_with_no_step_left(out, score, **setup):
    out.start(60, load=f"{out.path}/model_final.pth", **setup).log("Total training time: 0:00:00")
    out.evaluate(score).row(61, **{"bbox/AP": score, "bbox/APs": math.nan})


def imported_twice(out):
    out.imported()
    before = repr(out.records())
    (run,) = out.imported()
    assert repr(out.records()) == before
    return run


@pytest.mark.parametrize(("again", "further"), [(FINAL, {}), (30.125, {}), (31, {"bbox_2/AP": [(59, 31)]})])
def test_the_final_weights_are_held_against_their_evaluation(again, further):
    out = Output().start().write(19, 39).finish(FINAL)
    out.setup(load="out/model_final.pth", eval_only=True).evaluate(again)
    assert aps(imported_twice(out)) == {"bbox/AP": [(60, FINAL)]} | further


def test_resumes_with_no_step_left_add_only_results_that_differ():
    out = Output().start().write(19, 39).finish(FINAL)
    resume_with_no_step_left(out, FINAL, DATASETS={"TRAIN": ["other"], "TEST": ["val"]})
    resume_with_no_step_left(out, 12.345678, **SMALL)
    resume_with_no_step_left(out, 12.345678, max_iter=40, **SMALL)
    out.start(60, load="out/model_final.pth").crash()
    run = imported_twice(out)
    assert aps(run) == {"bbox/AP": [(60, FINAL)], "bbox_2/AP": [(60, 12.345678)]}
    assert (run.status, run.config["INPUT.MIN_SIZE_TEST"], len(out.records("config"))) == (
        "completed",
        800,
        1,
    )


def test_a_resume_that_makes_up_for_the_final_evaluation_completes_the_run():
    out = Output().start().write(19, 39).save("model_final").write(59)
    out.log("Start inference on 5 batches", "d2.evaluation.evaluator")
    resume_with_no_step_left(out, FINAL)
    run = imported_twice(out)
    assert (run.status, aps(run)) == ("completed", {"bbox/AP": [(60, FINAL)]})
    assert run.checkpoints[-1]["metrics"]["bbox/AP"] == FINAL


def test_a_resume_at_another_test_size_begins_another_curve():
    out = Output().start().save("model_0000019").evaluate(5).write(19, **{"bbox/AP": 5}).crash()
    out.start(20, **SMALL).evaluate(6).write(39, **{"bbox/AP": 6, "bbox/AP-a/b": 1}).finish(7)
    run = imported_twice(out)
    assert aps(run) == {"bbox/AP": [(19, 5)], "bbox_2/AP": [(39, 6), (60, 7)]}
    assert run.metrics()["bbox_2/AP-a/b"] == [(39, 1)]
    differences = {row["name"]: row["config differences"] for row in run.table("evaluations")}
    assert differences == {"bbox": "", "bbox_2": "INPUT.MIN_SIZE_TEST = 400, not 800"}


def test_imported_evaluations_are_compared_by_their_meaning():
    for name, sizes in (("a", [400]), ("b", [600, 400])):
        out = Output(name).start().write(19, 39).finish(FINAL)
        for size in sizes:
            out.setup(load=f"{name}/model_final.pth", eval_only=True, INPUT={"MIN_SIZE_TEST": size})
            out.evaluate(size / 100 + len(sizes))
        out.imported()
    assert [each["AP"] for each in compare("a", "b").to_dict()["differences"]] == [0, 1]
