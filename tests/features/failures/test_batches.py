"""The failing batch as a file and as a picture."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.engine import DefaultTrainer
from detectron2.structures import BitMasks, PolygonMasks, RotatedBoxes
from PIL import Image

from d2_tracking import Run, track
from d2_tracking.capture.drawing import MISTAKE, class_colour
from d2_tracking.features.failures.batches import Batch, Inspector, draw_batch
from tests.support import detector, tiny
from tests.support.detector import Detector, sample
from tests.support.jobs import ROOT


def drawn(*samples):
    return draw_batch(Batch(0, Detector(), (list(samples),), {}, None, 0), ["cat", "dog"], True)


def area_in(colour, picture):
    """Below the header, whose text is red too."""
    return int((np.array(picture)[40:] == colour).all(axis=2).sum())


@pytest.fixture
def registered(shapes):
    tiny.register(shapes)
    yield
    for split in tiny.SPLITS:
        DatasetCatalog.remove(f"shapes_{split}")
        MetadataCatalog.remove(f"shapes_{split}")


def test_the_documented_lines_replay_a_real_models_failure(in_process, shapes, registered, monkeypatch):
    map_record = DatasetMapper.__call__

    def spoil(mapper, record):
        mapped = map_record(mapper, record)
        mapped["instances"].gt_classes += 9 * record["file_name"].endswith("train3.png")
        return mapped

    monkeypatch.setattr(DatasetMapper, "__call__", spoil)
    directory = "output/broken"
    cfg = tiny.config(shapes, directory, "DATALOADER.NUM_WORKERS", 0)
    with pytest.raises(IndexError, match="out of bounds"), track():
        (trainer := DefaultTrainer(cfg)).train()
    DetectionCheckpointer(trainer.model, directory).save("model_0000001")
    assert "train3.png: instance 0 has a class id out of range" in Run.open(directory).findings[-1]["text"]

    shutil.copy(f"{shapes}/tiny.yaml", f"{directory}/config.yaml")
    page = (ROOT / "docs/diagnosis.md").read_text().partition("## Replaying")[2]
    with pytest.raises(IndexError, match="out of bounds"):
        exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})


def test_the_saved_batch_is_what_the_model_got_and_stays_out_of_the_journal(in_process, train):
    with pytest.raises((FloatingPointError, AssertionError)), track(checkpoints="all"):
        train(detector.batches({3: detector.nan_pixels}))
    first, second = pickle.loads(Path("out/failing_batch_rank0.pkl").read_bytes())
    assert torch.equal(first["image"], sample("")["image"]) and first["file_name"] == "/data/3a.jpg"
    assert second["image"].isnan().sum() == 25 and second["instances"].gt_classes.tolist() == [0, 1]
    assert {path.suffix for path in Path("out/tracking").rglob("*")}.isdisjoint({".pkl", ".pth"})


def test_a_batch_that_cannot_be_pickled_is_still_reported_and_leaves_no_half_file(in_process):
    with pytest.raises(KeyError), track():
        detector.trainer(detector.batches({3: detector.raising(KeyError())}))
    assert "The batch could not be saved: " in Path("out/failure_report.txt").read_text()
    assert not list(Path("out").glob("*.pkl*")) and Path("out/failing_batch.png").exists()


def test_labels_have_their_classes_colours_and_only_flaws_are_red():
    clean, boxed, dotted = sample("a"), sample("b"), sample("c", (900, 1200))
    clean["instances"].gt_boxes.tensor[1] += 12
    detector.empty_box(boxed)
    dotted["image"] = dotted["image"].float()
    dotted["image"][1, 500, 500] = detector.NAN
    assert area_in(MISTAKE, drawn(clean)) == 0 < min(area_in(class_colour(n), drawn(clean)) for n in (0, 1))
    assert area_in(MISTAKE, drawn(boxed)) > 0 and area_in(MISTAKE, drawn(dotted)) == 1
    detector.nan_pixels(clean)
    assert area_in(MISTAKE, drawn(clean)) == 50 * 50


def test_the_signature_in_a_files_address_is_not_drawn():
    assert drawn(sample("https://files.example/a.jpg?sig=1/2")).tobytes() == drawn(sample("a.jpg")).tobytes()


def test_a_large_batch_shows_its_flawed_samples():
    samples = [sample(f"{number}.jpg") for number in range(64)]
    detector.nan_pixels(samples[-1])
    assert area_in(MISTAKE, drawn(*samples)) and drawn(*samples).size == drawn(*samples[:8]).size


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s["instances"].set("gt_masks", BitMasks(torch.ones(2, 30, 40))),
        lambda s: s["instances"].set("gt_masks", PolygonMasks([[[1, 1, 30, 1, 30, 25]]] * 2)),
        lambda s: s["instances"].set("gt_boxes", RotatedBoxes(torch.tensor([[20.0, 15, 10, 6, 30]] * 2))),
        lambda s: s.update(sem_seg=torch.arange(40).repeat(30, 1) // 20),
        lambda s: s.update(image=torch.linspace(-2, 2, 40).repeat(3, 30, 1).bfloat16()),
        lambda s: s.update(image=torch.arange(40).repeat(1, 30, 1)),
        lambda s: s.update(instances=s["instances"][:0]),
    ],
    ids=["bit masks", "polygons", "rotated", "sem_seg", "normalised", "grey", "no instance"],
)
def test_every_kind_of_label_and_image_shows_and_is_no_flaw(change):
    change(changed := sample("a"))
    assert (
        isinstance(drawn(changed), Image.Image) and drawn(changed).tobytes() != drawn(sample("a")).tobytes()
    )
    assert not Inspector(Detector(), True).flaws_of(changed).texts


@pytest.mark.parametrize("far", [3e8, 1e30, 1e308])
def test_a_huge_polygon_is_drawn_as_far_as_the_picture_goes(start, far):
    def outlined(reach):
        changed = sample("a")
        changed["instances"].gt_masks = PolygonMasks([[[1, 2, reach, 2, reach, reach, -reach, reach]]] * 2)
        return drawn(changed).tobytes()

    def job(gate):  # Pillow can crash on such a polygon, so this has a process of its own.
        assert outlined(far) == outlined(1e4) != drawn(sample("a")).tobytes()

    start.function(job).wait(seconds=30)


def test_a_segmentation_label_out_of_range_is_a_flaw_unless_it_is_the_ignored_one():
    model, head = torch.nn.Module(), torch.nn.Module()
    model.sem_seg_head, head.predictor, head.ignore_value = head, torch.nn.Conv2d(1, 4, 1), 255
    flaws = Inspector(model, True).flaws_of({"sem_seg": torch.tensor([[0, 3, 4, 255]])})
    assert flaws.texts == ["sem_seg has a class id out of range (0 to 3): 4"]
