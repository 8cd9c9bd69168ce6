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
        ("C:\\Users\\ann\\train\\A.PNG", "a.png"),
        ("./a.png", "./a.png"),
        ("..\\train\\a.png", "../train/a.png"),
        ("/mnt/labelling/day 1/a.png", "day 1/a.png"),
        ("/data/local-files/?d=day%201/a.png", "day 1/a.png"),
        ("https://bucket.invalid/train/a.png?signature=x/y", "a.png"),
    ],
)
def test_another_machines_path_to_the_same_folder_needs_no_warning(export, said, name, file):
    export.images.mkdir(parents=True)
    assert (found_as(export, name, file), said) == (file, [])


@pytest.mark.parametrize(
    "name", ["valid/a.png", "D:\\set\\test2017\\a.png", "val%2Fa.png", "batch 2/a.png", "/upload/4/a.png"]
)
def test_a_name_from_another_folder_is_used_with_a_warning(export, said, name):
    assert found_as(export, name) == "a.png"
    (message,) = said
    assert message.startswith(f"{name!r} is read from {export.images / 'a.png'}.")


def test_a_split_is_noticed_above_the_images_folder(export, said):
    assert found_as(export, "val/images/a.png", "images/a.png") == "images/a.png"
    assert "'val/images/a.png' is read from" in said[0]


@pytest.mark.parametrize("name", ["val/a.png", "C:\\old\\val\\a.png"])
def test_the_namesake_of_another_splits_image_is_refused(export, name):
    put_other_image(export.images.parent / "val/a.png")
    with pytest.raises(ValueError, match="image of another split. It names .*data/val/a.png"):
        found_as(export, name)


def test_an_image_that_was_copied_from_the_folder_it_names_is_the_same(export, said):
    export.image(file_name="val/a.png")
    export.object()
    shutil.copytree(export.images, export.images.parent / "val")
    assert (export.read().content["images"][0]["file_name"], said) == ("a.png", [])


def test_a_processed_copy_of_the_labelled_image_is_used_with_a_warning(export, said):
    put_other_image(export.images.parent / "raw/a.png")
    assert found_as(export, "raw/a.png") == "a.png"
    assert "data/raw/a.png exists and differs" in said[0]


def test_a_longer_ending_in_another_case_beats_a_shorter_one(export):
    put_other_image(export.images / "a.png")
    assert found_as(export, "Night/a.png", "night/a.png") == "night/a.png"


def test_images_further_down_are_pointed_out(export):
    with pytest.raises(ValueError, match="A file of that name is in .*train/images/default"):
        found_as(export, "a.png", "images/default/a.png")
