import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from detectron2.data.detection_utils import read_image
from PIL import Image

from d2_tracking.coco.file import CocoFile
from d2_tracking.coco.registration import checked, register_everywhere
from tests.features.reports import scenes
from tests.support import tiny


@pytest.fixture
def data(tmp_path):
    return scenes.generate(tmp_path / "data", 3)


def changed(data, change, encoding="utf-8", name="changed.json"):
    content = json.loads((data / "scenes.json").read_text())
    change(content)
    (data / name).write_bytes(json.dumps(content, ensure_ascii=False).encode(encoding))
    return str(data / name), str(data / "images")


def as_tools_save_it(content):
    del content["info"]
    for category in content["categories"]:
        category["id"] -= 2
    for image in content["images"]:
        image.update(file_name="C:\\labels\\images\\" + image["file_name"], id=f"image {image['id']}")
        del image["width"]
    for place, each in enumerate(content["annotations"]):
        x, y, width, height = each["bbox"]
        each.update(id=place, category_id=str(each["category_id"] - 2), image_id=f"image {each['image_id']}")
        each.update(bbox=[str(x + width), y, -width, height], ignore=each.pop("iscrowd"))
        each["segmentation"] = [each["segmentation"], each["segmentation"][0]][place % 2]
        del each["area"], each["num_keypoints"]


def test_untidy_files_train_and_a_perfect_model_scores_100(start, data, shapes, tmp_path):
    train = changed(data, as_tools_save_it, "utf-8-sig", "train.json")

    def reordered(content):
        as_tools_save_it(content)
        for each in content["categories"]:
            each["id"] = 20 - each["id"]
        for each in content["annotations"]:
            each["category_id"] = 20 - int(each["category_id"])

    val = changed(data, reordered, "utf-16", "val.json")
    before = {file: file.read_bytes() for file in data.glob("*.json")}

    def job(gate):
        from detectron2.data import MetadataCatalog
        from detectron2.engine import DefaultTrainer
        from detectron2.evaluation import COCOEvaluator

        vars(np).setdefault("bool", bool)  # The 0.6 release uses it for masks; NumPy 1.24 to 1.26 lack it.
        register_everywhere(checked([("shapes_train", *train), ("shapes_val", *val)]))
        heads = ["MODEL.MASK_ON", True, "MODEL.ROI_MASK_HEAD.CONV_DIM", 4, "MODEL.KEYPOINT_ON", True]
        heads += ["MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", 3, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", [4]]
        cfg = tiny.config(shapes, tmp_path, "MODEL.ROI_HEADS.NUM_CLASSES", 4, "SOLVER.MAX_ITER", 2, *heads)
        cfg.DATASETS.TEST = ()
        DefaultTrainer(cfg).train()
        assert MetadataCatalog.get("shapes_train").keypoint_flip_map == [("left_foot", "right_foot")]

        def perfect(record):
            return [(*each["bbox"][:3], each["category_id"], 0.9) for each in record["annotations"]]

        evaluator = COCOEvaluator("shapes_val", kpt_oks_sigmas=scenes.SIGMAS)
        results = scenes.evaluate(evaluator, scenes.Model("shapes_train", perfect), "shapes_val")
        assert results["bbox"]["AP"] == results["bbox"]["AP-café"] == pytest.approx(100)
        assert results["keypoints"]["AP"] == pytest.approx(100)
        assert results["segm"]["AP"] > 0

    output = start.function(job, env={"TMPDIR": tmp_path}).wait().output
    assert "whose numbering it now follows" in output
    assert before == {file: file.read_bytes() for file in data.glob("*.json")}


@pytest.mark.slow
def test_new_processes_know_the_data_set_and_still_run_the_users_module(start, data, tmp_path):
    (tmp_path / "own.py").write_text("def setup_environment():\n    print('own set-up')\n")
    file = changed(data, as_tools_save_it)
    child = "from detectron2.data import DatasetCatalog; print(len(DatasetCatalog.get('cells')), 'images')"

    def job(gate):
        register_everywhere(checked([("cells", *map(os.path.relpath, file))]))
        subprocess.run([sys.executable, "-c", child], check=True, cwd=data)

    job = start.function(job, env={"DETECTRON2_ENV_MODULE": tmp_path / "own.py", "TMPDIR": tmp_path})
    assert job.wait().stdout.splitlines() == ["own set-up", "3 images"]


def test_a_tidy_file_needs_no_copy(data):
    assert CocoFile(str(data / "scenes.json"), str(data / "images")).repaired_json() is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["螺母", "nut"])
def test_unicode_reaches_pycocotools_as_ascii(data, encoding, name):
    def renamed(content):
        for category in content["categories"]:
            category["name"] = f"{name} {category['id']}"

    (entry,) = checked([("cells", *changed(data, renamed, encoding))])
    assert json.loads(Path(entry.path).read_text("ascii"))["categories"][0]["name"] == f"{name} 2"


@pytest.mark.parametrize(
    ("name", "encoding"), [("café", "cp1252"), ("шайба", "cp1251"), ("ねじ", "shift_jis")]
)
def test_another_code_page_is_refused(export, name, encoding):
    export.image()
    export.content["categories"][0]["name"] = name
    export.path.write_bytes(json.dumps(export.content, ensure_ascii=False).encode(encoding))
    with pytest.raises(ValueError, match="labels.json: is not JSON in UTF-8.*Save it"):
        CocoFile(str(export.path), str(export.images))


def test_class_names_that_differ_in_case_between_files_are_pointed_out(data, said):
    val = changed(data, lambda content: content["categories"][1].update(name="CAFÉ"))
    checked([("train", str(data / "scenes.json"), str(data / "images")), ("val", *val)])
    assert "its class 'CAFÉ' counts as another than 'café' of" in said[0] and "scenes.json" in said[0]


@pytest.mark.parametrize("names", [["a", "a"], [" "]])
def test_each_data_set_needs_its_own_name(names):
    with pytest.raises(ValueError, match="a name of its own"):
        checked([(name, "labels.json", "images") for name in names])


def test_names_survive_macos_accents(data):
    on_disk = unicodedata.normalize("NFD", "é 1.png")
    (data / "images/1.png").rename(data / "images" / on_disk)
    file = CocoFile(*changed(data, lambda c: c["images"][0].update(file_name="é 1.png")))
    assert (data / "images" / file.content["images"][0]["file_name"]).samefile(data / "images" / on_disk)
    assert file.classes == scenes.NAMES


def test_a_missing_size_is_that_of_the_upright_photograph(data):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (80, 120)).save(data / "images/turned.jpg", exif=exif)

    def photographed(content):
        content["images"][0] = {"id": content["images"][0]["id"], "file_name": "turned.jpg"}

    image = CocoFile(*changed(data, photographed)).content["images"][0]
    assert (
        (image["height"], image["width"])
        == read_image(str(data / "images/turned.jpg")).shape[:2]
        == (80, 120)
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: (c.clear(), c.update(shapes=[])), 'no list of "images". Export the labels as COCO JSON'),
        (lambda c: c.pop("categories"), 'no list of "categories"'),
        (lambda c: c["images"][1].update(file_name="gone.png"), "1 of its 3 images are not in .*'gone.png'"),
        (lambda c: c["images"][1].update(file_name="other/1.png"), "both lead to '1.png'"),
        (lambda c: c["images"][1].update(id=1), 'several "images" have the id 1'),
        (lambda c: c["annotations"][1].update(category_id=99), 'annotation 2 has the "category_id" 99'),
        (lambda c: c["annotations"][1].update(bbox=[1, 2]), "annotation 2, on '1.png': \"bbox\" must be"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, 3, "4,5"]), "annotation 2, .*'4,5'"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, 3, "nan"]), "nan is not a finite number"),
        (lambda c: c["images"][1].update(width="120px"), '"width" and "height" must be numbers'),
        (lambda c: c["images"][1].pop("file_name"), 'entry 2 of "images" needs'),
    ],
)
def test_a_wrong_file_is_named_with_its_cause(data, change, cause):
    with pytest.raises(ValueError, match=f"changed.json: .*{cause}"):
        register_everywhere(checked([("cells", *changed(data, change))]))


@pytest.mark.parametrize(
    ("name", "file", "images", "cause"),
    [
        ("cells", "gone.json", "images", "gone.json: cannot be read"),
        ("cells", "images", "scenes.json", "images: cannot be read.*The order is"),
        ("cells", "images/1.png", "images", "1.png: is not JSON"),
        ("cells", "scenes.json", "gone", "scenes.json: 3 of its 3 images are not in .*gone"),
        ("coco_2017_val", "scenes.json", "images", "the name 'coco_2017_val' is taken"),
    ],
)
def test_a_wrong_argument_is_named_with_its_cause(data, name, file, images, cause):
    with pytest.raises(ValueError, match=cause):
        register_everywhere(checked([(name, str(data / file), str(data / images))]))
