"""A `--coco` set beside a checkpoint whose run knows its classes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm
from PIL import Image

from d2_tracking import Run, track
from d2_tracking.coco.registration import checked, register_everywhere, registered
from tests.support import scripts
from tests.support.in_process import new_process

LEARNT = ["nut", "bolt", "washer"]
REFUSAL = r"--coco val numbers its classes .* has learnt \['nut', 'bolt', 'washer'\]. Also give"


@pytest.fixture
def given(in_process, monkeypatch):
    """Starts a new job with these `--coco` sets, each given by its classes."""

    def forget():
        for dataset in registered():
            DatasetCatalog.remove(dataset.name)
            MetadataCatalog.remove(dataset.name)
        monkeypatch.setenv("_D2_TRACKING_COCO", "[]")

    def start_job(**datasets):
        new_process()
        forget()
        for name, classes in datasets.items():
            content = {
                "images": [{"id": 1, "file_name": "a.png"}],
                "categories": [{"id": number, "name": each} for number, each in enumerate(classes, 1)],
            }
            Path(f"{name}.json").write_text(json.dumps(content))
        register_everywhere(checked([(name, f"{name}.json", ".") for name in datasets]))

    for variable in ("DETECTRON2_ENV_MODULE", "_D2_TRACKING_ENV_MODULE"):
        monkeypatch.setenv(variable, "")
    Image.new("L", (8, 8)).save("a.png")
    start_job(train=LEARNT, val=LEARNT[::-1])
    train("out")
    yield start_job
    forget()


def train(directory, *opts, resume=False):
    with track():
        scripts.Trainer(scripts.config(directory, "DATASETS.TRAIN", ("train",), *opts)).fit(resume)


def evaluate(file="out/model_0000019.pth"):
    with track():
        return scripts.evaluate(scripts.loaded(file), 7.0, cfg=scripts.config("elsewhere"))["bbox"]["AP"]


@pytest.mark.parametrize("classes", [LEARNT[::-1], LEARNT[1:], LEARNT[:2], ["nut", "bolt", "screw"]])
def test_other_numbers_are_refused_and_leave_the_run_alone(given, classes):
    before = Run.open("out").metrics()
    given(val=classes)
    with pytest.raises(ValueError, match=REFUSAL):
        evaluate()
    assert (Run.open("out").metrics(), Run.open("out").status) == (before, "completed")


@pytest.mark.parametrize(
    "datasets",
    [{"val": LEARNT}, {"val": [*LEARNT, "screw"]}, {"train": LEARNT, "val": ["washer", "nut"]}],
    ids=["same", "one more", "the cure"],
)
def test_the_same_numbers_are_scored(given, datasets):
    given(**datasets)
    assert evaluate() == 7


def test_a_load_that_goes_unseen_is_recognised_by_its_weights(given):
    given(val=LEARNT[::-1])
    model = scripts.Net()
    model.load_state_dict(torch.load("out/model_final.pth", weights_only=False)["model"])
    with track(), pytest.raises(ValueError, match=REFUSAL):
        scripts.evaluate(model, 7.0, cfg=scripts.config("elsewhere", "MODEL.WEIGHTS", "out/model_final.pth"))


def test_an_older_journal_knows_the_classes_of_what_it_has_offered(given):
    for note in Path("out").glob("tracking/*/saved/*.json"):
        note.write_text(json.dumps({k: v for k, v in json.loads(note.read_text()).items() if k != "classes"}))
    given(val=LEARNT[::-1])
    with pytest.raises(ValueError, match=REFUSAL):
        evaluate("out/model_final.pth")


def test_a_checkpoint_that_no_run_knows_is_scored(given):
    shutil.rmtree("out/tracking")
    given(val=LEARNT[::-1])
    assert evaluate() == 7


def test_a_resume_needs_the_same_numbers_and_fine_tuning_does_not(given):
    given(val=LEARNT[::-1], train=LEARNT)  # The training set now follows the other.
    with pytest.raises(ValueError, match="--coco train numbers its classes"):
        train("out", "SOLVER.MAX_ITER", 60, resume=True)
    train("tuned", "MODEL.WEIGHTS", "out/model_final.pth")
    assert evaluate("tuned/model_final.pth") == 7
    given(train=LEARNT, val=LEARNT[::-1])
    train("out", "SOLVER.MAX_ITER", 60, resume=True)
    assert [at for at, _ in Run.open("out").metrics()["total_loss"]][-1] == 59


def test_a_new_head_may_be_evaluated_before_it_is_trained(given):
    given(val=["cat", "dog"])
    with track():
        model = scripts.loaded("out/model_final.pth")
        model.num_classes = 2
        assert scripts.evaluate(model, 7.0, cfg=scripts.config("tuned"))["bbox"]["AP"] == 7


def evaluate_on_ranks():
    """Only the main rank's copy of the checkpoint has a journal beside it, as on machines with own disks."""
    model = scripts.Net()
    DetectionCheckpointer(model).load("out/model_final.pth" if comm.is_main_process() else "copy/model.pth")
    scripts.evaluate(model, 7.0)
    comm.synchronize()
    print("went on")


@pytest.mark.slow
def test_the_rank_that_knows_ends_the_others(given, start):
    os.mkdir("copy")
    shutil.copy("out/model_final.pth", "copy/model.pth")
    given(val=LEARNT[::-1])
    Path("script.py").write_text(
        "from tests.coco.test_class_numbers import evaluate_on_ranks\nimport d2_tracking\n"
        "if __name__ == '__main__':\n    d2_tracking.launch(evaluate_on_ranks, 2, dist_url='auto')\n"
    )
    arguments = ("-m", "d2_tracking", "run", "--coco", "val", "val.json", ".", "script.py")
    job = start.script(*arguments, cwd=os.getcwd(), env={"_D2_TRACKING_COCO": "[]"}).wait(1)
    assert "--coco val numbers its classes" in job.output and "went on" not in job.output
