"""How many planted label errors the table of suspect labels finds, with a detector that is really trained."""

import json
import os
import random
import runpy
from pathlib import Path

from . import machine, report
from .lab import Lab

PLANTED = 20  # Of each kind.
_QUICKSTART = machine.ROOT / "projects/Quickstart"


def measure(lab: Lab) -> list[str]:
    (shapes := lab.directory / "shapes" / "images").mkdir(parents=True)
    for split in ("train", "val"):
        runpy.run_path(str(_QUICKSTART / "shapes.py"))["write_split"](shapes.parent, split, 200)
    cases = {"Generated shapes": (shapes.parent, _QUICKSTART / "config.yaml")}
    if bccd := os.environ.get("BCCD_DIR"):
        cases["BCCD"] = Path(bccd), Path(bccd, "bccd_faster_rcnn_R18_GN.yaml")
    seeds = lab.size(10)
    jobs = {name: lab.job(train_and_plant, *case, seeds) for name, case in cases.items()}
    rows = []
    for name, job in jobs.items():
        ap50, clean, found = job.hear(900)
        shares = [
            f"{sum(each) / PLANTED / seeds:.1%} (at least {min(each)})" for each in zip(*found, strict=True)
        ]
        rows.append((name, report.number(ap50), str(clean), *shares))
    head = ("Data", "AP50", "Suspects with none planted", "Removed labels found", "Changed classes found")
    return [report.table(head, rows)]


def train_and_plant(line, data: Path, config: Path, seeds: int) -> None:
    from detectron2.config import get_cfg
    from detectron2.data import build_detection_test_loader
    from detectron2.data.datasets import register_coco_instances
    from detectron2.engine import DefaultTrainer
    from detectron2.evaluation import COCOEvaluator, inference_on_dataset

    from d2_tracking import track

    register_coco_instances("train", {}, f"{data}/train.json", f"{data}/images")
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.merge_from_list(["DATASETS.TRAIN", ("train",), "DATASETS.TEST", (), "OUTPUT_DIR", "."])
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.ROI_HEADS.NUM_CLASSES", 3])
    trainer = DefaultTrainer(cfg)
    trainer.train()

    def evaluate(name: str, content: dict) -> tuple[float, list[dict]]:
        Path(f"{name}.json").write_text(json.dumps(content))
        register_coco_instances(name, {}, f"{name}.json", f"{data}/images")
        loader = build_detection_test_loader(cfg, name)
        with track(journal_dir=name) as run:
            results = inference_on_dataset(trainer.model, loader, COCOEvaluator(name, ("bbox",)))
        return results["bbox"]["AP50"], run.table(f"{name}/bbox/suspect labels")

    ap50, clean = evaluate("clean", json.loads((data / "val.json").read_text()))
    found = []
    for seed in range(seeds):
        content = json.loads((data / "val.json").read_text())
        planted = _plant(content, random.Random(seed))
        rows = evaluate(f"planted{seed}", content)[1]
        files = {image["id"]: image["file_name"] for image in content["images"]}
        found.append(
            [
                sum(
                    any(_points_at(row, reason, files[each["image_id"]], each) for row in rows)
                    for each in kind
                )
                for reason, kind in planted.items()
            ]
        )
    line.say((ap50, len(clean), found))


def _plant(content: dict, rng: random.Random) -> dict[str, list[dict]]:
    chosen = rng.sample(content["annotations"], 2 * PLANTED)
    removed, changed = chosen[:PLANTED], chosen[PLANTED:]
    content["annotations"] = [each for each in content["annotations"] if each not in removed]
    for each in changed:
        each["category_id"] = rng.choice(
            [c["id"] for c in content["categories"] if c["id"] != each["category_id"]]
        )
    return {"probably unlabelled": removed, "probably another class": changed}


def _points_at(row: dict, reason: str, file: str, annotation: dict) -> bool:
    from pycocotools import mask as masks

    box = [row[key] for key in ("x", "y", "width", "height")]
    return (row["reason"], row["file"]) == (reason, file) and masks.iou([box], [annotation["bbox"]], [0])[
        0, 0
    ] >= 0.5
