"""A file that cannot be read, or a mapper that raises, is named wherever the loader does that work."""

import multiprocessing
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from detectron2.data.samplers import TrainingSampler

from d2_tracking import DiagnosisHook, Run, TensorBoardWriter, track
from tests.support import detector


def loader(shapes, workers, damage=lambda file: None, check=lambda record: None, **options):
    """detectron2's training loader, over a copy of the images in which train5.png is given to `damage`."""
    damage(Path(shutil.copytree(shapes / "images", "images")) / "train5.png")
    records = load_coco_json(str(shapes / "train.json"), "images")
    for each in (each for record in records for each in record["annotations"]):
        each["category_id"] -= 1
    stock = DatasetMapper(True, augmentations=[], image_format="BGR")

    def mapper(record):
        mapped = stock(record)
        check(record)
        return mapped

    sampler = TrainingSampler(len(records), seed=3)
    return build_detection_train_loader(
        records, mapper=mapper, sampler=sampler, total_batch_size=2, num_workers=workers, **options
    )


def truncate(file):
    file.write_bytes(file.read_bytes()[:100])


def explained(start, tmp_path, train, error):
    """In a process of its own, which may fork workers."""

    def run(gate):
        multiprocessing.set_start_method("fork", force=True)
        with pytest.raises(error):
            train()

    start.function(run).wait()
    run = Run.open(tmp_path / "out")
    (finding,) = run.findings
    assert finding["kind"] == "bad_sample" and finding["text"].startswith(run.reason.partition("\n")[0])
    return finding["text"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", ["trainer", "plain", "hook"])
def test_a_truncated_image_is_named(start, shapes, tmp_path, workers, way):
    def train():
        options = {"extra": [DiagnosisHook()], "writer": TensorBoardWriter} if way == "hook" else {}
        with nullcontext() if options else track():
            (detector.plain if way == "plain" else detector.trainer)(
                loader(shapes, workers, truncate), **options
            )

    text = explained(start, tmp_path, train, OSError)
    assert text.startswith("the data loader failed at iteration ")
    assert ", on train5.png: OSError: image file is truncated" in text and "\n  images/train5.png" in text


@pytest.mark.parametrize("way", ["track", "hook"])
def test_a_mappers_error_in_a_worker_is_given_with_its_sample(start, shapes, tmp_path, way):
    def check(record):
        if record["file_name"].endswith("train9.png"):
            raise KeyError("segmentation")

    def train():
        options = {"extra": [DiagnosisHook()], "writer": TensorBoardWriter} if way == "hook" else {}
        with nullcontext() if options else track():
            detector.trainer(loader(shapes, 2, check=check), **options)

    text = explained(start, tmp_path, train, KeyError)
    assert ": KeyError: 'segmentation'\n" in text and "\n  images/train9.png" in text


def test_a_worker_that_was_started_before_the_hook_blames_no_sample_and_gives_the_cure(
    start, shapes, tmp_path
):
    def train():
        started = iter(loader(shapes, 2, truncate, aspect_ratio_grouping=False))
        detector.trainer(started, extra=[DiagnosisHook()], writer=TensorBoardWriter)

    text = explained(start, tmp_path, train, OSError)
    assert "image file is truncated" in text and "NUM_WORKERS 0" in text and ".png" not in text


def test_a_loaders_own_start_of_workers_still_runs(start, shapes, tmp_path):
    def train(gate):
        multiprocessing.set_start_method("fork", force=True)
        data = loader(shapes, 1)
        data.dataset.worker_init_fn = own = lambda number: Path(f"worker{number}").touch()
        with track():
            detector.trainer(data, 2)
        assert data.dataset.worker_init_fn is own

    start.function(train).wait()
    assert (tmp_path / "worker0").exists()


def test_an_error_of_a_loader_of_ones_own_blames_no_earlier_sample(in_process):
    def fail(sample):
        raise OSError("stale file handle")

    with pytest.raises(OSError, match="stale"), track():
        detector.trainer(detector.batches({4: fail}))
    (finding,) = Run.open("out").findings
    assert finding["text"].startswith("the data loader failed at iteration 4: OSError: stale file handle\n")
    assert "3b.jpg" not in finding["text"]
