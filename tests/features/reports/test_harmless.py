"""A report keeps nobody waiting, and says so when it fails or cannot be made."""

import gc
import os
import signal
import threading
import time
import weakref
from logging import INFO

import pytest
import torch
from detectron2.evaluation import COCOEvaluator, RotatedCOCOEvaluator
from detectron2.structures import RotatedBoxes
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from d2_tracking import Run, TrackingEvaluator, track
from d2_tracking.core import segment_writer
from d2_tracking.features.reports import detection
from d2_tracking.journal.folder import find_runs
from tests.features.reports import scenes
from tests.support import scripts
from tests.support.written import kept_matches


def coco():
    return COCOEvaluator("scenes", ("bbox", "segm"))


def hold_reports(wait):
    """Returns a stand-in for the slow part of a report, which first calls `wait`."""
    real = detection.error_kinds
    return lambda matching: (wait(), real(matching))[1]


def test_training_goes_on_while_the_report_is_finished_without_the_evaluators_data(
    in_process, scenes_set, monkeypatch
):
    may_go_on, evaluations = threading.Event(), weakref.WeakSet()
    monkeypatch.setattr(detection, "error_kinds", hold_reports(may_go_on.wait))

    class Watched(COCOEvaluator):
        def _derive_coco_results(self, evaluation, *args, **kwargs):
            evaluations.add(evaluation)
            return super()._derive_coco_results(evaluation, *args, **kwargs)

    def each_step(storage):
        if storage.iter == 5:
            scenes.evaluate(Watched("scenes", ("bbox", "segm")))
        if storage.iter == 30:
            gc.collect()
            early.update(run.per_class("scenes")[0], held=len(evaluations), series=set(run.metrics()))
            may_go_on.set()

    with track() as run:
        early = {}
        scripts.plain_loop(each_step=each_step)
    assert early["AP"] > 0 == early["held"]
    assert "scenes/bbox/errors/count/class" in set(run.metrics()) - early["series"]


@pytest.mark.slow
def test_a_long_report_is_no_hang_to_the_ranks_that_wait_for_it(start, tmp_path):
    data = scenes.generate(tmp_path / "data", 3)

    def job():
        scenes.register(data)
        setup_logger()
        segment_writer._QUIET_SECONDS = 0.5
        detection.error_kinds = hold_reports(lambda: time.sleep(3))  # Twice, for boxes and for masks.
        with track(journal_dir=str(tmp_path / "out"), hang_seconds=1, on_hang="abort"):
            scripts.plain_loop(
                str(tmp_path), each_step=lambda now: now.iter == 39 and scenes.evaluate(coco())
            )
            comm.synchronize()

    main, other = scenes.on_ranks(start, tmp_path, 2, job)
    assert "hangs" not in main.output + other.output
    assert main.output.count("Finishing the evaluation report") == 1
    run = Run.open(tmp_path / "out")
    assert (run.status, run.findings, len(run.table("scenes/segm/errors"))) == ("completed", [], 6)


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_report_and_the_loss_is_counted(start, tmp_path):
    data = scenes.generate(tmp_path / "data", 3)

    def job(gate):
        scenes.register(data)
        detection.error_kinds = hold_reports(lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(1000)))
        with track(journal_dir=str(tmp_path / "out"), grace_seconds=6):
            scenes.evaluate(coco())

    start.function(job).wait(143)
    assert Run.open(tmp_path / "out").per_class("scenes", "segm")[0]["AP"] > 0
    assert "evaluations that were unfinished" in start.cli("status", tmp_path / "out").stdout


@pytest.mark.faults("report an evaluation")
@pytest.mark.parametrize("part", [(detection, "Matching"), (detection, "error_kinds")])
def test_a_fault_in_a_report_is_one_warning_and_leaves_the_results(
    in_process, scenes_set, monkeypatch, caplog, part
):
    monkeypatch.setattr(*part, lambda *arguments: 1 / 0)
    untracked = scenes.evaluate(coco())["segm"]["AP"]
    caplog.clear()
    with track(journal_dir="out") as run:
        for _ in range(2):
            assert scenes.evaluate(coco())["segm"]["AP"] == untracked
    assert run.metrics()["segm/AP"] == [(0, untracked)]
    (warning,) = [text for name, level, text in caplog.record_tuples if "tracking" in name and level > INFO]
    assert "could not report an evaluation (ZeroDivisionError" in warning


def test_an_evaluator_with_no_report_says_so_once_and_the_advice_works(in_process, scenes_set, caplog):
    def evaluate(*others):
        scenes.evaluate([scripts.Score(5, "scenes"), *others])

    with track(journal_dir="out") as run:
        evaluate()
        evaluate()
    assert caplog.text.count("The results of Score get no evaluation report") == 1
    with pytest.raises(KeyError, match="It has no evaluation report.*list a TrackingEvaluator"):
        run.per_class("scenes")
    with track(journal_dir="advised") as run:
        evaluate(TrackingEvaluator("scenes"))
    assert run.per_class("scenes")[0]["AP"] > 0


def test_tracking_evaluator_says_once_that_it_has_nothing_to_report(in_process, scenes_set, caplog):
    for _ in range(2):
        scenes.evaluate(TrackingEvaluator("scenes", "out"), lambda inputs: [{"depth": None}])
    assert caplog.text.count("TrackingEvaluator has nothing to report on scenes") == 1


def test_rotated_boxes_get_the_table_the_curves_and_kept_matches(in_process, scenes_set):
    file = in_process / "data/scenes.json"
    file.write_text(file.read_text().replace('"iscrowd": 1', '"iscrowd": 0'))  # Its evaluator takes none.
    upright = scenes.Model()

    def model(inputs):
        (output,) = upright(inputs)
        found, boxes = output["instances"], output["instances"].pred_boxes
        sizes, angles = boxes.tensor[:, 2:] - boxes.tensor[:, :2], boxes.tensor.new_full((len(boxes), 1), 10)
        found.pred_boxes = RotatedBoxes(torch.cat([boxes.get_centers(), sizes, angles], dim=1))
        return [output]

    with track(journal_dir="out") as run:
        results = scenes.evaluate(RotatedCOCOEvaluator("scenes"), model)["bbox"]
    parts = ("per class", "thresholds", "precision-recall")
    assert set(scenes.report("out")) == {f"scenes/bbox/{part}" for part in parts}
    assert run.per_class("scenes")[0]["AP"] == pytest.approx(results[f"AP-{scenes.NAMES[0]}"])
    assert pytest.approx(results["AP"]) == kept_matches(find_runs("out")[0], "scenes", "bbox").AP > 0
