"""A digest changes with the labels, and with nothing else."""

import copy
import json
import shutil

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, DatasetFromList, MapDataset, MetadataCatalog
from detectron2.data.samplers import InferenceSampler
from detectron2.evaluation import COCOEvaluator, LVISEvaluator
from detectron2.structures import BoxMode
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as mask_util
from torch.utils.data import DataLoader, Subset

from d2_tracking.capture.datasets import describe, describe_test_set
from tests.features.reports import scenes
from tests.features.reports.test_lvis import federated

CLASSES = ["nut", "bolt"]


def thing(**changes):
    box = {"bbox": [1.5, 2, 30.25, 40], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    return box | {"segmentation": [[0, 0, 9, 0, 9, 9.5]], "keypoints": [1.5, 2.5, 2]} | changes


def two_images(**changes):
    return [
        {"file_name": "/data/a.jpg", "image_id": 1, "annotations": [thing(**changes), thing(category_id=1)]},
        {"file_name": "/data/b.jpg", "image_id": 2, "annotations": []},
    ]


def digest(records, classes=CLASSES):
    return describe("parts", "train", records, classes).digest


def square(size=4):
    mask = np.zeros((10, 10), np.uint8, order="F")
    mask[:size, :size] = 1
    return mask


def test_the_digest_is_the_one_that_journals_hold():
    found = describe("parts", "train", two_images(), CLASSES)
    assert (found.images, found.objects, found.classes, found.digest) == (2, 2, CLASSES, "1701f8eccfe3ab80")


def test_every_change_of_the_labels_gives_another_digest():
    first, second = two_images()
    variants = [
        [first, second],
        [first],
        [first, second, second],
        [first, first, second, second],
        [first, second | {"file_name": "/data/c.jpg"}],
        [first | {"file_name": "b.jpg"}, second | {"file_name": "a.jpg"}],
        [first | {"annotations": first["annotations"][:1]}, second | {"annotations": [thing(category_id=1)]}],
        [first | {"neg_category_ids": [3]}, second],
        [first | {"not_exhaustive_category_ids": [3]}, second],
        two_images(bbox=[1.5, 2, 30.26, 40]),
        two_images(bbox_mode=BoxMode.XYXY_ABS),
        two_images(bbox=[1.5, 2, 30.25, 40, 5], bbox_mode=BoxMode.XYWHA_ABS),
        two_images(category_id=1),
        two_images(iscrowd=1),
        two_images(keypoints=[1.5, 2.5, 1]),
        two_images(keypoints=[]),
        two_images(segmentation=[]),
        two_images(segmentation=[[0, 0, 9, 0, 9, 9.6]]),
        two_images(segmentation=[[0, 0, 9, 0], [9, 9.5]]),
        two_images(segmentation=square(4)),
        two_images(segmentation=square(5)),
    ]
    digests = [digest(records) for records in variants]
    digests += [digest(two_images(), classes) for classes in (["bolt", "nut"], ["nut", "screw"], ["nut"])]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    "changes",
    [
        {"id": 77, "area": 5, "iscrowd": False},
        {"bbox": (1.5, 2.0, 31.75, 42.0), "bbox_mode": BoxMode.XYXY_ABS},
        {"bbox": np.array([1.5, 2, 31.75, 42]), "bbox_mode": 0},
        {"bbox": np.float32([1.5, 2, 30.25, 40]), "category_id": np.int64(0), "iscrowd": np.bool_(False)},
        {"segmentation": [np.array([0, 0, 9, 0, 9, 9.5])], "keypoints": np.array([[1.5, 2.5, 2]])},
    ],
)
def test_another_spelling_gives_the_same_digest(changes):
    assert digest(two_images(**changes)) == digest(two_images())


def test_a_mask_is_the_same_as_a_bitmask_and_as_any_rle():
    rle = mask_util.encode(square(2))
    spellings = [square(2).astype(bool), rle, rle | {"counts": rle["counts"].decode()}]
    spellings.append({"size": [10, 10], "counts": [0, 2, 8, 2, 88]})
    assert len({digest(two_images(segmentation=mask)) for mask in spellings}) == 1


@settings(max_examples=50)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 999)), max_size=4), min_size=1, max_size=6),
    st.sampled_from(["{}", "/mnt/other/{}", "C:\\images\\{}", "https://host/a/{}?signature=1/2"]),
    st.randoms(use_true_random=False),
)
def test_order_ids_and_folders_do_not_count(labels, place, rng):
    records = [
        {"file_name": f"{n % 4}.jpg", "annotations": [thing(category_id=c, bbox=[x] * 4) for c, x in row]}
        for n, row in enumerate(labels)
    ]
    moved = copy.deepcopy(records)
    rng.shuffle(moved)
    for number, record in enumerate(moved):
        rng.shuffle(record["annotations"])
        record.update(file_name=place.format(record["file_name"]), image_id=number)
    assert digest(moved) == digest(records)


@pytest.mark.parametrize("key", ["sem_seg_file_name", "pan_seg_file_name"])
def test_one_pixel_of_a_label_file_counts_and_its_place_does_not(tmp_path, key):
    def of(file):
        return digest([{"file_name": "a.jpg", key: str(tmp_path / file)}])

    pixels = np.random.default_rng(0).integers(0, 9, (300, 300), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", compress_level=0)
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    pixels[0, 0] += 1
    Image.fromarray(pixels).save(tmp_path / "fixed.png", compress_level=0)
    assert (tmp_path / "fixed.png").stat().st_size == (tmp_path / "a.png").stat().st_size
    assert of("copy.png") == of("a.png") != of("fixed.png")
    assert of("one.zip@/a.png") == of("two.zip@/a.png") != of("one.zip@/b.png")


def test_panoptic_segments_are_objects():
    def described(*classes):
        segments = [{"id": key, "category_id": category} for key, category in classes]
        return describe("streets", "test", [{"file_name": "a.jpg", "segments_info": segments}], CLASSES)

    assert described((7, 0), (9, 1)).objects == 2
    assert described((7, 0), (9, 1)).digest == described((9, 1), (7, 0)).digest
    assert described((7, 0), (9, 1)).digest != described((7, 1), (9, 0)).digest


def test_images_without_labels_are_counted():
    found = describe("unlabelled", "test", [{"file_name": "a.jpg"}, {"image_id": 3}], [])
    assert (found.images, found.objects) == (2, 0)


@pytest.mark.parametrize("record", ["a.jpg", ("a.jpg", 3), {}, two_images(category_id="nut")[0]])
def test_records_of_another_format_are_unknown(record):
    assert describe("parts", "train", [*two_images(), record], CLASSES) is None


def test_only_a_whole_list_of_records_is_read_from_a_loader():
    class Drawn(DatasetFromList):
        def __getitem__(self, index):
            pytest.fail("the script's code was run")

    class Endless:
        dataset = property(lambda self: self)

    records = DatasetFromList(two_images())
    mapped = DataLoader(MapDataset(records, pytest.fail), sampler=InferenceSampler(2))
    assert describe_test_set(None, None, mapped).digest == digest(two_images(), [])
    batches = iter([two_images()])
    for loader in (DataLoader(Subset(records, [0])), DataLoader(Drawn(two_images())), Endless(), batches):
        assert describe_test_set(None, None, loader) is None
    assert list(batches) == [two_images()]


def scored_against(evaluator, name="scenes"):
    return describe_test_set(name, [evaluator], None)


def test_a_coco_file_and_its_records_are_the_same_labels(scenes_set):
    records = describe("scenes", "test", DatasetCatalog.get("scenes"), scenes.NAMES)
    truth = scored_against(COCOEvaluator("scenes"))
    assert (truth.images, truth.objects, truth.classes) == (3, 12, scenes.NAMES)
    assert truth.digest == records.digest


def test_a_cached_conversion_counts_and_not_the_records_that_replaced_it(tmp_path):
    def register(records):
        DatasetCatalog.register("parts", lambda: copy.deepcopy(records))
        MetadataCatalog.get("parts").set(
            thing_classes=CLASSES, thing_dataset_id_to_contiguous_id={9: 0, 4: 1}
        )
        try:
            return scored_against(COCOEvaluator("parts", output_dir=str(tmp_path)), "parts")
        finally:
            DatasetCatalog.remove("parts")
            MetadataCatalog.remove("parts")

    corners = np.sort(np.random.default_rng(0).uniform(0, 4000, (300, 4))).tolist()
    objects = [thing(bbox=box, bbox_mode=BoxMode.XYXY_ABS) for box in corners]
    objects += [thing(bbox=box, category_id=1) for box in corners]
    old = [{"file_name": "a.jpg", "width": 4000, "height": 4000, "annotations": objects}]
    assert register(old).digest == digest(old)
    assert register([old[0] | {"annotations": objects[1:]}]).digest == digest(old)


@pytest.mark.parametrize("kind", [COCOEvaluator, LVISEvaluator])
def test_scoring_masks_does_not_change_the_digest(scenes_set, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(np, "float", float, raising=False)  # The LVIS API still uses it.
    file = tmp_path / "data/scenes.json"
    federated(json.loads(file.read_text()), file, 11)
    seen = kind("scenes", ("segm",))
    unseen = kind("scenes", ("segm",))
    before = scored_against(seen).digest
    scenes.evaluate(seen)
    scenes.evaluate(unseen)
    assert scored_against(seen).digest == before
    assert scored_against(unseen) is None  # Its polygons are gone.
    federated(json.loads(file.read_text()), file, 8)
    assert scored_against(kind("scenes")).digest != before
