"""The job's decisions, made in the test's own process: real detectron2 and journals, but no uploaders."""

import logging
import os
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from d2_tracking.capture import origin
from d2_tracking.core import segment_writer
from d2_tracking.core.dispatcher import dispatcher
from d2_tracking.core.job import job
from tests.features.reports import scenes


class _NoUploader:
    finished = has_delivered = True
    is_moving = False

    def __init__(self, *arguments):
        pass

    def check(self):
        pass

    def end(self, report):
        pass


def new_process():
    """Ends what is open, as the exit would, and has the job forget all that it knows."""
    job.end_all(None)
    dispatcher.observer.watch(set())
    job._runs.log_buffer.detach()
    dispatcher.__init__()
    job.__init__()


def make_quick(monkeypatch):
    monkeypatch.setattr(segment_writer, "Supervisor", _NoUploader)
    monkeypatch.setattr(origin, "_git", lambda *arguments: "")
    # `default_setup` would set up logging and seeds for good, and spend half a second on its own files.
    quiet = {"setup_logger": logging.getLogger("detectron2"), "collect_env_info": "", "seed_all_rng": None}
    for name, result in quiet.items():
        monkeypatch.setattr(f"detectron2.engine.defaults.{name}", lambda *_, result=result, **__: result)
    monkeypatch.setattr("detectron2.config.CfgNode.dump", lambda cfg: f"OUTPUT_DIR: {cfg.OUTPUT_DIR}")


@pytest.fixture
def scenes_set(tmp_path):
    """Registers three generated images as "scenes", for the length of the test."""
    scenes.register(scenes.generate(tmp_path / "data", 3))
    yield
    DatasetCatalog.remove("scenes")
    MetadataCatalog.remove("scenes")


@pytest.fixture
def in_process(monkeypatch, tmp_path, caplog):
    """Runs the test in an empty working directory. `caplog` gets our messages."""
    make_quick(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", "--mine"])
    for name in ("detectron2", "fvcore"):
        logger = logging.getLogger(name)
        monkeypatch.setattr(logger, "handlers", [caplog.handler])
        monkeypatch.setattr(logger, "propagate", False)
        caplog.set_level(logging.INFO, name)
    new_process()
    yield Path(os.getcwd())
    new_process()
