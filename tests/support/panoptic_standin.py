"""A stand-in for panopticapi, which its makers publish on no package index. `install` makes it importable."""

import json
import sys
import types
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image


def id2rgb(ids):
    return np.stack([ids >> shift & 255 for shift in (0, 8, 16)], axis=-1).astype(np.uint8)


def pq_compute(gt_json_file, pred_json_file, gt_folder=None, pred_folder=None):
    truth, predicted = (json.loads(Path(file).read_text()) for file in (gt_json_file, pred_json_file))
    answers = {each["image_id"]: each for each in predicted["annotations"]}
    ious, mistakes = {each["id"]: [] for each in truth["categories"]}, Counter()
    for image in truth["annotations"]:
        void, objects = _segments(gt_folder, image)
        crowds = [(each, mask) for each, mask in objects if each["iscrowd"]]
        mistakes.update(each["category_id"] for each, _ in objects if not each["iscrowd"])
        for guess, area in _segments(pred_folder, answers[image["image_id"]])[1]:
            key = guess["category_id"]
            own = [mask for each, mask in objects if each["category_id"] == key and not each["iscrowd"]]
            iou = max(((mask & area).sum() / ((mask | area) & ~void).sum() for mask in own), default=0)
            excused = void + sum(mask for each, mask in crowds if each["category_id"] == key)
            ious[key] += [iou] if iou > 0.5 else []
            mistakes[key] += -1 if iou > 0.5 else excused[area].mean() <= 0.5
    per_class = {}
    for key, found in ious.items():
        sq, rq = sum(found) / (len(found) or 1), len(found) / (len(found) + mistakes[key] / 2 or 1)
        per_class[key] = {"pq": sq * rq, "sq": sq, "rq": rq}
    result = {"per_class": per_class}
    for name, kinds in {"All": (0, 1), "Things": (1,), "Stuff": (0,)}.items():
        keys = [each["id"] for each in truth["categories"] if each["isthing"] in kinds]
        scores = [per_class[key] for key in keys if ious[key] or mistakes[key]]
        result[name] = {part: np.mean([each[part] for each in scores]) for part in ("pq", "sq", "rq")}
        result[name]["n"] = len(scores)
    return result


def _segments(folder, annotation):
    ids = np.asarray(Image.open(Path(folder, annotation["file_name"])), int) @ [1, 1 << 8, 1 << 16]
    return ids == 0, [(each, ids == each["id"]) for each in annotation["segments_info"]]


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "panopticapi", types.ModuleType("panopticapi"))
    for name in ("utils", "evaluation"):
        monkeypatch.setitem(sys.modules, f"panopticapi.{name}", sys.modules[__name__])
