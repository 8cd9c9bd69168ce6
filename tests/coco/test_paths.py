import shutil

import pytest
from PIL import Image


def found_as(export, name, file="a.png"):
    export.image(file, file_name=name)
    export.object()
    return export.read().content["images"][0]["file_name"]


def put_other_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (90, 40), 200).save(path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("data\\train\\a.png", "a.png"),
        ("./a.png", "./a.png"),
        ("..\\train\\a.png", "../train/a.png"),
        ("day%201/a.png", "day 1/a.png"),
        ("train/a 1.png", "a 1.png"),
    ],
)
def test_another_spelling_of_the_path_needs_no_warning(export, said, name, file):
    export.images.mkdir(parents=True)
    assert (found_as(export, name, file), said) == (file, [])


@pytest.mark.parametrize(
    "name",
    [
        "valid/a.png",
        "D:\\set\\test2017\\a.png",
        "val%2Fa.png",
        "batch 2/a.png",
        "/upload/4/a.png",
        "https://bucket.invalid/train/a.png?signature=x/y",
    ],
)
def test_a_name_from_another_folder_is_used_with_a_warning(export, said, name):
    assert found_as(export, name) == "a.png"
    (message,) = said
    assert message.startswith(f"{name!r} is read from {export.images / 'a.png'}.")


def test_a_split_is_noticed_above_the_images_folder(export, said):
    assert found_as(export, "val/images/a.png", "images/a.png") == "images/a.png"
    assert "'val/images/a.png' is read from" in said[0]


@pytest.mark.parametrize("name", ["val/a.png", "C:\\old\\val\\a.png"])
def test_a_name_that_leads_to_two_different_images_is_refused(export, name):
    put_other_image(export.images.parent / "val/a.png")
    with pytest.raises(ValueError, match="may be .*data/val/a.png or .*data/train/a.png"):
        found_as(export, name)


def test_an_image_that_was_copied_from_the_folder_it_names_is_accepted(export):
    export.image(file_name="val/a.png")
    export.object()
    shutil.copytree(export.images, export.images.parent / "val")
    assert export.read().content["images"][0]["file_name"] == "a.png"


def test_a_longer_ending_beats_a_shorter_one(export):
    put_other_image(export.images / "a.png")
    assert found_as(export, "/data/local-files/?d=day%201/a.png", "day 1/a.png") == "day 1/a.png"


def test_a_percent_sign_may_be_part_of_the_name(export):
    assert found_as(export, "old\\a%201.png", "a%201.png") == "a%201.png"
