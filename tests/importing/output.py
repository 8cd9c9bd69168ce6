"""An output directory in detectron2's words, written line by line with a clock of its own."""

import json
import os
import time
from datetime import datetime
from pathlib import Path

import yaml

from d2_tracking import Run
from d2_tracking.cli import main
from d2_tracking.journal.folder import find_runs

LONG_AGO = datetime.fromisoformat("2021-03-04T05:06:07+00:00").timestamp()


class Output:
    def __init__(self, name="out", now=LONG_AGO, zone=0, files=("log.txt", "metrics.json", "config.yaml")):
        self.path, self.now, self.zone, self.files = Path(name), now, zone, files
        self.path.mkdir(parents=True, exist_ok=True)
        self.processes = 0
        self.max_iter = 60

    def append(self, name, text):
        if name.partition(".rank")[0] in self.files:
            with (self.path / name).open("ab") as file:
                file.write(text if isinstance(text, bytes) else text.encode())
            os.utime(self.path / name, (self.now, self.now))

    def log(self, text, logger="detectron2", level="INFO", file="log.txt"):
        stamp = time.strftime("%m/%d %H:%M:%S", time.gmtime(self.now + self.zone))
        self.append(file, f"[{stamp}] {logger} {level}: {text}\n")

    def wait(self, seconds):
        self.now += seconds
        return self

    def row(self, iteration, **values):
        self.append("metrics.json", json.dumps(values | {"iteration": iteration}, sort_keys=True) + "\n")

    def setup(self, max_iter=60, load="", eval_only=False, **sections):
        self.processes, self.max_iter, self.now = self.processes + 1, max_iter, self.now + 10
        config = {
            "DATASETS": {"TEST": ["val"]},
            "INPUT": {"MIN_SIZE_TEST": 800},
            "SOLVER": {"MAX_ITER": max_iter, "IMS_PER_BATCH": 2},
            "TEST": {"EVAL_PERIOD": 20},
        } | sections
        self.log("Rank of current process: 0. World size: 2")
        self.log("Environment info:\nPython    3.7.9 (default)\nGPU 0,1    Tesla V100 (arch=7.0)")
        self.log(f"Command line arguments: Namespace(eval_only={eval_only}, opts=[], resume={bool(load)})")
        self.log(f"Running with full config:\n\x1b[38;5;204m{yaml.dump(config)}\x1b[39m")
        if "config.yaml" in self.files:
            (self.path / "config.yaml").write_text(yaml.dump(config))
        self.log(f"Full config saved to {self.path}/config.yaml")
        if load:
            self.log(f"[Checkpointer] Loading from {load} ...", "fvcore.common.checkpoint")
        return self

    def start(self, iteration=0, logger="d2.engine.train_loop", **setup):
        load = f"{self.path}/model_{iteration - 1:07d}.pth" if iteration else ""
        self.setup(**{"load": load} | setup).log(f"Starting training from iteration {iteration}", logger)
        return self

    def write(self, *iterations, prints=True, **more):
        """Each is a turn of the writers, 20 s after the last. A loss tells its process and its iteration."""
        for at in iterations:
            self.now += 20
            loss = self.processes + at / 1000
            if prints:
                self.log(f" eta: 0:01:00  iter: {at}  total_loss: {loss:.4g}  lr: 0.01  ", "d2.utils.events")
            self.row(at, total_loss=loss, time=1.0, eta_seconds=self.max_iter - at - 1, **more)
        return self

    def save(self, name):
        self.log(f"Saving checkpoint to {self.path}/{name}.pth", "fvcore.common.checkpoint")
        (self.path / f"{name}.pth").write_text(f"Saved by process {self.processes} at {self.now}.")
        (self.path / "last_checkpoint").write_text(f"{name}.pth")
        return self

    def evaluate(self, score, dataset="val"):
        self.log("Start inference on 5 batches", "d2.evaluation.evaluator")
        self.now += 5
        self.log("Total inference time: 0:00:05", "d2.evaluation.evaluator")
        self.log(
            f"Per-category bbox AP: \n| category | AP |\n|:--|:--|\n| red cell | {score:.3f} | b | nan |"
        )
        self.log(f"Evaluation results for {dataset} in csv format:", "d2.engine.defaults")
        for text in ("Task: bbox", "AP,APs", f"{score:.4f},nan"):
            self.log(f"copypaste: {text}", "d2.evaluation.testing")
        return self

    def finish(self, score=30.123456):
        self.save("model_final").write(self.max_iter - 1)
        self.log("Total training time: 0:01:00 (0:00:00 on hooks)", "d2.engine.hooks")
        self.evaluate(score).row(self.max_iter, **{"bbox/AP": score, "bbox/APs": float("nan")})
        return self

    def crash(self, error="RuntimeError: the model broke", file="log.txt"):
        text = (
            f'Exception during training:\nTraceback (most recent call last):\n  File "a.py", line 1\n{error}'
        )
        if file != "log.txt":
            self.log("Starting training from iteration 0", "d2.engine.train_loop", file=file)
        self.log(text, "d2.engine.train_loop", "ERROR", file)
        return self

    def imported(self, *flags, code=0):
        """Import it, and return its runs."""
        assert main(["import", str(self.path), *flags]) == code
        return [Run.open(self.path, folder.id) for folder in find_runs(self.path)] if code == 0 else []

    def records(self, *kinds):
        """Those of the latest run."""
        return [record for each in find_runs(self.path)[-1].segments() for record in each.records(*kinds)]

    def imported_log(self):
        return "\n".join(record.text for record in self.records("log")) + "\n"

    def plain_log(self):
        return (self.path / "log.txt").read_text().replace("\x1b[38;5;204m", "").replace("\x1b[39m", "")


def live(**options):
    """Return a directory whose job has written within the last minutes."""
    return Output(now=int(time.time()) - 200, **options)


def losses(run):
    """Return which process wrote the loss at each iteration."""
    return {at: int(value) for at, value in run.metrics()["total_loss"]}
