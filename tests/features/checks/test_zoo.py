"""No false alarm on any config of detectron2's model zoo, although a mistake planted in it is found."""

import pytest
from detectron2.config import CfgNode

from d2_tracking import track
from d2_tracking.journal.records import SET_UP
from tests.support import zoo

pytestmark = pytest.mark.usefixtures("in_process")

NEEDS_MMDETECTION = "Misc/mmdet_mask_rcnn_R_50_FPN_1x.py"
CLASSIFIER = "Misc/torchvision_imagenet_R_50.py"
CONFIGS = [name for name in zoo.names() if name != NEEDS_MMDETECTION]
EVALUATIONS = [name for name in CONFIGS if "inference_acc_test" in name]
REGRESSION_TRAININGS = [name for name in CONFIGS if "quick_schedules" in name and name not in EVALUATIONS]
TRAININGS = [name for name in CONFIGS if "quick_schedules" not in name]
QUICK = [
    "COCO-Detection/retinanet_R_50_FPN_1x.py",
    "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    "Cityscapes/mask_rcnn_R_50_FPN.yaml",
]
SURPLUS = 7  # Of classes, in a planted mistake.


def each_of(names):
    marked = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", marked)


def assert_refused(job, cfg, texts):
    """The job is refused, with one finding for each of these texts and no other."""
    with pytest.raises(ValueError, match="To go on all the same"), track(checks="error") as run:
        job(cfg)
    found = [each["text"] for each in run.findings]
    assert len(found) == len(texts), found
    for text in texts:
        assert any(text in each for each in found), found


@each_of(TRAININGS)
def test_a_training_has_facts_and_no_finding(name, monkeypatch):
    cfg = zoo.load(name, monkeypatch)
    is_yacs = isinstance(cfg, CfgNode)
    weights = cfg.MODEL.WEIGHTS if is_yacs else cfg.train.init_checkpoint
    rate = cfg.SOLVER.BASE_LR if is_yacs else cfg.optimizer.lr
    iterations = cfg.SOLVER.MAX_ITER if is_yacs else cfg.train.max_iter

    with track(checks="error") as run:
        zoo.train_one_step(cfg)

    assert run.findings == []
    told = {row["about"]: row["fact"] for row in run.table(SET_UP)}
    assert told["length"].startswith(f"{iterations:,} iterations")
    assert told["learning rate"].startswith(f"a peak of {rate:g} ")
    if name == CLASSIFIER:  # It has no records, and no constant bias that would show it to be untrained.
        return
    if weights:
        assert f"% loaded from {weights}; starting anew: " in told["weights"]
        assert "bottom_up" not in told["weights"]
    else:
        assert told["weights"] == "none loaded"
    assert " images" in told["training set"]
    assert " images" in told["test set"]


@each_of(TRAININGS)
def test_a_mistake_in_a_training_is_found(name, monkeypatch):
    cfg = zoo.load(name, monkeypatch)
    counts = zoo.class_counts(cfg)
    for key, count in counts.items():
        zoo.set_key(cfg, key, count + SURPLUS)
    cures = [f"Set {key} to {count}." for key, count in counts.items()]
    if not counts and isinstance(cfg, CfgNode):
        cfg.SOLVER.WARMUP_ITERS = cfg.SOLVER.MAX_ITER
        cures = ["Set SOLVER.WARMUP_ITERS to"]
    elif not counts:
        cfg.lr_multiplier.warmup_length = 0.5
        cures = ["Set lr_multiplier.warmup_length to"]

    assert_refused(zoo.train_one_step, cfg, cures)


@each_of(REGRESSION_TRAININGS)
def test_detectron2s_regression_tests_have_only_their_own_mistakes(name, monkeypatch):
    """They test on their training set, and the instant ones end within their warm-up."""
    cfg = zoo.load(name, monkeypatch)
    (dataset,) = cfg.DATASETS.TEST
    texts = []
    if cfg.DATASETS.TRAIN == cfg.DATASETS.TEST:
        texts.append(f"{dataset} shares 4 of its 4 images with {dataset}")
    if "instant_test" in name:
        texts.append("all 40 iterations are warm-up, since that is set to 1,000")

    assert_refused(zoo.train_one_step, cfg, texts)


@each_of(EVALUATIONS)
def test_an_evaluation_has_no_finding(name, monkeypatch):
    cfg = zoo.load(name, monkeypatch)

    with track(checks="error") as run:
        zoo.evaluate(cfg)

    assert run.status == "completed"
    assert run.findings == []


@each_of(EVALUATIONS)
def test_a_mistake_in_an_evaluation_is_found(name, monkeypatch):
    cfg = zoo.load(name, monkeypatch)
    counts = zoo.class_counts(cfg)
    if counts:
        key, count = counts.popitem()
        zoo.set_key(cfg, key, count + SURPLUS)
        cure = f"Set {key} to {count}."
    else:
        cfg.MODEL.WEIGHTS = ""
        cure = "Set MODEL.WEIGHTS to a trained checkpoint"

    assert_refused(zoo.evaluate, cfg, [cure])
