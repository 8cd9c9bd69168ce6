"""Saves that are atomic cost training nothing, and a save on one rank holds nothing stale."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import hooks
from detectron2.utils import comm
from fvcore.common.checkpoint import Checkpointer
from torch.distributed import all_reduce
from torch.distributed.optim import ZeroRedundancyOptimizer

from d2_tracking import PreemptionHook, Run, TensorBoardWriter, track
from tests.support import scripts
from tests.support.ranks import CountingTrainer, assert_quiet, at, start_ranks


def stopping(**arguments):
    stop = at(8, lambda: os.kill(os.getpid(), signal.SIGTERM))
    return CountingTrainer(extra=[PreemptionHook(), stop], writers=[TensorBoardWriter], **arguments)


def test_all_ranks_may_save_one_name_at_once(start, tmp_path):
    def train(gate):
        saver = Checkpointer(torch.nn.Linear(300, 300), "out")
        every_rank = hooks.CallbackHook(after_step=lambda trainer: saver.save("shared", at=trainer.iter))
        CountingTrainer(extra=[PreemptionHook(), every_rank], max_iter=20).fit()

    assert_quiet(*(job.wait() for job in start_ranks(start, train, 3)))
    assert torch.load(tmp_path / "out/shared.pth")["at"] == 19 and not list(tmp_path.glob("out/.draft*"))


def test_with_no_room_for_a_draft_the_save_is_made_in_place(in_process, monkeypatch, caplog):
    """Drafts go to /dev/full."""

    def save(storage):
        saver.save("model_best", iteration=storage.iter)

    saver = Checkpointer(torch.nn.Linear(300, 300), "out")
    real = saver.path_manager.open
    monkeypatch.setattr(
        saver.path_manager, "open", lambda path, *mode: real("/dev/full" if ".draft" in path else path, *mode)
    )
    with track():
        scripts.plain_loop(stop=3, each_step=save, saves=False)
    assert torch.load("out/model_best.pth")["iteration"] == 2
    assert caplog.text.count("(No space left on device), so it is saved in place") == 1


def test_a_save_survives_that_another_process_takes_its_draft_for_abandoned(in_process):
    """As after a job was suspended in mid-save, or on a file server whose clock is behind."""

    class Remover:
        def __reduce__(self):
            for draft in Path("out").glob(".draft*"):
                draft.unlink()
            return int, (7,)

    saver = Checkpointer(torch.nn.Linear(3, 3), "out")
    with track():
        scripts.plain_loop(stop=1, each_step=lambda _: saver.save("model_best", extra=Remover()), saves=False)
    assert torch.load("out/model_best.pth", weights_only=False)["extra"] == 7


def test_a_save_that_fails_in_place_too_names_the_scripts_own_file(in_process, caplog):
    def save(storage):
        with pytest.raises(FileNotFoundError, match=r"missing/model_best\.pth"):
            Checkpointer(torch.nn.Linear(3, 3), "missing").save("model_best")

    with track():
        scripts.plain_loop(stop=1, each_step=save, saves=False)
    assert "in place" not in caplog.text


def test_the_draft_of_a_killed_job_goes_at_a_later_save(in_process):
    os.mkdir("out")
    for name, age in ((".draft-killed", 3600), (".draft-in-use", 0)):
        Path("out", name).touch()
        os.utime(Path("out", name), (time.time() - age,) * 2)
    with track():
        scripts.plain_loop(stop=20)
    assert [path.name for path in Path("out").glob(".draft*")] == [".draft-in-use"]


@pytest.mark.slow
def test_a_sharded_optimizer_is_saved_without_its_stale_state_and_resumes(start, tmp_path):
    def train(gate):
        trainer = stopping(max_iter=500)
        trainer.optimizer = ZeroRedundancyOptimizer(
            trainer.model.parameters(), torch.optim.SGD, lr=1, momentum=1e-30
        )
        gather = trainer.optimizer.consolidate_state_dict
        trainer._hooks.insert(0, hooks.CallbackHook(after_step=lambda now: now.iter in (3, 499) and gather()))
        trainer._hooks[0].trainer = trainer
        trainer.fit()

    jobs = [job.wait(143) for job in start_ranks(start, train)]
    saved = torch.load(next(tmp_path.glob("out/*.pth")))["trainer"]["optimizer"]
    assert saved["state"] == {} and saved["param_groups"][0]["lr"] == 1
    assert "leaves out the state of ZeroRedundancyOptimizer" in jobs[0].output
    assert_quiet(*jobs, *(job.wait() for job in start_ranks(start, train)))
    assert torch.load(tmp_path / "out/model_final.pth")["trainer"]["optimizer"]["state"]


class Gathering(DetectionCheckpointer):
    def save(self, name, **state):
        all_reduce(torch.zeros(1))
        super().save(name, **state)


class Synchronising(DetectionCheckpointer):
    def save(self, name, **state):
        super().save(name, **state)
        comm.synchronize()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Gathering, Synchronising])
def test_a_checkpointer_that_is_meant_for_all_ranks_calls_no_collective(start, tmp_path, kind):
    def train(gate):
        (trainer := stopping()).checkpointer.__class__ = kind
        trainer.fit()

    jobs = [job.wait(143) for job in start_ranks(start, train)]
    assert_quiet(*jobs)
    assert ("needs the other ranks (it calls all_reduce)" in jobs[0].output) == (kind is Gathering)
    assert len(list(tmp_path.glob("out/*.pth"))) == (kind is Synchronising)


@pytest.mark.slow
def test_a_sharded_model_is_not_saved(start, tmp_path):
    fully_shard = getattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard", None)
    if fully_shard is None:
        pytest.skip("this torch cannot shard a model on the CPU")

    def train(gate):
        with track():
            model = scripts.Net()
            model.forward = lambda batch: {"loss": torch.nn.Linear.forward(model, torch.ones(1, 1))}
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
            stop = lambda storage: storage.iter == 5 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
            scripts.plain_loop(model=model, stop=19, each_step=stop)

    jobs = [job.wait(143) for job in start_ranks(start, train)]
    assert "Nothing is saved, since the model is sharded over the ranks (FSDPModule)" in jobs[0].output
    assert not list(tmp_path.glob("out/*.pth")) and Run.open(tmp_path / "out").status == "stopped"


def test_a_killed_saves_draft_is_removed_before_the_next_save_and_a_live_one_stays(in_process):
    Path("out").mkdir()
    (dead := Path("out/.draft-dead")).write_bytes(b"half")
    os.utime(dead, (time.time() - 11,) * 2)
    (live := Path("out/.draft-live")).write_bytes(b"half")
    os.utime(live, (time.time() + 3600,) * 2)
    scripts.plain_loop(writers=[TensorBoardWriter("out")])
    assert list(Path("out").glob(".draft*")) == [live]


def test_under_a_writer_alone_a_save_leaves_the_file_that_an_upload_has_open(in_process):
    saver = Checkpointer(torch.nn.Linear(3, 3), "out")
    writer = TensorBoardWriter("out")
    Path("out").mkdir(exist_ok=True)
    saver.save("model_best", iteration=1)
    with open("out/model_best.pth", "rb") as uploading:
        saver.save("model_best", iteration=2)
        assert torch.load(uploading)["iteration"] == 1
    writer.close()
