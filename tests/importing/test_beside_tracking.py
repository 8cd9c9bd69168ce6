"""Real detectron2 in the test's process: imported runs against tracked ones, and both in one directory."""

import argparse
import logging
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from detectron2.config import CfgNode, LazyCall, LazyConfig
from detectron2.engine import default_setup, hooks
from detectron2.layers import ShapeSpec
from detectron2.utils.events import CommonMetricPrinter

from d2_tracking import Run, track
from d2_tracking.capture.facts import ConfigSnapshot
from d2_tracking.cli import main
from d2_tracking.importing.directory import parse_config
from tests.importing.output import Output
from tests.support import scripts
from tests.support.in_process import new_process
from tests.support.scripts import config, iterations, raising, runs

DUMP = CfgNode.dump  # `in_process` replaces it.


class Trainer(scripts.Trainer):
    def build_writers(self):
        return [CommonMetricPrinter(self.cfg.SOLVER.MAX_ITER), *super().build_writers()]

    def build_hooks(self):
        *first, writer = super().build_hooks()
        return [*first, hooks.BestCheckpointer(20, self.checkpointer, "bbox/AP"), writer]


@contextmanager
def logging_to(directory):
    """As `setup_logger` does, which would last beyond the test."""
    handler = logging.FileHandler(f"{directory}/log.txt")
    handler.setFormatter(
        logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %H:%M:%S")
    )
    for name in ("detectron2", "fvcore"):
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in ("detectron2", "fvcore"):
            logging.getLogger(name).removeHandler(handler)
        handler.close()


@pytest.fixture
def job(in_process, monkeypatch):
    monkeypatch.setattr(CfgNode, "dump", DUMP)

    def run(directory="out", max_iter=40, tracked=False, resume=False, each_step=lambda iteration: None):
        cfg = config(directory, "SOLVER.MAX_ITER", max_iter)
        new_process()
        with logging_to(directory), track(diagnosis=False) if tracked else nullcontext():
            default_setup(cfg, argparse.Namespace(resume=resume))
            Trainer(cfg, each_step).fit(resume)

    return run


def test_an_imported_run_is_like_a_tracked_one(job):
    job("tracked", tracked=True)
    job("out")
    assert main(["import", "out"]) == 0
    tracked, imported = Run.open("tracked"), Run.open("out")

    def shape(run):
        points = {
            name: [at for at, _ in each] for name, each in run.metrics().items() if "machine/" not in name
        }
        saved = {each["name"]: (each["iteration"], each["metrics"]) for each in run.checkpoints}
        return run.status, points, saved, run.config | {"OUTPUT_DIR": ""}

    assert shape(imported) == shape(tracked)


def test_a_real_crash_and_a_real_ctrl_c(job):
    for name, error in [("failed", ValueError("no boxes")), ("stopped", KeyboardInterrupt())]:
        with pytest.raises(type(error)):
            job(name, each_step=raising(25, error))
    assert main(["import", "failed", "stopped"]) == 0
    assert [Run.open(name).status for name in ("failed", "stopped")] == ["failed", "stopped"]
    assert Run.open("failed").reason.startswith("ValueError: no boxes\n\nTraceback")


@pytest.mark.parametrize("has_log", [True, False])
def test_a_tracked_directory_is_not_doubled(job, capsys, has_log):
    job(tracked=True)
    if not has_log:
        Path("out/log.txt").unlink()
    assert main(["import", "out"]) == 0
    assert "tracked already; nothing to import" in capsys.readouterr().out
    assert len(runs()) == 1 and len(Output().records("start")) == 1


def test_untracked_and_tracked_attempts_in_turn_make_one_run(job):
    job()
    assert main(["import", "out"]) == 0
    Path("out/last_checkpoint").write_text("model_final.pth")
    job(max_iter=60, tracked=True, resume=True)
    Path("out/last_checkpoint").write_text("model_final.pth")
    job(max_iter=80, resume=True)
    for _ in range(2):
        assert main(["import", "out"]) == 0

    (run,) = runs()
    assert (run.status, iterations(run)) == ("completed", [19, 39, 59, 79])
    assert iterations(run, "bbox/AP") == [19, 40, 60, 80]
    assert [start.iteration for start in Output().records("start") if start.role == "training"] == [0, 40, 60]


def test_a_lazy_config_has_the_parameters_that_tracking_records(shapes):
    cfg = LazyConfig.load(str(shapes / "tiny_lazy.py"))
    cfg.model = LazyCall(torch.nn.Sequential)(
        norm=partial(torch.nn.GroupNorm, 32, eps=1e-6),
        layers=[LazyCall(torch.nn.Conv2d)(kernel_size=(3, 3)), torch.nn.ReLU],
        shape=ShapeSpec(channels=3),
        device=torch.device("cpu"),
        file=Path("/a/b"),
        limit=float("inf"),
        home="${oc.env:HOME}",
    )
    LazyConfig.save(cfg, "config.yaml")
    cfg.optimizer.params.model = scripts.Net()
    saved = ConfigSnapshot(parse_config(Path("config.yaml").read_text()))
    assert saved.parameters == ConfigSnapshot(cfg).parameters


def test_a_saved_dataclass_gives_its_fields_and_any_other_object_its_class():
    text = """
        shape: !!python/object:detectron2.layers.shape_spec.ShapeSpec {channels: 3}
        layer: !!python/object:torch.nn.ReLU {training: true, _modules: {}}
        loop: &loop !!python/object:my.Node {next: *loop}
    """
    assert parse_config(text) == {"shape": {"channels": 3}, "layer": "<ReLU>", "loop": "<Node>"}


def test_a_lazy_config_that_was_overwritten_is_missing(capsys):
    out = Output()
    for overrides, saved in [
        (["optimizer.lr=1e-3"], "optimizer: {lr: 0.001}\ntrain: {max_iter: 20, init_checkpoint: ''}"),
        (["train.init_checkpoint=x"], "optimizer: {lr: 0.1}\ntrain: {max_iter: 20, init_checkpoint: x}"),
    ]:
        out.log("Rank of current process: 0. World size: 1")
        out.log(f"Command line arguments: Namespace(opts={overrides})")
        out.log("Contents of args.config_file=a.py:\ntrain = dict(max_iter=20)")
        (out.path / "config.yaml").write_text(saved)
        out.log("Full config saved to out/config.yaml")
        if "optimizer" in overrides[0]:
            out.log("Starting training from iteration 0")
            out.write(19)
    assert out.imported()[0].config == {}
    assert "no file has the config of the training of 03/04 05:06:07" in capsys.readouterr().out
