import json

import pytest
from PIL import Image

from d2_tracking.coco.file import CocoFile


class Export:
    """A COCO file under construction, with one class, and its folder of images."""

    def __init__(self, directory):
        self.path, self.images = directory / "labels.json", directory / "data/train"
        self.content = {"info": {}, "images": [], "annotations": [], "categories": [{"id": 1, "name": "nut"}]}

    def image(self, file="a.png", picture=None, orientation=None, **entry):
        """Saves the picture and lists it, at its stored size unless `entry` gives another."""
        picture = picture or Image.new("L", (90, 40))
        exif = Image.Exif()
        if orientation:
            exif[274] = orientation
        (self.images / file).parent.mkdir(parents=True, exist_ok=True)
        picture.save(self.images / file, exif=exif)
        size = {"width": picture.width, "height": picture.height}
        self.content["images"].append(
            {"id": len(self.content["images"]) + 1, "file_name": file} | size | entry
        )

    def object(self, bbox=(4, 6, 10, 20), **entry):
        """Adds an object to the latest image."""
        ids = {"id": len(self.content["annotations"]) + 1, "image_id": self.content["images"][-1]["id"]}
        self.content["annotations"].append(ids | {"category_id": 1, "bbox": bbox, "iscrowd": 0} | entry)

    def read(self):
        self.path.write_text(json.dumps(self.content))
        return CocoFile(str(self.path), str(self.images))


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path)


@pytest.fixture
def said(monkeypatch):
    """The warnings about COCO files."""
    messages = []
    monkeypatch.setattr(CocoFile, "warn", lambda self, message: messages.append(message))
    return messages
