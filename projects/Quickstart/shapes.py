"""Generates a small COCO-format data set of circles, squares and triangles."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"circle": (225, 140, 50), "square": (60, 110, 210), "triangle": (70, 170, 90)}
SPLITS = {"train": 200, "val": 24}
WIDTH, HEIGHT = 160, 120


def generate(directory):
    """Writes train.json, val.json and images/ into `directory`, unless it exists."""
    directory = Path(directory)
    if directory.exists():
        return
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Renamed when complete, so that an interrupted or a simultaneous run never sees half a data set.
    with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
        draft = Path(scratch, "shapes")
        (draft / "images").mkdir(parents=True)
        for split, count in SPLITS.items():
            write_split(draft, split, count)
        try:
            draft.rename(directory)
        except OSError:
            if not directory.exists():
                raise


def write_split(directory, split, count):
    rng = random.Random(split)
    images, annotations = [], []
    for image_id in range(1, count + 1):
        picture, objects = draw_scene(rng)
        name = f"{split}_{image_id:03d}.png"
        picture.save(directory / "images" / name)
        images.append({"id": image_id, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for each in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "iscrowd": 0, **each})
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / f"{split}.json").write_text(json.dumps(content))


def draw_scene(rng):
    def near(colour, spread):
        return tuple(part + rng.randint(-spread, spread) for part in colour)

    picture = Image.new("RGB", (WIDTH, HEIGHT), near((185, 185, 185), 12))
    draw = ImageDraw.Draw(picture)
    for _ in range(12):  # Clutter.
        draw.line(
            [(rng.randrange(WIDTH), rng.randrange(HEIGHT)) for _ in range(2)], near((165, 165, 165), 25)
        )
    objects = []
    for cell in rng.sample(range(6), rng.randint(2, 5)):
        size, category = rng.randint(16, 44), rng.randrange(len(COLOURS))
        x = cell % 3 * (WIDTH // 3) + rng.randint(0, WIDTH // 3 - size)
        y = cell // 3 * (HEIGHT // 2) + rng.randint(0, HEIGHT // 2 - size)
        right, bottom = x + size - 1, y + size - 1
        shape, colour = list(COLOURS.items())[category]
        if shape == "circle":
            draw.ellipse([x, y, right, bottom], near(colour, 30))
        elif shape == "square":
            draw.rectangle([x, y, right, bottom], near(colour, 30))
        else:
            draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], near(colour, 30))
        objects.append({"category_id": category + 1, "bbox": [x, y, size, size], "area": size * size})
    return picture, objects


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="where to write train.json, val.json and images/")
    generate(parser.parse_args().directory)
