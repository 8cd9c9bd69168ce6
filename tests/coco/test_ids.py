import pytest

from d2_tracking.coco.registration import warn_of_namesakes


def test_entries_that_are_listed_twice_count_once(export, said):
    export.image()
    export.object()
    export.object([30, 5, 8, 8])
    content = export.content
    content["categories"].append({"id": "1", "name": "nut", "color": "red"})
    content["images"].insert(0, {"id": 1, "file_name": "a.png"})
    content["annotations"] *= 2
    file = export.read()
    assert file.repaired_json() and file.classes == ["nut"]
    assert file.content["images"] == [{"id": 1, "file_name": "a.png", "width": 90, "height": 40}]
    assert [each["bbox"] for each in file.content["annotations"]] == [[4, 6, 10, 20], [30, 5, 8, 8]]
    assert said == ["2 of its annotations repeat another exactly, and are left out."]


@pytest.mark.parametrize(
    ("key", "other", "cause"),
    [
        ("categories", {"name": "bolt"}, "the name 'nut' and one with 'bolt'"),
        ("images", {"file_name": "b.png"}, "the file_name 'a.png' and one with 'b.png'"),
        ("images", {"width": 45}, "the width 90 and one with 45"),
    ],
)
def test_one_id_for_two_things_is_refused(export, key, other, cause):
    export.image()
    export.content[key].append(export.content[key][0] | other)
    with pytest.raises(ValueError, match=f'labels.json: several "{key}" have the id 1, one with {cause}'):
        export.read()


def test_one_image_or_class_under_two_ids_is_kept_with_a_warning(export, said):
    export.content["categories"].append({"id": 2, "name": "nut"})
    for category in (1, 2):
        export.image()
        export.object(category_id=category)
    file = export.read()
    assert (len(file.content["images"]), file.classes) == (2, ["nut", "nut"])
    warn_of_namesakes([file])
    assert "lists an image under several ids" in said[0]
    assert "its class 'nut' counts as another than 'nut'" in said[1]


def test_roboflows_parent_category_keeps_its_place(export, said):
    export.content["categories"].insert(0, {"id": 0, "name": "nut", "supercategory": "none"})
    export.image()
    export.object()
    file = export.read()
    warn_of_namesakes([file])
    assert (file.classes, said) == (["nut", "nut"], [])


def test_objects_need_no_category_only_if_there_is_one_class(export):
    export.image()
    export.object(category_id=None)
    assert export.read().content["annotations"][0]["category_id"] == 1
    export.content["categories"].append({"id": 2, "name": "bolt"})
    with pytest.raises(ValueError, match='annotation 1 has the "category_id" None'):
        export.read()
