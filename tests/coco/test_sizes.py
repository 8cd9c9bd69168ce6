import numpy as np
import pytest
from detectron2.data.detection_utils import read_image
from PIL import Image, ImageFile
from pycocotools import mask as masks

from d2_tracking.coco.headers import read_headers


def marked(size=(90, 40), box=(60, 4, 20, 10)):
    """A white box, whose top left pixel is grey."""
    picture, (x, y, width, height) = Image.new("L", size), box
    picture.paste(255, (x, y, x + width, y + height))
    picture.putpixel((x, y), 100)
    return picture


def outline(x, y, width, height):
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def rle(picture):
    encoded = masks.encode(np.asfortranarray(np.array(picture) > 0, np.uint8))
    return encoded | {"counts": encoded["counts"].decode()}


def assert_on_the_box(export, content):
    """Compares the labels with the pixels that detectron2 reads."""
    for each in content["annotations"]:
        image = content["images"][each["image_id"] - 1]
        pixels = read_image(str(export.images / image["file_name"]))
        assert pixels.shape == (image["height"], image["width"])
        rows, columns = np.nonzero(pixels)
        assert each["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert each["area"] == len(rows)
        if isinstance(mask := each["segmentation"], list):
            mask = masks.merge(masks.frPyObjects(mask, *pixels.shape))
        assert (masks.decode(mask) == (pixels > 0)).all()
        if "keypoints" in each:
            assert pixels[int(each["keypoints"][1]), int(each["keypoints"][0])] == 100


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("mask", [outline(60, 4, 20, 10), rle(marked())], ids=["polygon", "rle"])
def test_labels_on_the_stored_pixels_are_turned_with_the_image(export, said, orientation, mask):
    for file, turn in (("a.png", 6), ("b.png", orientation)):
        export.image(file, marked(), turn)
        export.object([60, 4, 20, 10], segmentation=mask)
    assert_on_the_box(export, export.read().content)
    (message,) = said
    assert "such as 'a.png', which is 40x90 and not 90x40. The labels fit only the stored pixels" in message


def test_keypoints_are_turned_unless_the_image_is_mirrored(export):
    export.image("a.png", marked(), 8)
    export.object([60, 4, 20, 10], segmentation=outline(60, 4, 20, 10), keypoints=[60, 4, 2, 0, 0, 0])
    content = export.read().content
    assert_on_the_box(export, content)
    assert content["annotations"][0]["keypoints"][3:] == [0, 0, 0]
    export.image("b.png", marked(), 5)
    export.object([60, 4, 20, 10], keypoints=[60, 4, 2, 0, 0, 0])
    with pytest.raises(ValueError, match="EXIF mirrors 'b.png'"):
        export.read()


@pytest.mark.parametrize("bbox", [[26, 60, 10, 20], None])
def test_labels_on_the_upright_picture_stay_and_the_size_is_corrected(export, said, bbox):
    """Label Studio gives the stored size, but shows the image upright."""
    export.image("a.png", marked(), 6)
    export.object(bbox, segmentation=outline(26, 60, 10, 20))
    assert_on_the_box(export, export.read().content)
    assert "The labels fit only the real sizes" in said[0]


@pytest.mark.parametrize("mask", [outline(120, 8, 40, 20), rle(marked((180, 80), (120, 8, 40, 20)))])
def test_labels_follow_an_image_that_was_shrunk(export, said, mask):
    export.image("a.png", marked(), width=180, height=80)
    export.object([120, 8, 40, 20], segmentation=mask)
    assert_on_the_box(export, export.read().content)
    assert "The labels are scaled" in said[0]


def test_a_size_that_is_one_pixel_off_is_accepted(export):
    export.image(width=91)
    export.object([0, 0, 91, 40])
    assert export.read().content["annotations"][0]["bbox"] == pytest.approx([0, 0, 90, 40])


@pytest.mark.parametrize(
    ("image", "boxes", "cause"),
    [
        ({"orientation": 6}, [[5, 5, 9, 9]], "40x90 and not 90x40. Its EXIF orientation.*exiftool"),
        ({"orientation": 6}, [[70, 5, 9, 9], [5, 70, 9, 9]], "Its EXIF orientation"),
        ({"width": 40, "height": 90}, [[5, 70, 9, 9]], "has lost its EXIF orientation"),
        ({"width": 45, "height": 20}, [[5, 5, 9, 9]], "90x40 and not 45x20. It seems to be resized"),
        ({"width": 200, "height": 200}, [[150, 5, 9, 9]], "cropped, stretched"),
    ],
)
def test_a_size_that_leaves_the_labels_in_doubt_is_refused(export, image, boxes, cause):
    export.image("a.jpg", **image)
    for box in boxes:
        export.object(box)
    with pytest.raises(ValueError, match=f"labels.json: 1 of its 1 images .*'a.jpg'.*{cause}"):
        export.read()


def test_one_stray_box_does_not_decide_for_many_images(export):
    for place in range(12):
        export.image(f"{place}.jpg", orientation=6)
        export.object([5 if place else 70, 5, 9, 9])
    with pytest.raises(ValueError, match="12 of its 12 images"):
        export.read()


def test_an_image_without_objects_takes_its_real_size(export, said):
    export.image()
    export.object()
    export.image("b.jpg", orientation=6)
    file = export.read()
    assert file.repaired and not said
    assert [(each["width"], each["height"]) for each in file.content["images"]] == [(90, 40), (40, 90)]


def test_a_half_turn_is_doubted_unless_other_images_show_that_the_tool_follows_exif(export, said):
    export.image("a.jpg", orientation=3)
    export.object()
    assert export.read().content["annotations"][0]["bbox"] == [4, 6, 10, 20]
    assert "EXIF turns or mirrors 1 of its 1 images, such as 'a.jpg'" in said.pop()
    export.image("b.jpg", orientation=6, width=40, height=90)
    export.object()
    assert (export.read().content["annotations"][0]["bbox"], said) == ([4, 6, 10, 20], [])


@pytest.mark.parametrize("file", ["a.jpg", "a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize("orientation", [None, 3, 6, 9])
def test_a_header_gives_the_size_that_detectron2_reads(export, file, orientation):
    export.image(file, orientation=orientation)
    (header,) = read_headers(export.content["images"], str(export.images), pytest.fail)
    assert header.upright[::-1] == read_image(str(export.images / file)).shape[:2]


@pytest.mark.parametrize("file", ["a.jpg", "a.png", "a.tif"])
def test_no_pixels_are_decoded(export, monkeypatch, file):
    export.image(file)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    assert (export.read().content["images"][0]["width"], decoded) == (90, [])


def test_an_image_for_a_custom_mapper_keeps_its_size(export, said):
    export.image(file_name="a.npy")
    export.object()
    np.save(export.images / "a.npy", np.zeros((40, 90, 7)))
    assert export.read().content["images"][0]["width"] == 90
    assert "1 of its 1 images cannot be opened, such as 'a.npy'" in said[0]
