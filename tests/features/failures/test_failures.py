"""What the report says of each kind of failure, in a job of one process."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from detectron2.engine import CallbackHook
from detectron2.evaluation import inference_on_dataset

from d2_tracking import DiagnosisHook, Run, TensorBoardWriter, track
from d2_tracking.journal import records
from tests.support import detector, scripts
from tests.support.detector import NAN, Detector, batches, raising, sample

pytestmark = pytest.mark.usefixtures("in_process")
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"


def failed(train, *arguments, **options):
    """Returns the only finding, having checked the file, and that it leads the reason."""
    with pytest.raises((ArithmeticError, AssertionError, LookupError, RuntimeError)) as caught, track():
        train(*arguments, **options)
    run = Run.open("out")
    (finding,) = run.findings
    headline, error = run.reason.split("\n\n")[:2]
    assert run.status == "failed" and finding["text"].startswith(f"{headline}\n")
    assert error.startswith(type(caught.value).__name__)
    assert finding["text"] in Path("out/failure_report.txt").read_text()
    return finding | {"headline": headline}


@pytest.mark.parametrize(
    ("change", "what", "flaw"),
    [
        (detector.empty_box, "loss_box became infinite", "instance 1 has an empty box: 4, 6, 4, 16"),
        (detector.nan_box, "loss_box became NaN", "instance 1 has a non-finite box: 4, 6, nan, 16"),
        (detector.nan_pixels, "loss_cls became NaN", "non-finite pixels: 25 of 3600"),
    ],
)
def test_bad_data_is_named_with_its_loss_and_its_files(train, caplog, change, what, flaw):
    found = failed(train, batches({23: change}))
    assert found["headline"] == f"{what} at iteration 23, on 23b.jpg and 23a.jpg"
    assert (found["kind"], found["rank"], found["iteration"]) == ("non_finite", 0, 23)
    assert f"Cause: bad data.\n  /data/23b.jpg: {flaw}\n\n" in found["text"]
    assert "of iteration 22:\n  /data/22a.jpg, 30x40, 2 instances\n  /data/22b.jpg" in found["text"]
    assert "divergence" not in found["text"] and caplog.text.count(found["text"]) == 1
    pictures = [(each.name, each.iteration) for each in scripts.events(records.Image)]
    assert pictures == [("first batch", 0), ("failing batch", 23)]


@pytest.mark.parametrize("iteration", [0, 1, 29])
def test_the_first_and_the_last_step_are_explained_too(train, iteration):
    found = failed(train, batches({iteration: detector.nan_box}))
    assert found["headline"].startswith(f"loss_box became NaN at iteration {iteration}, on {iteration}b.jpg")


def test_a_rising_loss_is_divergence_and_comes_with_the_learning_rate(train):
    text = failed(train, batches(), rate=1000.0)["text"]
    assert "Cause: divergence. The loss was rising." in text and "bad data" not in text
    assert "The learning rate was 1e+03." in text and "The total loss from iteration " in text


def test_a_clean_batch_after_a_steady_loss_is_blamed_on_neither(train):
    text = failed(train, batches({9: lambda sample: sample.update(scale=NAN)}))["text"]
    assert "The batch shows no flaw, and the loss did not rise." in text and "Cause" not in text


def test_weights_that_were_loaded_non_finite_are_named(train):
    (model := Detector()).box.data.fill_(NAN)
    text = failed(train, batches(), model=model)["text"]
    assert "Weights were already non-finite: box. No step has changed them yet: check MODEL.WEIGHTS." in text


def test_a_batch_that_spoils_the_weights_is_named_and_not_the_one_that_fails(train):
    class Rooted(Detector):
        def forward(self, batch):
            area = batch[1]["instances"].gt_boxes.area().min()
            return {"loss_root": (self.box.abs() * area).sqrt()}  # For an empty box: 0, with a NaN gradient.

    found = failed(train, batches({5: detector.empty_box}), model=Rooted())
    assert found["headline"] == "the weights became non-finite at iteration 5, on 5b.jpg and 5a.jpg"
    assert "5b.jpg: instance 1 has an empty box" in found["text"] and "/data/6a.jpg" in found["text"]


def test_the_models_error_is_given_with_its_batch_and_any_flaw(train):
    found = failed(train, batches({4: detector.wrong_class}))
    assert found["headline"].startswith("the model failed at iteration 4, on 4b.jpg and 4a.jpg: IndexError: ")
    assert found["kind"] == "bad_sample"
    assert "/data/4b.jpg: instance 0 has a class id out of range (0 to 2): 3" in found["text"]


def test_the_script_gets_the_very_error_unchanged(train):
    error = KeyError("gt_masks")
    with pytest.raises(KeyError) as caught, track():
        train(batches({4: raising(error)}))
    assert caught.value is error and (error.args, vars(error)) == (("gt_masks",), {})
    assert (error.__cause__, error.__context__) == (None, None)
    assert "The batch shows no flaw, so the fault may be the model's." in Run.open("out").findings[0]["text"]


@pytest.mark.parametrize(
    ("size", "count", "advice"),
    [
        ((90, 120), 2, "An image is far larger than usual"),
        ((30, 40), 700, "An image has far more instances than usual"),
        ((30, 40), 2, "Lower SOLVER.IMS_PER_BATCH"),
    ],
)
def test_out_of_memory_sets_the_batch_against_the_usual(train, size, count, advice):
    def change(second):
        second.update(sample("/data/big.jpg", size, count))
        raising(torch.cuda.OutOfMemoryError(OUT_OF_MEMORY))(second)

    found = failed(train, batches({12: change}))
    assert (found["kind"], found["rank"]) == ("out_of_memory", 0)
    assert found["headline"] == "out of memory at iteration 12, on 12a.jpg and big.jpg"
    assert f"/data/big.jpg, {size[0]}x{size[1]}, {count} instances" in found["text"]
    assert (
        "The usual size is 30x40, and the largest 30x40. The usual number of instances is 2" in found["text"]
    )
    assert advice in found["text"] and OUT_OF_MEMORY in found["text"]


def test_out_of_memory_in_the_backward_pass_names_that_steps_batch(train):
    def exhaust(gradient):
        raise RuntimeError(OUT_OF_MEMORY)

    model = Detector()
    found = failed(train, batches({3: lambda _: model.box.register_hook(exhaust)}), model=model)
    assert found["headline"] == "out of memory at iteration 3, on 3a.jpg and 3b.jpg"


def test_out_of_memory_in_an_evaluation_names_its_image_and_no_training_batch():
    raising(RuntimeError(OUT_OF_MEMORY))(large := sample("/val/large.jpg", (90, 90)))
    hook = CallbackHook(
        after_step=lambda each: each.iter == 6 and inference_on_dataset(each.model, [[large]], None)
    )
    found = failed(detector.trainer, batches(), extra=[hook])
    assert found["headline"] == "out of memory in the evaluation at iteration 6, on large.jpg"
    assert "/data/" not in found["text"]


def test_an_error_that_has_nothing_to_do_with_a_batch_gets_no_finding():
    with pytest.raises(KeyError), track():
        detector.trainer(batches(), extra=[CallbackHook(after_step=scripts.raising(5, KeyError("mine")))])
    run = Run.open("out")
    assert run.reason.startswith("KeyError: 'mine'") and not run.findings
    assert not Path("out/failure_report.txt").exists()


def test_an_error_that_the_loop_catches_is_not_reported_nor_blamed_for_a_later_one():
    class Retrying(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Detector()

        def forward(self, batch):
            with suppress(RuntimeError):
                return self.inner(batch)
            return self.inner(batch[:1])

    changes = {3: raising(RuntimeError(OUT_OF_MEMORY)), 5: detector.nan_box}
    assert failed(detector.trainer, batches(changes), model=Retrying())["iteration"] == 5


@pytest.mark.parametrize(
    ("batch", "name"),
    [
        ([{"image_id": 17, "x": torch.ones(2)}], ", on image_id 17"),
        ([{"x": torch.ones(2, 5)}], ", on a sample with x (2, 5)"),
        ((torch.ones(4, 3), torch.ones(4)), ", on a sample with input 0 (4, 3), input 1 (4,)"),
        ({"file_name": ["a.png", "b.png"], "x": torch.ones(2)}, ", on a.png, b.png"),
        ([{"file_name": "/d/a/1.png"}, {"file_name": Path("/d/b/1.png")}], ", on a/1.png and b/1.png"),
        ([{"file_name": f"{n}.png"} for n in range(6)], ", on 0.png, 1.png, 2.png, 3.png and 2 more"),
        ([{"file_name": "é\n\x1b[2J\udcff.png"}], r", on é\n\x1b[2J\udcff.png"),
        ([{"file_name": "細胞\u3000001.png"}], ", on 細胞\u3000001.png"),
        (None, ""),
        ([], ""),
    ],
)
def test_a_batch_is_named_by_what_it_has(train, batch, name):
    class Blind(Detector):
        def forward(self, batch):
            return {"loss": self.box * NAN}

    headline = failed(train, itertools.repeat(batch), model=Blind())["headline"]
    assert headline == f"loss became NaN at iteration 0{name}"


def test_each_trial_of_a_sweep_has_its_own_report(train):
    with track():
        for directory, changes in {
            "a": {3: detector.nan_box},
            "b": {},
            "c": {8: detector.nan_pixels},
        }.items():
            with suppress(FloatingPointError, AssertionError):
                train(batches(changes), directory=directory)
    assert [[each["iteration"] for each in Run.open(name).findings] for name in "abc"] == [[3], [], [8]]
    assert [Run.open(name).reason[:8] for name in "abc"] == ["loss_box", "", "loss_cls"]


@pytest.mark.parametrize("writer", [TensorBoardWriter, None])
def test_the_hook_explains_with_or_without_a_writer(writer):
    with pytest.raises(FloatingPointError):
        detector.trainer(batches({7: detector.nan_box}), extra=[DiagnosisHook()], writer=writer)
    headline = "loss_box became NaN at iteration 7, on 7b.jpg and 7a.jpg\n"
    assert headline in Path("out/failure_report.txt").read_text() and Path("out/failing_batch.png").exists()
    if writer:
        assert Run.open("out").reason.startswith(headline) and len(Run.open("out").findings) == 1


def test_the_hook_inside_track_reports_once():
    failed(detector.trainer, batches({7: detector.nan_box}), extra=[DiagnosisHook()])
    assert Path("out/failure_report.txt").read_text().count("became NaN") == 1


@pytest.mark.parametrize(("options", "variable"), [({"diagnosis": False}, "1"), ({}, "0")])
def test_it_can_be_switched_off(train, monkeypatch, options, variable):
    monkeypatch.setenv("D2_TRACKING_DIAGNOSIS", variable)
    with pytest.raises((FloatingPointError, AssertionError)) as caught, track(**options):
        train(batches({7: detector.nan_box}))
    run = Run.open("out")
    assert run.reason.startswith(type(caught.value).__name__) and not run.findings
    assert not list(Path("out").glob("fail*"))
