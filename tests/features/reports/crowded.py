"""Random COCO data on a coarse grid, where equal scores and overlaps of exactly 0.1 and 0.5 are common."""

import contextlib
import copy
import io
import random

import numpy as np
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIDE = 24


def shape(rng, near=None):
    if near:
        x, y, width, height = (max(1, value + rng.choice([0, 0, 0, -2, -1, 1, 2])) for value in near["bbox"])
    else:
        x, y, width, height = (rng.randint(1, 6) * 2 for _ in range(4))
    pixels = np.zeros((SIDE, SIDE), np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    pixels[y, x] = rng.random() < 0.5
    return {"bbox": [x, y, width, height], "segmentation": masks.encode(pixels), "area": width * height}


def generate(seed, images=12):
    """Returns a COCO file's content and detections. Class 9 has no object, and some images have nothing."""
    rng, objects, detections = random.Random(seed), [], []
    for image in range(1, images + 1):
        here = [
            {**shape(rng), "category_id": rng.choice([2, 2, 5, 7]), "iscrowd": int(rng.random() < 0.15)}
            for _ in range(rng.choice([0, 1, 3, 6]))
        ]
        objects += [{**each, "image_id": image, "id": len(objects) + at} for at, each in enumerate(here, 1)]
        for _ in range(rng.choice([0, 4, 15])):
            near = rng.choice([None, *here])
            label = near["category_id"] if near and rng.random() < 0.7 else rng.choice([2, 5, 7, 9])
            found = {**shape(rng, near), "category_id": label, "score": rng.randint(1, 12) / 12}
            detections.append(found | {"image_id": image})
    content = {
        "info": {},
        "images": [{"id": image, "width": SIDE, "height": SIDE} for image in range(1, images + 1)],
        "categories": [{"id": key, "name": str(key)} for key in (2, 5, 7, 9)],
        "annotations": objects,
    }
    rng.shuffle(detections)
    return content, detections


def evaluated(content, detections, task, kind=COCOeval, **params):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(content)
        truth.createIndex()
        evaluation = kind(truth, truth.loadRes(copy.deepcopy(detections)), task)
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation
