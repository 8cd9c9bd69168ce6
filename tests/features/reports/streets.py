"""A generated data set with semantic and panoptic labels, and a model that gives prepared answers."""

import json
import random

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from tests.support.panoptic_standin import id2rgb

# As in Mask2Former's ADE20K, things and stuff are numbered together, and the things' own list is shorter.
NAMES = ["sky", "<b>road</b>", "car", "café", "never seen"]
COLOURS = [(70, 130, 180), (128, 64, 128), (0, 0, 142), (220, 220, 0), (9, 9, 9)]
THINGS = [2, 3]
HEIGHT, WIDTH, IGNORED = 48, 64, 255
_IDS = {10 + 3 * place: place for place in range(len(NAMES))}


def scene(number):
    """Returns each pixel's segment, with 0 for none, and each segment's class."""
    rng, segments = random.Random(number), np.full((HEIGHT, WIDTH), 1)
    segments[rng.randint(14, 22) :] = 300
    segments[-4:, :16] = 0
    for place in range(3):
        x, y = 21 * place + rng.randint(0, 4), rng.randint(22, 28)
        segments[y : y + 14, x : x + 14] = 70000 + place
    return segments, {1: 0, 300: 1, 70000: 2, 70001: 2, 70002: 3}


def labels(segments, classes):
    return np.vectorize(lambda key: classes.get(key, IGNORED))(segments).astype(np.uint8)


def generate(directory, images=7):
    for folder in ("images", "semantic", "panoptic"):
        (directory / folder).mkdir(parents=True)
    categories = [{"id": key, "name": NAMES[at], "isthing": int(at in THINGS)} for key, at in _IDS.items()]
    content = {"images": [], "annotations": [], "categories": categories}
    palette = np.array([*COLOURS, *[(128, 128, 128)] * (256 - len(COLOURS))], int)
    for number in range(images):
        (segments, classes), name = scene(number), f"{number}.png"
        noise = np.random.default_rng(number).integers(0, 30, (HEIGHT, WIDTH, 3))
        photo = (palette[labels(segments, classes)] + noise).astype(np.uint8)
        Image.fromarray(photo).save(directory / "images" / name)
        Image.fromarray(labels(segments, classes)).save(directory / "semantic" / name)
        Image.fromarray(id2rgb(segments)).save(directory / "panoptic" / name)
        listed = [
            {"id": key, "category_id": list(_IDS)[at], "iscrowd": 0, "area": int((segments == key).sum())}
            for key, at in classes.items()
        ]
        content["annotations"].append({"image_id": number, "file_name": name, "segments_info": listed})
        content["images"].append({"id": number, "file_name": "other.png", "width": WIDTH, "height": HEIGHT})
    (directory / "panoptic.json").write_text(json.dumps(content))
    return directory


def register(directory, name="streets"):
    records = [
        {
            "file_name": str(file),
            "sem_seg_file_name": str(directory / "semantic" / file.name),
            "image_id": int(file.stem),
        }
        for file in sorted((directory / "images").iterdir())
    ]
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).set(
        stuff_classes=NAMES,
        stuff_colors=COLOURS,
        thing_classes=[NAMES[at] for at in THINGS],
        thing_colors=[COLOURS[at] for at in THINGS],
        stuff_dataset_id_to_contiguous_id=_IDS,
        thing_dataset_id_to_contiguous_id={key: at for key, at in _IDS.items() if at in THINGS},
        ignore_label=IGNORED,
        panoptic_json=str(directory / "panoptic.json"),
        panoptic_root=str(directory / "panoptic"),
    )


def answer(number):
    """Shifts everything a little. Image 5's road is sky, and image 3's two cars are one."""
    segments, classes = scene(number)
    segments = np.roll(np.where(segments, segments, 300), 1 + number % 2, axis=1)
    merged = {5: (300, 1), 3: (70001, 70000)}.get(number, (None, None))
    if classes.pop(merged[0], None):
        segments[segments == merged[0]] = merged[1]
    return segments, classes


def model(inputs):
    segments, classes = answer(inputs[0]["image_id"])
    scores = torch.nn.functional.one_hot(torch.from_numpy(labels(segments, classes)).long(), len(NAMES))
    listed = [{"id": key, "category_id": at, "isthing": at in THINGS} for key, at in classes.items()]
    return [
        {"sem_seg": scores.permute(2, 0, 1).float(), "panoptic_seg": (torch.from_numpy(segments), listed)}
    ]
