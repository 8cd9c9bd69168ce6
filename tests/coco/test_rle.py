import json
from itertools import groupby
from pathlib import Path

import detectron2
import numpy as np
import pytest
from pycocotools import mask as masks

from d2_tracking.coco.registration import checked, register_everywhere
from tests.support import tiny

MASK_HEAD = ["MODEL.MASK_ON", True, "MODEL.ROI_MASK_HEAD.CONV_DIM", 4]


def ring(box=(4, 6, 12, 20), shape=(40, 90)):
    """A mask with a hole, which no polygon of COCO's describes."""
    pixels, (x, y, width, height) = np.zeros(shape, np.uint8, order="F"), box
    pixels[y : y + height, x : x + width] = 1
    pixels[y + 4 : y + height - 4, x + 4 : x + width - 4] = 0
    return pixels


def packed(pixels):
    return {"size": list(pixels.shape), "counts": masks.encode(pixels)["counts"].decode()}


def listed(pixels):
    runs = [len(list(run)) for _, run in groupby(pixels.ravel("F"))]
    return {"size": list(pixels.shape), "counts": [0] * int(pixels[0, 0]) + runs}


def decoded(mask):
    return masks.decode(masks.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask)


@pytest.fixture
def painted(shapes, tmp_path):
    """The flags for the tiny data set with masks. Each image mixes both forms of RLE with a polygon."""
    flags = []
    for split in tiny.SPLITS:
        content = json.loads((shapes / f"{split}.json").read_text())
        for place, each in enumerate(content["annotations"]):
            x, y, size, _ = each["bbox"]
            pixels, square = (
                ring(each["bbox"], (60, 80)),
                [x, y, x + size, y, x + size, y + size, x, y + size],
            )
            each["segmentation"] = [packed(pixels), listed(pixels), [square]][place % 3]
        (tmp_path / f"{split}.json").write_text(json.dumps(content))
        flags.append([f"shapes_{split}", str(tmp_path / f"{split}.json"), str(shapes / "images")])
    return flags


@pytest.mark.parametrize("form", [packed, listed])
def test_sound_masks_need_no_copy(export, said, form):
    export.image()
    export.object([4, 6, 12, 20], segmentation=form(ring()), area=192)
    assert not export.read().repaired_json() and not said


@pytest.mark.parametrize(
    "mask",
    [
        [packed(ring())],
        packed(ring()) | {"size": [40.0, 90.0]},
        listed(ring()) | {"counts": [str(count) for count in listed(ring())["counts"]]},
    ],
)
def test_an_untidy_mask_is_repaired_to_the_same_pixels(export, mask):
    export.image()
    export.object([4, 6, 12, 20], segmentation=mask, area=192)
    file = export.read()
    assert file.repaired_json()
    assert np.array_equal(decoded(file.content["annotations"][0]["segmentation"]), ring())


def test_a_mask_without_a_box_gives_the_box_and_the_area(export):
    export.image()
    export.object(None, segmentation=listed(ring()))
    (annotation,) = export.read().content["annotations"]
    assert (annotation["bbox"], annotation["area"]) == ([4, 6, 12, 20], 192)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (packed(ring()) | {"size": [90, 40]}, r'has the "size" \[90, 40\].*Export the masks again'),
        (listed(ring()[::2, ::2]), r'has the "size" \[20, 45\]'),
        (packed(ring()) | {"counts": str(masks.encode(ring())["counts"])}, '"counts" for as many pixels'),
        ({"size": [40, 90], "counts": [5, 5]}, '"counts" for as many pixels'),
        ({"size": [40, 90], "counts": [3605, -5]}, '"counts" for as many pixels'),
        ({"size": [40, 90], "counts": "eJzz/w=="}, '"counts" for as many pixels'),
        ({"counts": [5, 5]}, 'needs a "size"'),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(export, mask, cause):
    export.image()
    export.object([4, 6, 12, 20], segmentation=mask)
    with pytest.raises(ValueError, match=f"labels.json: .*on 'a.png'.*{cause}"):
        export.read()


def test_the_polygon_format_trains_as_bitmask_does_and_evaluation_keeps_the_masks(
    start, shapes, painted, tmp_path
):
    def job(gate):
        import torch
        from detectron2.data import DatasetCatalog
        from detectron2.data.detection_utils import annotations_to_instances
        from detectron2.engine import DefaultTrainer
        from detectron2.evaluation import COCOEvaluator
        from detectron2.structures import PolygonMasks
        from detectron2.utils.env import seed_all_rng

        vars(np).setdefault("bool", bool)  # The 0.6 release uses it for masks; NumPy 1.24 to 1.26 lack it.
        entries = checked(painted)
        assert [entry.path for entry in entries] == [path for _, path, _ in painted]
        register_everywhere(entries)

        def weights(*options):
            seed_all_rng(1)
            cfg = tiny.config(shapes, tmp_path, "SOLVER.MAX_ITER", 2, "DATASETS.TEST", (), *options)
            (trainer := DefaultTrainer(cfg)).train()
            return trainer.model.state_dict()

        torch.testing.assert_close(weights(*MASK_HEAD), weights(*MASK_HEAD, "INPUT.MASK_FORMAT", "bitmask"))
        assert not any("mask_head" in name for name in weights())

        records = DatasetCatalog.get("shapes_val")
        assert isinstance(
            annotations_to_instances(records[0]["annotations"][2:], (60, 80)).gt_masks, PolygonMasks
        )
        evaluator = COCOEvaluator("shapes_val")
        evaluator.reset()
        for record in records:
            found = annotations_to_instances(record["annotations"], (60, 80))
            found.pred_boxes, found.pred_classes = found.gt_boxes, found.gt_classes
            found.pred_masks, found.scores = found.gt_masks.tensor, torch.ones(3)
            evaluator.process([record], [{"instances": found}])
        assert evaluator.evaluate()["segm"]["AP"] == pytest.approx(100)

    start.function(job).wait()


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_stock_tools_train_on_rle_in_ranks_and_their_workers(start, shapes, painted, tmp_path, is_lazy):
    tools = Path(detectron2.__file__).parent.parent / "tools"
    (tmp_path / "tiny.yaml").write_text(tiny.config(shapes, "out", *MASK_HEAD).dump())
    (tmp_path / "tiny_lazy.py").write_text((shapes / "tiny_lazy.py").read_text())
    if is_lazy:
        command = [tools / "lazyconfig_train_net.py", "--config-file", "tiny_lazy.py", "train.max_iter=4"]
        command += ["train.output_dir=out", "dataloader.train.mapper.use_instance_mask=True"]
    else:
        command = [tools / "train_net.py", "--num-gpus", 2, "--config-file", "tiny.yaml"]
        command += ["SOLVER.MAX_ITER", 4, "DATALOADER.NUM_WORKERS", 1]
    start.cli("run", *(word for flags in painted for word in ("--coco", *flags)), *command)
    metrics = (tmp_path / "out/metrics.json").read_text()
    assert "loss_mask" in metrics and "segm/AP" in metrics
