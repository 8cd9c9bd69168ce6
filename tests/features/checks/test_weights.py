"""Weights that were never loaded or do not fit, and the ways of loading that are sound."""

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model

from d2_tracking import Run, track
from tests.features.checks.setups import RETINANET, Trainer, facts, mistakes

WEIGHTS = ("MODEL.WEIGHTS", "first/model_final.pth")


@pytest.fixture
def state(setups):
    """The weights of a detector that has been trained into first/model_final.pth."""
    setups.train("OUTPUT_DIR", "first", "DATASETS.TEST", ())
    return torch.load(WEIGHTS[1], weights_only=False)["model"]


def saved(state, is_wanted, file="part.pth"):
    torch.save({"model": {key: value for key, value in state.items() if is_wanted(key)}}, file)
    return "MODEL.WEIGHTS", file


def test_a_file_that_is_never_loaded(setups, state):
    run = setups.train(*WEIGHTS, resume=None)
    (text,) = mistakes(run)
    assert text.startswith("MODEL.WEIGHTS names first/model_final.pth, but it was never loaded")
    assert facts(run)["weights"] == "none loaded"


def test_a_divergence_leads_with_the_weights_and_keeps_its_diagnosis(setups, state):
    with pytest.raises(FloatingPointError):
        setups.train(*WEIGHTS, "SOLVER.BASE_LR", 1e9, "SOLVER.MAX_ITER", 19, resume=None)
    run = Run.open("out")
    mistake, failure = run.findings
    assert run.reason.startswith(mistake["text"]) and failure["text"].startswith(mistake["text"])
    assert failure["kind"] == "non_finite" and "Cause: divergence" in failure["text"]


def test_weights_may_be_loaded_unseen(setups, state):
    trainer = Trainer(setups.config(*WEIGHTS))
    trainer.model.backbone.load_state_dict(
        {key.removeprefix("backbone."): value for key, value in state.items() if key.startswith("backbone.")}
    )
    with track() as run:
        trainer.train()
    assert mistakes(run) == [] and "weights" not in facts(run)


def test_no_key_matches(setups, state):
    torch.save({f"net.{key}": value for key, value in state.items()}, "wrapped.pth")
    (text,) = mistakes(setups.train("MODEL.WEIGHTS", "wrapped.pth"))
    assert text.startswith("No weight was loaded from wrapped.pth: none of its keys, such as net.backbone.")
    assert mistakes(setups.evaluate("MODEL.WEIGHTS", "wrapped.pth", "OUTPUT_DIR", "tested")) == [text]


def test_a_backbone_alone_or_a_new_head_is_a_fact(setups, state):
    run = setups.train(*saved(state, lambda key: key.startswith("backbone.")))
    assert mistakes(run) == []
    model = build_model(setups.config())
    share = sum(each.numel() for each in model.backbone.parameters()) / sum(
        map(torch.numel, model.parameters())
    )
    percent, _, rest = facts(run)["weights"].partition(" % ")
    assert float(percent) == pytest.approx(100 * share, abs=0.1)
    assert rest == "loaded from part.pth; starting anew: proposal_generator and roi_heads"

    setups.register("shapes_train", setups.records("train", lambda id: id % 2), ["blue", "red"])
    run = setups.train(*WEIGHTS, "MODEL.ROI_HEADS.NUM_CLASSES", 2, "DATASETS.TEST", ())
    assert mistakes(run) == [] and facts(run)["weights"].endswith("starting anew: roi_heads.box_predictor")


def test_evaluating_an_untrained_model(setups, state):
    (text,) = mistakes(setups.evaluate())
    assert text.startswith("The evaluated model is untrained") and "Set MODEL.WEIGHTS" in text
    (text,) = mistakes(setups.evaluate(*WEIGHTS, prepare=lambda model: None))
    assert "MODEL.WEIGHTS names first/model_final.pth, but it was never loaded" in text


@pytest.mark.parametrize(
    ("model", "key"), [((), "MODEL.ROI_HEADS.NUM_CLASSES"), (RETINANET, "MODEL.RETINANET.NUM_CLASSES")]
)
def test_evaluating_with_another_number_of_classes_than_was_trained(setups, model, key):
    setups.train(*model, "DATASETS.TEST", ())
    run = setups.evaluate(*model, key, 80, "MODEL.WEIGHTS", "out/model_final.pth")
    (text,) = mistakes(run)
    assert text.startswith("A part of the model was not loaded from model_final.pth: ")
    assert text.endswith(f"The file has 3 classes and the model 80. Set {key} to 3.")


def test_evaluating_a_backbone_alone(setups, state):
    (text,) = mistakes(setups.evaluate(*saved(state, lambda key: key.startswith("backbone."))))
    assert "not loaded from part.pth: proposal_generator and roi_heads." in text


@pytest.mark.parametrize("how", ["two files", "a module's file", "by hand", "pretrained", "frozen"])
def test_the_rest_of_a_model_may_come_from_elsewhere(setups, state, how):
    _, heads = saved(state, lambda key: not key.startswith("backbone."), "heads.pth")
    _, backbone = saved(state, lambda key: key.startswith("backbone."))
    own_keys = {key.removeprefix("backbone."): value for key, value in state.items()}
    torch.save(own_keys, "own.pth")

    def prepare(model):
        if how == "two files":
            DetectionCheckpointer(model).load(backbone)
        if how == "a module's file":
            DetectionCheckpointer(model.backbone).load("own.pth")
        if how == "pretrained":
            model.backbone.load_state_dict(own_keys, strict=False)
        model.discriminator = torch.nn.Linear(2, 2)  # Only a training would use it.
        model.backbone.requires_grad_(how != "frozen")
        DetectionCheckpointer(model).load(heads)
        if how == "by hand":
            model.load_state_dict(state, strict=False)

    assert mistakes(setups.evaluate(prepare=prepare)) == []


def test_an_evaluation_that_is_refused_fails_no_training(setups, state):
    with pytest.raises(ValueError, match="A part of the model was not loaded"):
        setups.evaluate(*WEIGHTS, "OUTPUT_DIR", "first", "MODEL.ROI_HEADS.NUM_CLASSES", 5, checks="error")
    run = Run.open("first")
    assert run.status == "completed" and len(mistakes(run)) == 1 and "bbox/AP" not in run.metrics()
    with pytest.raises(ValueError, match="untrained"):
        setups.evaluate(checks="error")
    run = Run.open("out")
    assert run.status == "failed" and len(mistakes(run)) == 1
