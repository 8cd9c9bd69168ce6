import pytest


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([{"iscrowd": True}, {"ignore": 1}], '2 marked as a crowd.*set "iscrowd" to 0'),
        ([{"bbox": [0, 0, 0, 0]}, {"bbox": [5, 5, 9, 0]}], "2 with an empty box"),
        ([{"bbox": [90, 5, 9, 9]}, {"bbox": [5, -9, 9, 9]}], "2 outside the image"),
        ([{"iscrowd": 1}, {"bbox": [5, 50, 9, 9]}], "1 marked as a crowd.*, 1 outside the image"),
        ([{"bbox": [0.5, 0.5, 0.2, 0.1]}], "the boxes are fractions of the image"),
    ],
)
def test_a_file_without_a_usable_object_is_refused(export, objects, cause):
    export.image()
    for each in objects:
        export.object(**each)
    with pytest.raises(ValueError, match=f"labels.json: none of its .*objects is usable: {cause}"):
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
        ({"bbox": [95, 5, 9, 9]}, "have a box that is empty or outside the image"),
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


@pytest.mark.parametrize("polygon", [[4, 6, 14, 26], [4, 6, 9, 6, 14, 6]])
def test_boxes_outlive_degenerate_polygons(export, said, polygon):
    export.image()
    export.object(segmentation=[polygon])
    assert export.read().content["annotations"][0]["bbox"] == [4, 6, 10, 20]
    assert said[0].startswith("none of its masks is usable")


def test_a_box_of_zeros_is_taken_from_the_mask(export):
    export.image()
    export.object([0, 0, 0, 0], segmentation=[[4, 6, 14, 6, 14, 26, 4, 26]])
    assert export.read().content["annotations"][0]["bbox"] == [4, 6, 10, 20]
