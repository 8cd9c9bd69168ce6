import pytest


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([{"iscrowd": True}, {"ignore": 1}], 'is a crowd.*set "iscrowd" to 0'),
        ([{"bbox": [0, 0, 0, 0]}, {"bbox": [5, 5, 9, 0]}], "empty or outside the image"),
        ([{"bbox": [90, 5, 9, 9]}, {"bbox": [5, -9, 9, 9]}, {"iscrowd": 1}], "empty or outside the image"),
        ([{"bbox": [0.5, 0.5, 0.2, 0.1]}], "boxes are fractions of the image"),
    ],
)
def test_a_file_without_a_usable_object_is_refused(export, objects, cause):
    export.image()
    for each in objects:
        export.object(**each)
    with pytest.raises(ValueError, match=f"labels.json: .*{cause}"):
        export.read()


@pytest.mark.parametrize("labels", [{}, {"annotations": []}, {"annotations": None}])
def test_a_test_set_is_accepted_and_said_to_have_no_objects(export, said, labels):
    export.image()
    del export.content["annotations"]
    export.content |= labels
    assert export.read().content.get("annotations") == ([] if labels else None)
    assert said[0].startswith("has no objects")


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"bbox": [95, 5, 9, 9]}, "are empty or outside the image"),
        ({"attributes": {"rotation": 30.0}}, 'have a "rotation"'),
        (
            {"attributes": {}, "iscrowd": 1, "segmentation": {"size": [40, 90], "counts": [5, 5, 3590]}},
            "are crowds",
        ),
    ],
)
def test_objects_that_will_be_misread_are_counted(export, said, odd, message):
    export.image()
    export.object(attributes={"occluded": False, "rotation": 0.0})
    export.object(**odd)
    assert len(export.read().content["annotations"]) == 2
    assert said[0].startswith(f"1 of its 2 objects {message}")


@pytest.mark.parametrize("polygon", [[4, 6, 14, 26], [4, 6, 9, 6, 14, 6, 14]])
def test_boxes_outlive_degenerate_polygons(export, said, polygon):
    export.image()
    export.object(segmentation=[polygon])
    assert export.read().content["annotations"][0]["bbox"] == [4, 6, 10, 20]
    assert said[0].startswith("1 of its objects have no mask")


def test_a_box_of_zeros_is_taken_from_the_mask(export):
    export.image()
    export.object([0, 0, 0, 0], segmentation=[[4, 6, 14, 6, 14, 26, 4, 26]])
    assert export.read().content["annotations"][0]["bbox"] == [4, 6, 10, 20]


@pytest.mark.parametrize(
    "objects",
    [
        [{"bbox": [2, 2, 12, 12]}, {"bbox": [60, 5, 80, 15]}],
        [{"bbox": [10, 5, 30, 15], "area": 200}],
        [{"bbox": [10, 5, 30, 15], "area": 450, "segmentation": [[10, 5, 30, 5, 30, 15]]}],
        [{"bbox": [60, 5, 80, 15]}] * 10 + [{"bbox": [60, 5, 60, 15]}],
    ],
    ids=["by the image", "by the area", "by the mask", "with a stray box"],
)
def test_boxes_that_are_corners_are_refused(export, objects):
    export.image()
    for each in objects:
        export.object(**each)
    with pytest.raises(ValueError, match=r"labels.json: its boxes are corners.*\[x, y, width, height\]"):
        export.read()


@pytest.mark.parametrize(
    "objects",
    [
        [{"bbox": [0, 0, 90, 40], "area": 3600}, {"bbox": [5, 5, 60, 30]}],
        [{"bbox": [20, 5, 75, 38]}, {"bbox": [-3, -2, 40, 30]}],
        [{"bbox": [1, 1, 40, 30], "segmentation": [[2, 2, 40, 2, 40, 30]]}],
        [{"bbox": [45, 5, 80, 15]}, {"bbox": [60, 5, 10, 10]}],
    ],
    ids=["large", "overhanging", "loose around the mask", "one half outside"],
)
def test_sound_boxes_are_not_taken_for_corners(export, said, objects):
    export.image()
    for each in objects:
        export.object(**each)
    assert [each["bbox"] for each in export.read().annotations] == [each["bbox"] for each in objects]
    assert not said
