"""What makes detectron2's evaluators faster changes no result, and leaves the garbage collector as it was."""

import gc
import json
import multiprocessing
import weakref

import numpy as np
import pytest
from detectron2.evaluation import COCOEvaluator
from pycocotools import mask as masks
from pycocotools.cocoeval import COCOeval

from d2_tracking import TrackingEvaluator, track
from d2_tracking.upstream.evaluators import scoring_faster
from d2_tracking.upstream.patches import wrapped, wrapped_for
from tests.features.reports import crowded, scenes

OWN = (600, 7, 9)  # A script's thresholds.
STOCK = object.__new__(COCOEvaluator)


class Subclass(COCOEvaluator):
    pass


@pytest.fixture(autouse=True)
def own_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(*OWN)
    yield
    gc.set_threshold(*before)
    gc.enable()


@pytest.mark.parametrize("is_fast", [True, False])
def test_the_results_are_the_same_and_no_iou_is_computed_without_an_object(in_process, scenes_set, is_fast):
    def evaluate():
        object_counts = []

        def iou(original, detections, objects, crowds):
            object_counts.append(len(objects))
            return original(detections, objects, crowds)

        evaluator = COCOEvaluator("scenes", use_fast_impl=is_fast, kpt_oks_sigmas=scenes.SIGMAS)
        with wrapped(masks, "iou", iou):
            return json.dumps(scenes.evaluate(evaluator)), object_counts

    untracked, all_counts = evaluate()
    with track(journal_dir="out"):
        tracked, counts = evaluate()
    assert tracked == untracked
    assert 0 in all_counts and counts and 0 not in counts


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("uses_classes", [1, 0])
def test_every_iou_is_the_one_that_pycocotools_gives(task, uses_classes):
    expected = crowded.evaluated(*crowded.generate(0), task, useCats=uses_classes).ious
    with scoring_faster(STOCK):
        found = crowded.evaluated(*crowded.generate(0), task, useCats=uses_classes).ious
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[key], expected[key]) for key in expected)


def test_an_engine_that_poses_as_pycocotools_is_not_wrapped(monkeypatch):
    monkeypatch.setattr(COCOeval, "__module__", "faster_coco_eval.core")
    original = COCOeval.computeIoU
    with scoring_faster(STOCK):
        assert COCOeval.computeIoU is original


@pytest.mark.parametrize("kind", [COCOEvaluator, Subclass])
@pytest.mark.parametrize("way", ["track", "evaluator"])
def test_only_the_scoring_of_a_stock_evaluator_postpones_collections(in_process, scenes_set, kind, way):
    evaluator = kind("scenes", ("bbox",))
    seen = {}

    def noting(name):
        def note(original, *args, **kwargs):
            seen[name] = gc.get_threshold()
            return original(*args, **kwargs)

        return wrapped_for(evaluator, name, note)

    with noting("process"), noting("_eval_predictions"):
        if way == "track":
            with track(journal_dir="out"):
                scenes.evaluate(evaluator)
        else:
            scenes.evaluate([evaluator, TrackingEvaluator("scenes", "out")])
    assert seen["process"] == gc.get_threshold() == OWN
    assert (seen["_eval_predictions"] == OWN) == (kind is Subclass)


def test_young_cycles_are_still_freed_and_no_older_generation_is_walked():
    gc.collect()  # A full collection that is already due would still be made.
    with scoring_faster(STOCK):
        before = gc.get_stats()
        cycles = weakref.WeakSet()
        for _ in range(2):  # The youngest generation may be collected while one of them is in use.
            cycle = object.__new__(Subclass)
            cycle.itself = cycle
            cycles.add(cycle)
        del cycle
        kept = [[] for _ in range(100_000)]
        after = gc.get_stats()
    assert kept and len(cycles) < 2
    assert after[1:] == before[1:]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_as_before_after_an_error_in_nested_scorings(is_enabled):
    if not is_enabled:
        gc.disable()
    original = COCOeval.computeIoU
    with pytest.raises(KeyboardInterrupt), scoring_faster(STOCK), scoring_faster(STOCK):
        raise KeyboardInterrupt
    assert (gc.get_threshold(), gc.isenabled(), COCOeval.computeIoU) == (OWN, is_enabled, original)


def test_scorings_may_end_in_the_order_in_which_they_began_as_on_two_threads():
    original = COCOeval.computeIoU
    scorings = [scoring_faster(STOCK), scoring_faster(STOCK)]
    for scoring in scorings:
        scoring.__enter__()
    for scoring in scorings:
        scoring.__exit__(None, None, None)
    assert (gc.get_threshold(), COCOeval.computeIoU) == (OWN, original)


def test_thresholds_that_the_script_sets_meanwhile_stay():
    with scoring_faster(STOCK):
        gc.set_threshold(50, 5, 5)
    assert gc.get_threshold() == (50, 5, 5)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_worker_that_is_forked_meanwhile_collects_as_usual():
    with scoring_faster(STOCK), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(gc.get_threshold) == OWN != gc.get_threshold()
