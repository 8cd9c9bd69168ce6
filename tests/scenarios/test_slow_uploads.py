"""An upload that is moving is finished, however long it takes, and no rank waits for it in a collective."""

import os
import signal
import threading

import pytest
import torch
from detectron2.utils import comm

from d2_tracking import ClearMLWriter
from tests.support import ranks
from tests.support.checks import only_run
from tests.support.clearml_server import server
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def link(monkeypatch, clearml_tracker):
    """The file server reads slowly until this event is set."""
    if clearml_tracker.server is None:
        pytest.skip("A real server cannot be slowed.")
    is_fast = threading.Event()

    def trickle(request):
        left, parts = int(request.headers["Content-Length"]), []
        while left and (part := request.rfile.read(min(left, 100_000))):
            parts.append(part)
            left -= len(part)
            is_fast.wait(0.2)
        return b"".join(parts)

    monkeypatch.setattr(server._Files, "_body", trickle)
    yield is_fast
    is_fast.set()


def training(tracker, **options):
    """Saves a final model of 80 MB, which the slow link would take over two minutes for."""
    # Past the tests' proxy, which would read the whole file at once.
    project, variables = tracker.project, tracker.env | {"CLEARML_FILES_HOST": tracker.server.files_url}

    def train(gate):
        os.environ.update(variables)
        writers = [lambda trainer: ClearMLWriter(trainer, project=project, **options)]
        trainer = ranks.CountingTrainer(writers=writers, max_iter=20)
        trainer.checkpointer.model.register_buffer("ballast", torch.rand(20_000_000))
        trainer.fit()
        comm.synchronize()
        print("All ranks have met after training.", flush=True)

    return train


def assert_arrived(tracker, tmp_path):
    task = only_run(tracker)
    assert tracker.models(task) == {"model_final": (tmp_path / "out/model_final.pth").read_bytes()}
    assert tracker.status(task)[0] == "completed"


def test_one_process_waits_in_train_and_logs_the_progress(start, clearml_tracker, link, tmp_path):
    job = start.function(training(clearml_tracker))
    wait_for(lambda: job.poll() is not None or job.output.count("still sending") > 3, "over 30 s of waiting")
    assert "still sending model_final.pth (80 MB), " in job.output and "have met" not in job.output
    assert clearml_tracker.status(only_run(clearml_tracker))[0] == "running"
    link.set()
    assert "has not received" not in job.wait().output
    assert_arrived(clearml_tracker, tmp_path)


def test_several_ranks_go_on_and_the_main_one_waits_at_its_exit(start, clearml_tracker, link, tmp_path):
    main, other = ranks.start_ranks(start, training(clearml_tracker))
    assert "have met" in other.wait().output
    said = main.output.count("still sending")
    wait_for(lambda: main.poll() is not None or main.output.count("still sending") > said, "more progress")
    assert main.poll() is None and "goes on in the background" in main.output
    link.set()
    main.wait()
    assert_arrived(clearml_tracker, tmp_path)


def test_a_limit_that_the_user_gives_cuts_it_short(start, clearml_tracker, link):
    job = start.function(training(clearml_tracker, drain_seconds=8)).wait()
    assert "Deliver what is on disk with: d2-tracking sync" in job.output
    job.wait_until_gone()
    assert not clearml_tracker.models(only_run(clearml_tracker))


def test_after_ctrl_c_the_job_exits_and_its_uploader_finishes(start, clearml_tracker, link, tmp_path):
    job = start.function(training(clearml_tracker))
    job.wait_for_output("still sending")
    os.kill(job.pid, signal.SIGINT)
    job.wait(1)
    link.set()
    job.wait_until_gone()
    assert_arrived(clearml_tracker, tmp_path)
