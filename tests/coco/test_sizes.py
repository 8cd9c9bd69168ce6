import numpy as np
import pytest
from detectron2.data.detection_utils import read_image
from PIL import Image, ImageFile


@pytest.mark.parametrize("bbox", [[26, 60, 10, 20], None])
def test_labels_on_the_upright_picture_stay_and_the_size_is_corrected(export, said, bbox):
    """Label Studio gives the stored size, but shows the image upright."""
    export.image("a.png", orientation=6)
    export.object(bbox, segmentation=[[26, 60, 36, 60, 36, 80, 26, 80]])
    export.image("b.png", Image.new("L", (60, 30)), orientation=8)
    export.object([2, 2, 9, 9], segmentation=[[2, 2, 11, 2, 11, 11]])
    content = export.read().content
    assert [(each["width"], each["height"]) for each in content["images"]] == [(40, 90), (30, 60)]
    assert [each["bbox"] for each in content["annotations"]] == [[26, 60, 10, 20], [2, 2, 9, 9]]
    (message,) = said
    assert "The labels fit only the real sizes" in message


def test_an_rle_mask_of_the_real_size_settles_it(export):
    export.image(width=180, height=80)
    export.object(segmentation={"size": [40, 90], "counts": [5, 5, 3590]})
    assert export.read().content["images"][0]["width"] == 90


@pytest.mark.parametrize(
    ("image", "boxes"),
    [
        ({"orientation": 6}, [[5, 5, 9, 9]]),
        ({"orientation": 6}, [[70, 5, 9, 9]]),
        ({"orientation": 6}, [[70, 5, 9, 9], [5, 70, 9, 9]]),
        ({"width": 40, "height": 90}, [[5, 70, 9, 9]]),
        ({"width": 45, "height": 20}, [[5, 5, 9, 9]]),
        ({"width": 180, "height": 80}, [[120, 8, 40, 20]]),
        ({"width": 91}, [[0, 0, 91, 40]]),
    ],
)
def test_a_wrong_size_is_refused_unless_the_labels_fit_only_the_real_one(export, image, boxes):
    export.image("a.jpg", **image)
    for box in boxes:
        export.object(box)
    with pytest.raises(ValueError, match="labels.json: 1 of its images .*'a.jpg' is .*exiftool.*originals"):
        export.read()
    del export.content["images"][0]["width"], export.content["images"][0]["height"]
    export.object([1, 1, 20, 1])
    assert export.read().content["annotations"][0]["bbox"] == boxes[0]


def test_one_stray_box_does_not_decide_for_many_images(export):
    for place in range(12):
        export.image(f"{place}.jpg", orientation=6)
        export.object([5, 5 if place else 70, 9, 9])
    with pytest.raises(ValueError, match="12 of its images"):
        export.read()


def test_turned_photographs_do_not_decide_for_a_resized_one(export):
    export.image("a.jpg", orientation=6)
    export.object([5, 70, 9, 9])
    export.image("b.jpg", width=180, height=80)
    export.object()
    with pytest.raises(ValueError, match=r"'b.jpg' is \(90, 40\), not \(180, 80\)"):
        export.read()


def test_an_image_without_objects_takes_its_real_size(export, said):
    export.image()
    export.object()
    export.image("b.jpg", orientation=6)
    file = export.read()
    assert file.repaired_json() and not said
    assert [(each["width"], each["height"]) for each in file.content["images"]] == [(90, 40), (40, 90)]


def test_a_turn_that_the_size_cannot_show_is_pointed_out(export, said):
    export.image("a.jpg", orientation=6, width=40, height=90)
    export.object()
    export.image("b.jpg", orientation=3)
    export.object()
    export.image("c.jpg", Image.new("L", (40, 40)), orientation=6)
    export.object()
    assert [each["bbox"] for each in export.read().content["annotations"]] == [[4, 6, 10, 20]] * 3
    (message,) = said
    assert message.startswith("2 of its images are turned or mirrored by EXIF") and "b.jpg" in message


@pytest.mark.parametrize("file", ["a.jpg", "a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize("orientation", [None, 3, 6, 9])
def test_a_header_gives_the_size_that_detectron2_reads(export, file, orientation):
    export.image(file, orientation=orientation)
    (image,) = export.read().content["images"]
    assert (image["height"], image["width"]) == read_image(str(export.images / file)).shape[:2]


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
    assert "1 of its images cannot be opened" in said[0] and "'a.npy'" in said[0]
    del export.content["images"][0]["width"]
    with pytest.raises(ValueError, match="cannot open 'a.npy'"):
        export.read()
