"""Several ranks, one run, and training that cannot tell that it is tracked."""

import json

import pytest

from d2_tracking import Run
from tests.support.checks import assert_delivered, only_run
from tests.support.jobs import Starter, stock_metrics

pytestmark = pytest.mark.slow

NAMES = ["total_loss", "loss_cls", "loss_rpn_loc", "lr", "bbox/AP", "bbox/AP50"]


def train(start, shapes, *flags, env=None):
    job = start.warm("-m", "tests.support.two_ranks", shapes, "out", "--workers", 2, *flags, env=env)
    job.wait().wait_until_gone()
    return job


def notes(directory):
    return [json.loads((directory / f"out/rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def untracked(tmp_path_factory, shapes):
    directory = tmp_path_factory.mktemp("untracked")
    with Starter(directory) as start:
        return directory, train(start, shapes)


@pytest.mark.xdist_group("ownership")
@pytest.mark.parametrize("flag", ["--first", "--track", "--workers=2"], ids=["first", "under track", "last"])
def test_two_ranks_with_loader_workers_give_one_run_and_the_same_training(
    start, shapes, tmp_path, clearml_tracker, tensorboard_tracker, untracked, flag
):
    writers = [
        f"{tracker.writer}:{clearml_tracker.project}" for tracker in (clearml_tracker, tensorboard_tracker)
    ]
    job = train(start, shapes, flag, "--writers", *writers, env=clearml_tracker.env)

    expected = stock_metrics(tmp_path / "out")
    for tracker in (clearml_tracker, tensorboard_tracker):
        assert_delivered(tracker, only_run(tracker), expected, NAMES)
        assert tracker.status(only_run(tracker))[0] == "completed"
    assert Run.open(tmp_path / "out").urls["clearml"] in (tmp_path / "out/log.txt").read_text()

    plain_directory, plain_job = untracked
    assert notes(tmp_path) == notes(plain_directory)
    assert notes(tmp_path)[0]["collectives"] and not notes(tmp_path)[0]["sdks"]
    plain = stock_metrics(plain_directory / "out")
    assert expected.keys() == plain.keys() and all(expected[name] == plain[name] for name in NAMES)
    assert "leaked" not in job.stderr
    assert "d2_tracking" not in job.stderr and "detectron2.tracking WARNING" not in job.output
    assert job.stderr.count("Traceback") == plain_job.stderr.count("Traceback")


def test_the_writers_work_under_detectron2s_own_launch(start, tmp_path, tensorboard_tracker):
    """The 0.6 release refuses to launch without CUDA, so there this is the spawn that its `launch` makes."""
    (tmp_path / "train.py").write_text(
        """
import torch
import torch.distributed as dist
from detectron2.engine import launch
from detectron2.utils import comm
from tests.support import toy

def main():
    breaks = toy.raising_at(39) if comm.is_main_process() else None
    toy.ToyTrainer(f"out{comm.get_rank()}", ["TensorBoardWriter"], each_step=breaks).fit()

def rank(number, url):
    dist.init_process_group("gloo", url, world_size=2, rank=number)
    main()

if __name__ == "__main__":
    url = f"file://{__file__}.store"
    if hasattr(comm, "create_local_process_group") or torch.cuda.device_count() > 1:
        launch(main, 2, dist_url=url)
    else:
        torch.multiprocessing.spawn(rank, (url,), nprocs=2, daemon=False)
"""
    )
    start.warm("train.py").wait(1).wait_until_gone()
    run = Run.open(tmp_path / "out0")
    assert (run.status, run.reason.splitlines()[0]) == ("failed", "RuntimeError: the model broke")
    assert_delivered(tensorboard_tracker, only_run(tensorboard_tracker), stock_metrics(tmp_path / "out0"))
