"""A generated COCO-format data set, and the smallest real Faster R-CNN for it."""

import json
import random
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 70, 230)}
SPLITS = {"train": 16, "val": 5}


def generate(directory):
    """Writes images/, train.json, val.json, tiny.yaml and tiny_lazy.py."""
    draw_from = random.Random(0)
    (directory / "images").mkdir()
    for split, count in SPLITS.items():
        images, annotations = [], []
        for number in range(count):
            picture = Image.new("RGB", (80, 60), (128, 128, 128))
            images.append({"id": number + 1, "file_name": f"{split}{number}.png", "width": 80, "height": 60})
            for place in range(3):
                size, category = draw_from.randint(12, 22), draw_from.randrange(len(CLASSES))
                x, y = 26 * place + draw_from.randint(0, 4), draw_from.randint(0, 36)
                ImageDraw.Draw(picture).rectangle(
                    [x, y, x + size - 1, y + size - 1], [*CLASSES.values()][category]
                )
                shape = {"bbox": [x, y, size, size], "area": size * size, "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number + 1, "category_id": category + 1, **shape}
                )
            picture.save(directory / "images" / images[-1]["file_name"])
        categories = [{"id": number + 1, "name": name} for number, name in enumerate(CLASSES)]
        content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (directory / f"{split}.json").write_text(json.dumps(content))
    for config in (Path(__file__).parent / "configs").glob("tiny*"):
        shutil.copy(config, directory)
    return directory


def register(directory):
    """As `shapes_train` and `shapes_val`, the names that the configs use."""
    from detectron2.data.datasets import register_coco_instances

    for split in SPLITS:
        register_coco_instances(f"shapes_{split}", {}, f"{directory}/{split}.json", f"{directory}/images")


def config(directory, output_dir, *overrides):
    from detectron2.config import get_cfg

    cfg = get_cfg()
    cfg.merge_from_file(f"{directory}/tiny.yaml")
    cfg.merge_from_list(["OUTPUT_DIR", str(output_dir), *overrides])
    return cfg


def coco_flags(directory):
    """For `d2-tracking run`."""
    return [
        word
        for split in SPLITS
        for word in ("--coco", f"shapes_{split}", directory / f"{split}.json", directory / "images")
    ]
