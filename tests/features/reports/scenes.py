"""A generated data set with masks and keypoints, and a model that gives prepared, imperfect answers."""

import contextlib
import dataclasses
import io
import json
import random

import numpy as np
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import inference_on_dataset
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs

NAMES = ["<b>a|b</b>", "café", "=1+1", "never seen"]
SIGMAS = [0.2, 0.2, 0.2]
BACKDROP = (200, 120, 20)


def keypoints(x, y, size):
    return [[x + size / 2, y + 2, 2], [x + 2, y + size - 2, 2], [x + size - 2, y + size - 2, 2]]


def generate(directory, images=9, names=NAMES):
    """Writes images/ and scenes.json. The last class has no object, and the first object is a crowd."""
    rng = random.Random(1)
    (directory / "images").mkdir(parents=True)
    pose = {"keypoints": ["top", "left_foot", "right_foot"], "skeleton": [[1, 2], [1, 3]]}
    categories = [{"id": 3 * place + 2, "name": name, **pose} for place, name in enumerate(names)]
    content = {"info": {}, "images": [], "annotations": [], "categories": categories}
    for image_id in range(1, images + 1):
        picture = Image.new("RGB", (120, 80), BACKDROP)
        for cell in rng.sample(range(6), 4):
            x, y, size = cell % 3 * 40 + 6, cell // 3 * 40 + 6, rng.randint(18, 30)
            outline = [x, y + size, x + size, y + size, x + size / 2, y]
            ImageDraw.Draw(picture).polygon(outline, "silver")
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": rng.choice(categories[:-1])["id"],
                    "bbox": [x, y, size, size],
                    "area": size * size / 2,
                    "iscrowd": int(not content["annotations"]),
                    "segmentation": [outline],
                    "keypoints": sum(keypoints(x, y, size), []),
                    "num_keypoints": 3,
                }
            )
        picture.save(directory / f"images/{image_id}.png")
        content["images"].append({"id": image_id, "file_name": f"{image_id}.png", "width": 120, "height": 80})
    (directory / "scenes.json").write_text(json.dumps(content))
    return directory


def register(directory, name="scenes"):
    register_coco_instances(name, {}, str(directory / "scenes.json"), str(directory / "images"))
    return DatasetCatalog.get(name)


def register_records(name, kept):
    DatasetCatalog.register(name, lambda: kept)
    MetadataCatalog.get(name).thing_classes = NAMES


def instances(found):
    """From (x, y, size, class, score) tuples."""
    masks = np.zeros((len(found), 80, 120), bool)
    for mask, (x, y, size, _, _) in zip(masks, found, strict=True):
        canvas = Image.new("1", (120, 80))
        ImageDraw.Draw(canvas).polygon([x, y + size, x + size, y + size, x + size / 2, y], 1)
        mask[:] = canvas
    return Instances(
        (80, 120),
        pred_boxes=Boxes(torch.tensor([[x, y, x + s, y + s] for x, y, s, *_ in found]).reshape(-1, 4)),
        pred_classes=torch.tensor([each[3] for each in found], dtype=torch.long),
        scores=torch.tensor([each[4] for each in found]),
        pred_masks=torch.from_numpy(masks),
        pred_keypoints=torch.tensor([keypoints(*each[:3]) for each in found]).reshape(-1, 3, 3),
    )


def sloppy(record):
    """Shifts, misses, repeats and misnames objects. Scores tie."""
    rng, found = random.Random(record["image_id"]), []
    for each in record["annotations"]:
        x, y, size, _ = each["bbox"]
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            label = each["category_id"] if rng.random() < 0.75 else rng.randrange(len(NAMES))
            shift = rng.uniform(-4, 4), rng.uniform(-4, 4)
            found.append((x + shift[0], y + shift[1], size, label, rng.randint(1, 19) / 20))
    return found


class Model:
    def __init__(self, dataset="scenes", answer=sloppy):
        self.answers = {record["image_id"]: answer(record) for record in DatasetCatalog.get(dataset)}

    def __call__(self, inputs):
        return [{"instances": instances(self.answers[each["image_id"]])} for each in inputs]


def evaluate(evaluator, model=None, dataset="scenes"):
    mapper = DatasetMapper(is_train=False, augmentations=[], image_format="BGR")
    loader = build_detection_test_loader(DatasetCatalog.get(dataset), mapper=mapper)
    return inference_on_dataset(model or Model(dataset), loader, evaluator)


def official(directory, results_file, task):
    """pycocotools' own pure-Python evaluation of what `COCOEvaluator` saved."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(directory / "scenes.json"))
        evaluation = COCOeval(truth, truth.loadRes(str(results_file)), task)
        evaluation.params.kpt_oks_sigmas = np.array(SIGMAS)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def recorded(output_dir, kinds=(records.Table, records.PrecisionRecall, records.Confusion, records.Image)):
    """The latest run's folder, and its records of these kinds."""
    folder = find_runs(output_dir)[-1]
    names = tuple(kind.kind for kind in kinds)
    batches = (entries for segment in folder.segments() for _, entries in segment.read(0, names))
    return folder.path, [
        entry.record for batch in batches for entry in batch if isinstance(entry.record, kinds)
    ]


def report(output_dir):
    """By name, with each image's pixels in place of its path."""
    folder, found = recorded(output_dir)
    result = {}
    for record in (each for each in found if not each.name.startswith(("config/", "evaluations"))):
        assert record.name not in result
        result[record.name] = dataclasses.replace(record, time=0)
        if isinstance(record, records.Image):
            result[record.name] = (
                Image.open(folder / record.path).tobytes(),
                (record.overlay or {}).get("layers"),
            )
    return result


def on_ranks(start, directory, count, function):
    """Runs `function()` on each of `count` gloo ranks, to its end."""
    meeting = directory / f"meeting-{random.SystemRandom().getrandbits(32)}"

    def rank_main(rank):
        from detectron2.utils import comm

        if count > 1:
            torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=count, rank=rank)
            comm._LOCAL_PROCESS_GROUP = torch.distributed.group.WORLD
        function()
        comm.synchronize()

    jobs = [start.function(lambda gate, rank=rank: rank_main(rank)) for rank in range(count)]
    return [job.wait() for job in jobs]
