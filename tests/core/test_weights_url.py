"""Which URL a run records as the source of its weights. ClearML makes an input model of it."""

from urllib.parse import urlparse

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.utils.file_io import PathManager
from fvcore.common.checkpoint import Checkpointer
from iopath.common.file_io import PathHandler

from d2_tracking import track
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.records import Loaded
from tests.support import toy

URL = "store://models/first.pth"


class Store(PathHandler):
    def _get_supported_prefixes(self):
        return ["store://"]

    def _get_local_path(self, path, **options):
        return urlparse(path).path.lstrip("/")


class Score(DatasetEvaluator):
    def evaluate(self):
        return {"bbox": {"AP": 1.0}}


class DownloadsFirst(Checkpointer):
    """Loads as `DetectionCheckpointer` does on detectron2's main branch."""

    def load(self, path):
        self._parsed_url_during_load = urlparse(path)
        return super().load(PathManager.get_local_path(path))


@pytest.fixture(autouse=True)
def store(in_process, monkeypatch):
    monkeypatch.setitem(PathManager._path_handlers, "store://", Store())
    for weight, name in enumerate(["first.pth", "second.pth"], 2):
        torch.save({"model": {"weight": torch.tensor(float(weight))}}, name)


def urls():
    """For each run, the URLs that it has recorded."""
    return sorted(
        [record.url for segment in run.segments() for record in segment.records(Loaded.kind)]
        for run in find_runs("output")
    )


@pytest.mark.parametrize(
    ("checkpointer", "path", "expected"),
    [
        (DetectionCheckpointer, URL, [URL]),
        (DownloadsFirst, "store://me:hunter2@models/first.pth?unusual=signature", [URL]),
        (DetectionCheckpointer, "first.pth", []),
        (DownloadsFirst, URL, [URL]),
        (DownloadsFirst, "first.pth", []),
    ],
)
def test_a_training_records_what_its_model_has_loaded_without_secrets(checkpointer, path, expected):
    with track():
        trainer = toy.ToyTrainer("output")
        trainer.cfg.MODEL.WEIGHTS = "store://models/unused.pth"
        checkpointer(trainer.model).load(path)
        DetectionCheckpointer(toy.Line(0)).load("store://models/second.pth")
        trainer.fit()
    assert urls() == [expected]


def test_a_resume_and_an_evaluation_of_the_trained_model_add_nothing():
    for max_iter in (20, 40):
        with track():
            trainer = toy.ToyTrainer("output", max_iter=max_iter)
            trainer.checkpointer.resume_or_load(URL, resume=True)
            trainer.train(max_iter - 20, max_iter)
            inference_on_dataset(trainer.model, [[{}]], Score())
    assert urls() == [[URL]]


def test_each_evaluated_model_brings_its_own_url_to_its_run():
    loaded = {URL: toy.Line(0), "store://models/second.pth": toy.Line(0)}
    with track():
        for url, model in loaded.items():
            DetectionCheckpointer(model).load(url)
        for model in loaded.values():
            inference_on_dataset(model, [[{}]], Score())
    assert urls() == [[url] for url in loaded]
