"""A generated data set of COCO's proportions, and a detector that costs next to nothing."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

# The evaluator's cost of encoding a mask grows with the image's area, so small images are the harder test.
WIDTH, HEIGHT = 200, 150
DETECTIONS = 100
_OBJECTS, _SIDES = 7.3, (8, 70)


def generate(directory: Path, images: int, classes: int) -> None:
    """Write `labels.json`, one image that stands for all, and the detector's answers."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, classes + 1)  # A few classes have most of the objects.
    shares /= shares.sum()
    objects: list[dict] = []
    answers = np.zeros((images, DETECTIONS, 6), np.float32)
    for image in range(images):
        count = min(rng.poisson(_OBJECTS), 20)
        boxes, labels = _boxes(rng, count), rng.choice(classes, count, p=shares)
        for (x, y, width, height), label in zip(boxes.tolist(), labels.tolist(), strict=True):
            diamond = [
                x + width / 2,
                y,
                x + width,
                y + height / 2,
                x + width / 2,
                y + height,
                x,
                y + height / 2,
            ]
            entry = {"id": len(objects) + 1, "image_id": image, "category_id": label + 1}
            entry |= {"bbox": [x, y, width, height], "area": width * height / 2, "segmentation": [diamond]}
            objects.append(entry | {"iscrowd": int(rng.random() < 0.01)})
        # Each object draws four detections, ever less exact and less sure. The rest lie anywhere.
        doubt = np.repeat([1, 2, 3, 4], count)
        near = np.tile(boxes, (4, 1))
        near += rng.normal(0, 0.06, near.shape) * doubt[:, None] * near[:, [2, 3, 2, 3]]
        found = answers[image]
        found[:, :4], found[:, 4] = _boxes(rng, DETECTIONS), rng.choice(classes, DETECTIONS, p=shares)
        found[:, 5] = 0.05 + 0.6 * rng.random(DETECTIONS) ** 6
        found[: len(near), :4], found[: len(near), 5] = near, rng.uniform(0.3, 1, len(near)) / doubt
        is_named = np.flatnonzero(rng.random(len(near)) < 0.85 / doubt)
        found[is_named, 4] = np.tile(labels, 4)[is_named]
    answers[..., 2:4] = answers[..., 2:4].clip(2, _SIDES[1])
    answers[..., :2] = answers[..., :2].clip(0, [WIDTH, HEIGHT] - answers[..., 2:4])
    np.save(directory / "answers.npy", answers)
    Image.fromarray(rng.integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)).save(directory / "image.png")
    content = {
        "info": {},
        "images": [
            {"id": n, "file_name": "image.png", "width": WIDTH, "height": HEIGHT} for n in range(images)
        ],
        "categories": [{"id": label + 1, "name": f"class {label}"} for label in range(classes)],
        "annotations": objects,
    }
    (directory / "labels.json").write_text(json.dumps(content))


class Detector:
    def __init__(self, directory: Path, masks: bool) -> None:
        self._answers, self._masks = np.load(directory / "answers.npy"), masks

    def __call__(self, batch: list[dict]) -> list[dict]:
        found = torch.from_numpy(self._answers[batch[0]["image_id"]])
        corners = torch.cat([found[:, :2], found[:, :2] + found[:, 2:4]], dim=1)
        fields = {"pred_boxes": Boxes(corners), "pred_classes": found[:, 4].long(), "scores": found[:, 5]}
        if self._masks:
            masks = np.zeros((DETECTIONS, HEIGHT, WIDTH), bool)
            for mask, (x, y, width, height) in zip(masks, found[:, :4].int().tolist(), strict=True):
                mask[y : y + height, x : x + width] = _diamond(width, height)
            fields["pred_masks"] = torch.from_numpy(masks)
        return [{"instances": Instances((HEIGHT, WIDTH), **fields)}]


def _boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    sides = rng.uniform(*_SIDES, (count, 2))
    return np.hstack([rng.random((count, 2)) * ([WIDTH, HEIGHT] - sides), sides]).round(2)


@cache
def _diamond(width: int, height: int) -> np.ndarray:
    across, down = (abs((np.arange(side) + 0.5) * 2 / side - 1) for side in (width, height))
    return down[:, None] + across <= 1
