"""Files in the shape that each labelling tool exports, through detectron2's loader, mapper and evaluator."""

import json
from pathlib import Path

import detectron2
import numpy as np
import pytest
from PIL import Image

from d2_tracking import Run, TrackingEvaluator
from d2_tracking.coco.registration import checked, register_everywhere
from tests.coco.test_rle import MASK_HEAD, listed, packed, ring
from tests.features.reports import scenes
from tests.support import tiny

NUT, BOLT = [4, 6, 12, 20], [50, 10, 30, 16]


def outline(x, y, width, height):
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def objects(masks, ids, image_id, category_ids, **more):
    return [
        {"id": key, "image_id": image_id, "category_id": category, "bbox": box, "area": box[2] * box[3]}
        | {"segmentation": mask, "iscrowd": 0, **more}
        for box, mask, key, category in zip([NUT, BOLT], masks, ids, category_ids, strict=True)
    ]


def cvat(masks):
    """A brush mask is a crowd, in uncompressed RLE."""
    attributes = {"occluded": False, "rotation": 0.0}
    annotations = objects(masks, [1, 2], 1, [1, 2], attributes=attributes)
    brushed = {"id": 3, "bbox": [24, 6, 12, 20], "segmentation": listed(ring((24, 6, 12, 20))), "iscrowd": 1}
    if any(masks):
        annotations.append(annotations[0] | brushed)
    return {
        "licenses": [{"name": "", "id": 0, "url": ""}],
        "info": {"contributor": "", "year": ""},
        "categories": [{"id": 1, "name": "nut", "supercategory": ""}, {"id": 2, "name": "bolt"}],
        "images": [{"id": 1, "width": 90, "height": 40, "file_name": "a.jpg", "date_captured": 0}],
        "annotations": annotations,
    }


def label_studio(masks):
    """Ids start at 0, the path is the server's, and a task without labels has no size."""
    return {
        "images": [
            {"width": 90, "height": 40, "id": 0, "file_name": "../../label-studio/media/upload/3/a.jpg"},
            {"width": None, "height": None, "id": 1, "file_name": "/data/upload/3/b.jpg"},
        ],
        "categories": [{"id": 0, "name": "nut"}, {"id": 1, "name": "bolt"}],
        "annotations": objects(masks, [0, 1], 0, [0, 1], ignore=0),
        "info": {"contributor": "Label Studio"},
    }


def labelme(masks):
    """As its labelme2coco.py writes on Windows."""
    names = ["_background_", "nut", "bolt"]
    return {
        "info": {"description": None},
        "type": "instances",
        "images": [{"url": None, "file_name": "JPEGImages\\a.jpg", "height": 40, "width": 90, "id": 0}],
        "categories": [{"supercategory": None, "id": key, "name": name} for key, name in enumerate(names)],
        "annotations": objects(masks, [0, 1], 0, [1, 2]),
    }


def roboflow(masks):
    """The first category is a parent without objects."""
    classes = [{"id": key, "name": name, "supercategory": "Nut"} for key, name in [(1, "nut"), (2, "bolt")]]
    return {
        "info": {"version": "1"},
        "categories": [{"id": 0, "name": "Nut", "supercategory": "none"}, *classes],
        "images": [{"id": 0, "license": 1, "file_name": "a.jpg", "height": 40, "width": 90}],
        "annotations": objects(masks, [0, 1], 0, [1, 2]),
    }


def via(masks):
    """Some versions refer to an image by text, give a polygon without its list, and repeat categories."""
    return {
        "info": {"version": "1.0"},
        "images": [{"id": 0, "width": 90, "height": 40, "file_name": "a.jpg", "date_captured": ""}],
        "annotations": objects(masks, [0, 1], "0", [1, 2]),
        "categories": [{"id": 1, "name": "nut"}, {"id": 2, "name": "bolt"}] * 2,
    }


POLYGONS = [[outline(*NUT)], [outline(*BOLT)]]
BOXES = [[], []]
MIXED = [[outline(*NUT)], []]
WITH_MASKS = {
    "cvat polygons": cvat(POLYGONS),
    "label studio polygons": label_studio(POLYGONS),
    "labelme polygons": labelme(POLYGONS),
    "roboflow polygons": roboflow(POLYGONS),
    "roboflow rle": roboflow([packed(ring(NUT)), [outline(*BOLT)]]),
    "via polygons": via(POLYGONS),
    "via flat polygons": via([outline(*NUT), outline(*BOLT)]),
}
WITHOUT_MASKS = {
    "cvat boxes": cvat(BOXES),
    "cvat mixed": cvat(MIXED),
    "label studio boxes": label_studio(BOXES),
    "label studio mixed": label_studio(MIXED),
    "labelme rectangle": labelme([[outline(*NUT)], [[50, 10, 80, 26]]]),
    "roboflow boxes": roboflow(BOXES),
    "roboflow mixed": roboflow(MIXED),
}


def saved(directory, name, content):
    """Returns the three words of `--coco`."""
    images = directory / "JPEGImages"
    images.mkdir(exist_ok=True)
    for file in ("a.jpg", "b.jpg"):
        Image.new("RGB", (90, 40)).save(images / file)
    (directory / f"{name}.json").write_text(json.dumps(content))
    return name, str(directory / f"{name}.json"), str(images)


def test_each_tools_export_is_mapped_and_its_own_labels_score_100(start, tmp_path):
    def job(gate):
        import torch
        from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
        from detectron2.evaluation import COCOEvaluator
        from detectron2.structures import BitMasks

        vars(np).setdefault("bool", bool)  # The 0.6 release uses it for masks; NumPy 1.24 to 1.26 lack it.
        for name, content in (WITH_MASKS | WITHOUT_MASKS).items():
            register_everywhere(checked([saved(tmp_path, name, content)]))
            masked = name in WITH_MASKS
            mapper = DatasetMapper(True, augmentations=[], image_format="BGR", use_instance_mask=masked)
            record = DatasetCatalog.get(name)[0]
            found = mapper(record)["instances"]
            classes = MetadataCatalog.get(name).thing_classes
            assert [classes[each] for each in found.gt_classes] == ["nut", "bolt"], name
            assert found.gt_boxes.tensor.tolist() == [[4, 6, 16, 26], [50, 10, 80, 26]], name
            found.pred_boxes = found.gt_boxes
            found.pred_classes = found.gt_classes
            found.scores = torch.ones(2)
            if masked:
                masks = found.gt_masks
                if not isinstance(masks, BitMasks):
                    masks = BitMasks.from_polygon_masks(masks, 40, 90)
                found.pred_masks = masks.tensor
            evaluator = COCOEvaluator(name)
            evaluator.reset()
            evaluator.process([record], [{"instances": found}])
            scores = {task: result["AP"] for task, result in evaluator.evaluate().items()}
            assert scores == pytest.approx(dict.fromkeys(["bbox", "segm"][: 1 + masked], 100)), name

    start.function(job, env={"TMPDIR": tmp_path}).wait()


def test_objects_without_masks_keep_none_and_only_a_mask_head_is_refused(start, shapes, tmp_path):
    def job(gate):
        from detectron2.data import DatasetCatalog
        from detectron2.data.detection_utils import annotations_to_instances
        from detectron2.modeling import build_model

        register_everywhere(checked([saved(tmp_path, "parts", roboflow(MIXED))]))
        annotations = DatasetCatalog.get("parts")[0]["annotations"]
        assert [each.get("segmentation") for each in annotations] == [[outline(*NUT)], None]
        instances = annotations_to_instances(annotations, (40, 90))  # As a custom mapper calls it.
        assert len(instances) == 2 and not instances.has("gt_masks")
        build_model(tiny.config(shapes, tmp_path))
        with pytest.raises(ValueError, match="--coco parts: 1 of its objects have no mask.*'a.jpg'.*MASK_ON"):
            build_model(tiny.config(shapes, tmp_path, *MASK_HEAD))

    assert "1 of its objects have no mask" in start.function(job, env={"TMPDIR": tmp_path}).wait().output


def test_a_report_on_records_of_which_one_has_no_mask_scores_only_the_boxes(start, tmp_path):
    data = scenes.generate(tmp_path / "data", 3)

    def job(gate):
        records = scenes.register(data)
        del records[1]["annotations"][0]["segmentation"]
        scenes.register_records("own", records)
        scenes.evaluate(TrackingEvaluator("own", tmp_path / "out"), dataset="own")

    assert "The report on own has no segm scores" in start.function(job).wait().output
    assert Run.open(tmp_path / "out").per_class("own", "bbox")
    assert not any("/segm/" in name for name in scenes.report(tmp_path / "out"))


@pytest.mark.slow
def test_ranks_refuse_a_mask_head_for_a_file_with_missing_masks(start, shapes, tmp_path):
    (tmp_path / "tiny.yaml").write_text(tiny.config(shapes, "out", *MASK_HEAD).dump())
    script = Path(detectron2.__file__).parent.parent / "tools/train_net.py"
    flags = ["--coco", *saved(tmp_path, "shapes_train", cvat(MIXED))]
    job = start.cli("run", *flags, script, "--num-gpus", 2, "--config-file", "tiny.yaml", code=1)
    assert "ValueError: --coco shapes_train: 1 of its objects have no mask" in job.output
