"""Mistakes in the number and the order of classes, and the set-ups that only look like them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.modeling import GeneralizedRCNN, build_model
from PIL import Image

from d2_tracking import Run
from tests.features.checks.setups import NAMES, RETINANET, Trainer, mistakes, with_mapper
from tests.support import scripts

COUNT = "MODEL.ROI_HEADS.NUM_CLASSES"
UNTESTED = ("DATASETS.TEST", ())
SUSPECTS = "shapes_val/bbox/suspect labels"
PERMUTED = ["green", "blue", "red"]


def permute(setups, split):
    setups.register(f"shapes_{split}", setups.records(split, lambda id: PERMUTED.index(NAMES[id])), PERMUTED)


def merge_classes(instances):
    instances.gt_classes[:] = 0


class OpenVocabulary(Trainer):
    """Its classifier is a frozen table of text embeddings."""

    @classmethod
    def build_model(cls, cfg):
        model = build_model(cfg)
        model.roi_heads.box_predictor.cls_score.requires_grad_(False)
        return model


@pytest.mark.parametrize(("model", "key"), [((), COUNT), (RETINANET, "MODEL.RETINANET.NUM_CLASSES")])
def test_too_many_classes(setups, model, key):
    run = setups.train(*model, key, 7, *UNTESTED)
    assert mistakes(run) == [f"The model has 7 classes and shapes_train has 3. Set {key} to 3."]


def test_a_key_that_the_model_does_not_use_is_no_mistake(setups):
    run = setups.train(*RETINANET, COUNT, 80)
    assert mistakes(run) == [] and run.table(SUSPECTS) == []


def test_labels_with_the_background_id(setups):
    setups.register("shapes_train", setups.records("train", lambda id: id + 1), ["none", *NAMES])
    (text,) = mistakes(setups.train(*UNTESTED))
    assert text == (
        "The model has 3 classes and shapes_train has 4, so labels with the class id 3 are its background. "
        f"Set {COUNT} to 4, or number the classes from 0."
    )


def test_labels_beyond_the_head_of_a_data_set_without_names(setups):
    setups.register("shapes_train", setups.records("train"), classes=None)
    (text,) = mistakes(setups.train(COUNT, 2, *UNTESTED))
    assert text.startswith("shapes_train has labels with the class id 2, as in train")
    assert text.endswith(f"so that id is its background. Set {COUNT} to 3.")


@pytest.mark.parametrize("trainer", [Trainer, with_mapper(lambda instances: None)])
def test_a_failure_of_too_few_classes_leads_with_them_and_blames_no_image(setups, trainer):
    with pytest.raises(IndexError):
        setups.train(COUNT, 1, "SOLVER.MAX_ITER", 9, trainer=trainer)
    run = Run.open("out")
    (text,) = [each["text"] for each in run.findings]
    assert text.endswith(f"Set {COUNT} to 3.") and run.reason.startswith(text)
    report = Path("out/failure_report.txt").read_text()
    assert text in report.splitlines()[0] and "IndexError" in report and "bad data" not in report


def test_a_suspected_head_is_named_once_a_failure_proves_it(setups):
    calls = []

    def merge_for_a_while(instances):
        calls.append(None)
        if len(calls) < 50:  # Beyond the batches that are checked.
            merge_classes(instances)

    with pytest.raises(IndexError):
        setups.train(COUNT, 1, "SOLVER.MAX_ITER", 40, *UNTESTED, trainer=with_mapper(merge_for_a_while))
    run = Run.open("out")
    assert mistakes(run) == [f"The model has 1 class and shapes_train has 3. Set {COUNT} to 3."]
    assert run.reason.startswith(mistakes(run)[0])


def test_a_negative_id(setups):
    setups.register("shapes_train", setups.records("train", lambda id: id - 1), classes=None)
    with pytest.raises(ValueError, match=r"class id -1, as in train\d+.png. .* Number the classes from 0"):
        setups.train(*UNTESTED, checks="error")


def test_a_mapper_may_merge_classes_or_ignore_objects(setups):
    def merge_and_ignore(instances):
        merge_classes(instances)
        instances.gt_classes[0] = -1

    permute(setups, "val")
    assert mistakes(setups.train(COUNT, 1, trainer=with_mapper(merge_and_ignore))) == []


def test_proposals_have_no_classes(setups):
    permute(setups, "val")
    assert mistakes(setups.train("MODEL.META_ARCHITECTURE", "ProposalNetwork", COUNT, 80)) == []


def test_an_open_vocabulary_may_differ_from_every_data_set(setups):
    permute(setups, "val")
    assert mistakes(setups.train(COUNT, 20, trainer=OpenVocabulary)) == []


def test_names_that_are_not_those_of_the_labels_prove_nothing(setups):
    setups.register("elsewhere", setups.records("train"), ["only"])

    class Ignoring(Trainer):
        build_train_loader = classmethod(lambda cls, cfg: Trainer.build_train_loader(setups.config()))

    assert mistakes(setups.train("DATASETS.TRAIN", ("elsewhere",), *UNTESTED, trainer=Ignoring)) == []


def test_a_test_set_in_another_order_has_no_suspect_labels(setups):
    permute(setups, "val")
    run = setups.train()
    assert mistakes(run) == [
        "shapes_val has its classes in another order than the model's training set: 'green' is class 0 "
        "there, but was trained as 1. Give shapes_val the thing_classes ['red', 'green', 'blue'], and number "
        "its labels to match."
    ]
    assert run.table("shapes_val/bbox/errors")
    with pytest.raises(KeyError):
        run.table(SUSPECTS)
    assert len(mistakes(setups.evaluate("MODEL.WEIGHTS", "out/model_final.pth"))) == 1, "it is said once"


def test_a_test_set_that_lacks_a_class_moves_the_later_ones(setups):
    setups.register("shapes_val", setups.records("val", lambda id: id // 2), ["red", "blue"])
    (text,) = mistakes(setups.train())
    assert "'blue' is class 1 there, but was trained as 2" in text

    class Mapping(Trainer):
        build_evaluator = classmethod(lambda cls, cfg, name: scripts.Score(1.0, name))

    assert mistakes(setups.train(trainer=Mapping)) == [], "the script's own evaluator may map the classes"


def test_a_test_set_with_another_vocabulary_is_the_scripts_affair(setups):
    setups.register("shapes_val", setups.records("val"), ["blue", "square", "disc"])
    assert mistakes(setups.train()) == []


def test_a_checkpoint_in_another_order_than_its_test_set(setups):
    setups.train(*UNTESTED)
    permute(setups, "val")
    run = setups.evaluate("MODEL.WEIGHTS", "out/model_final.pth")
    assert "'green' is class 0 there" in mistakes(run)[0] and run.status == "completed"
    with pytest.raises(KeyError):
        run.table(SUSPECTS)


@pytest.mark.parametrize("resume", [True, False])
def test_a_checkpoint_in_another_order_than_its_training_set(setups, resume):
    setups.train(*UNTESTED)
    permute(setups, "train")
    more = ("MODEL.WEIGHTS", "out/model_final.pth", "SOLVER.MAX_ITER", 4, *UNTESTED)
    (text,) = mistakes(setups.train(*more, resume=resume))
    assert text.startswith("shapes_train has its classes in another order than model_final.pth")


def test_a_second_stage_may_teach_other_classes_or_fewer(setups):
    setups.train(*UNTESTED)
    stage = ("MODEL.WEIGHTS", "out/model_final.pth")
    setups.register("shapes_train", setups.records("train", lambda id: 0))
    assert mistakes(setups.train(*stage, "OUTPUT_DIR", "fewer")) == []
    setups.register("shapes_train", setups.records("train"), ["blue", "square", "disc"])
    assert mistakes(setups.train(*stage, "OUTPUT_DIR", "other", *UNTESTED)) == []


def test_a_tested_class_without_a_training_object(setups):
    setups.register("shapes_train", setups.records("train", lambda id: min(id, 1)))
    blue = sum(each["category_id"] == 2 for record in setups.records("val") for each in record["annotations"])
    (text,) = mistakes(setups.train())
    assert text.startswith(f"shapes_val has {blue} objects of 'blue', and shapes_train has none")


def test_a_tested_class_that_the_training_set_does_not_even_list(setups):
    setups.register("shapes_train", setups.records("train", lambda id: min(id, 1)), NAMES[:2])
    assert "objects of 'blue', and shapes_train has none" in mistakes(setups.train(COUNT, 2))[0]


@pytest.mark.parametrize(("count", "pasted"), [(3, 2), (4, 3)])
def test_a_mapper_may_paste_objects_of_a_class_that_the_records_lack(setups, count, pasted):
    def paste(instances):
        instances.gt_classes[0] = pasted

    setups.register("shapes_train", setups.records("train", lambda id: min(id, 1)))
    opts = (COUNT, count, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1.0)
    assert mistakes(setups.train(*opts, trainer=with_mapper(paste))) == []


def test_a_classifier_of_text_embeddings_may_know_classes_without_training_objects(setups):
    class Embedded(Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = build_model(cfg)
            torch.nn.init.orthogonal_(model.roi_heads.box_predictor.cls_score.weight)
            return model

    setups.register("shapes_train", setups.records("train", lambda id: min(id, 1)))
    assert mistakes(setups.train(trainer=Embedded)) == []


def test_labels_numbered_from_one_are_one_finding(setups):
    """The file that the evaluator has just converted has ids without names, and is not outdated."""
    for split in ("train", "val"):
        setups.register(f"shapes_{split}", setups.records(split, lambda id: id + 1))

    class Unchecked(Trainer):  # detectron2's own loader would refuse those ids.
        @classmethod
        def build_train_loader(cls, cfg):
            records = DatasetCatalog.get("shapes_train")
            return build_detection_train_loader(cfg, dataset=records)

        @classmethod
        def build_test_loader(cls, cfg, name):
            return build_detection_test_loader(DatasetCatalog.get(name), mapper=DatasetMapper(cfg, False))

    (text,) = mistakes(setups.train(trainer=Unchecked))
    assert text.endswith("so that id is its background. Number the classes from 0 to 2.")


def test_a_mask_former_with_too_few_classes_fails_in_its_matcher(setups):
    class Former(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sem_seg_head = torch.nn.Module()
            self.sem_seg_head.num_classes = 1
            self.sem_seg_head.predictor = torch.nn.ModuleDict({"class_embed": torch.nn.Linear(2, 2)})

        def forward(self, batch):
            scores = self.sem_seg_head.predictor.class_embed(torch.ones(1, 2))
            return {"loss": sum(scores[:, each["instances"].gt_classes].sum() for each in batch)}

    class Matching(Trainer):
        build_model = classmethod(lambda cls, cfg: Former())

    with pytest.raises(IndexError):
        setups.train("SOLVER.MAX_ITER", 9, *UNTESTED, trainer=Matching)
    said = "The model has 1 class and shapes_train has 3. Set MODEL.SEM_SEG_HEAD.NUM_CLASSES to 3."
    run = Run.open("out")
    assert run.reason.startswith(said) and [each["text"] for each in run.findings] == [said]


def test_the_evaluators_assertion_leads_with_the_classes_that_it_lacks(setups):
    records = setups.records("val", lambda id: 0)
    setups.register("shapes_val", records, ["red"], thing_dataset_id_to_contiguous_id={1: 0})
    with pytest.raises(AssertionError, match="A prediction has class"):
        setups.train("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0)
    run = Run.open("out")
    assert run.reason.startswith("The model has 3 classes and shapes_val has 1. List all")
    assert len(mistakes(run)) == 1


def semantic(setups, value):
    """Registers a semantic set of three classes whose label files also hold `value`. Returns its options."""
    labels = np.zeros((60, 80), np.uint8)
    labels[:20] = 2
    labels[20:40] = value
    Image.fromarray(labels).save("labels.png")
    records = [
        {"file_name": each["file_name"], "sem_seg_file_name": "labels.png"}
        for each in setups.records("train")
    ]
    setups.register("shapes_train", records, classes=None, stuff_classes=NAMES)
    head = ("MODEL.SEM_SEG_HEAD.IN_FEATURES", ["res2"], "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 3)
    return ("MODEL.META_ARCHITECTURE", "SemanticSegmentor", *head, *UNTESTED)


def test_a_semantic_head_ignores_its_ignore_value_and_no_other(setups):
    assert mistakes(setups.train(*semantic(setups, 255))) == []
    with pytest.raises(ValueError, match=r"from 0 to 2, or set MODEL.SEM_SEG_HEAD.IGNORE_VALUE to 250"):
        setups.train(*semantic(setups, 250), checks="error")


def test_a_semantic_head_with_too_many_classes(setups):
    (text,) = mistakes(setups.train(*semantic(setups, 1), "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 54))
    assert text == "The model has 54 classes and shapes_train has 3. Set MODEL.SEM_SEG_HEAD.NUM_CLASSES to 3."


def test_a_model_of_the_scripts_own_may_relabel_its_batch(setups):
    class Agnostic(torch.nn.Module):
        def __init__(self, detector):
            super().__init__()
            self.detector = detector

        def forward(self, batch):
            for sample in batch:
                sample["instances"].gt_classes = 0 * sample["instances"].gt_classes
            return self.detector(batch)

    class Relabelling(Trainer):
        build_model = classmethod(lambda cls, cfg: Agnostic(build_model(cfg)))

    assert mistakes(setups.train(COUNT, 1, *UNTESTED, trainer=Relabelling)) == []


def test_a_model_of_the_scripts_own_may_keep_one_more_class_and_map_its_outputs(setups):
    class OpenWorld(GeneralizedRCNN):
        pass

    class Extending(Trainer):
        build_model = classmethod(lambda cls, cfg: OpenWorld(cfg))

    setups.register("shapes_val", setups.records("val", lambda id: id // 2), ["red", "blue"])
    assert mistakes(setups.train(COUNT, 4, trainer=Extending)) == []
    assert len(mistakes(setups.train(COUNT, 80, *UNTESTED, trainer=Extending))) == 1
