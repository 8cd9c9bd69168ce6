"""A report blames only what it has evidence against."""

import multiprocessing
import os
import signal
import weakref
from pathlib import Path

import pytest
import torch
from detectron2.engine import CallbackHook
from detectron2.utils.events import EventStorage, JSONWriter

from d2_tracking import Run, track
from d2_tracking.features.failures import analysis, non_finite
from d2_tracking.features.failures.evidence import BatchFacts, RankEvidence, describe
from tests.features.test_diagnosis import ASSERTION, OnDevice
from tests.support import detector
from tests.support.detector import NAN, Detector, batches

pytestmark = pytest.mark.usefixtures("in_process")


def report(train, *arguments, **options):
    with pytest.raises((ArithmeticError, AssertionError, RuntimeError)), track():
        train(*arguments, **options)
    (finding,) = Run.open("out").findings
    return finding["text"].partition("\n")[0], finding["text"]


def accumulating(data, model):
    """Four batches a step, and a check of their sum."""
    os.makedirs("out")
    writer = JSONWriter("out/metrics.json")
    with EventStorage() as storage:
        for storage.iter in range(9):
            total = sum(sum(model(next(data)).values()) for _ in range(4))
            if not total.isfinite():
                raise FloatingPointError
            storage.put_scalar("total_loss", total.item())
            writer.write()


@pytest.mark.parametrize("number", [20, 21, 22, 23])
def test_of_a_steps_batches_the_one_with_the_nan_is_named(number):
    headline, text = report(accumulating, batches({number: detector.nan_box}), Detector())
    assert headline.startswith(f"loss_box became NaN at iteration 5, on {number}")
    assert ("Cause: bad data." if number > 21 else "the batch could not be checked") in text


@pytest.mark.parametrize("is_flawed", [True, False])
def test_a_gpus_late_error_is_not_put_down_to_the_last_batch_of_the_step(is_flawed):
    def spoil(sample):
        sample["instances"].gt_classes[0] = -1 if is_flawed else 0

    changes = {21: spoil, 22: detector.raising(RuntimeError(ASSERTION))}
    headline, _ = report(accumulating, batches(changes), Detector())
    assert ("on 21b.jpg" in headline) == is_flawed and "22" not in headline


def test_a_loss_that_lives_in_one_buffer_is_read_as_it_was(train):
    class Replayed(Detector):
        buffer = torch.zeros(())

        def forward(self, batch):
            loss = sum(super().forward(batch).values()).clone()
            self.buffer.copy_(loss.detach())
            loss.data = self.buffer
            return {"loss": loss}

    headline, _ = report(train, batches({7: detector.nan_box}), model=Replayed())
    assert headline == "loss became NaN at iteration 7, on 7b.jpg and 7a.jpg"


def test_the_batch_that_a_graph_was_captured_with_is_not_blamed_for_a_replay():
    def replaying(model):
        os.makedirs("out")
        writer = JSONWriter("out/metrics.json")
        with EventStorage() as storage:
            model(next(batches()))
            for storage.iter in range(9):
                storage.put_scalar("total_loss", 1)
                writer.write()
            raise FloatingPointError

    assert report(replaying, Detector())[0] == "a value became NaN or infinite at iteration 8"


def test_a_divergence_says_so_first_and_names_no_image(train):
    headline, text = report(train, batches(), rate=1000.0)
    assert headline.startswith("training diverged: loss_") and ".jpg" not in text
    assert not list(Path("out").glob("failing_batch*"))


def test_weights_that_were_spoilt_before_are_not_the_fault_of_this_batch(train):
    model = Detector()
    headline, text = report(train, batches({9: lambda _: model.box.data.fill_(NAN)}), model=model)
    assert headline.startswith("training diverged, or a gradient was not finite") and ".jpg" not in text


def witness(rank, losses, raised_at=None, flawed=()):
    """A rank whose iteration 7 had a batch for each of the losses. None is one that cannot be read."""
    facts = [
        BatchFacts(
            iteration=7,
            samples=[describe({"file_name": f"r{rank}_{n}.jpg"}, ["non-finite pixels"] * (n in flawed))],
            losses={} if loss is None else {"loss": loss},
            raised=False,
            key=1,
        )
        for n, loss in enumerate(losses)
    ]
    unknown = {"history": [], "learning_rate": None, "bad_weights": [], "gathered_losses": [], "subject": ""}
    return RankEvidence(rank=rank, host="node", batches=facts, raised_at=raised_at, **unknown)


@pytest.mark.parametrize(
    ("own", "other", "headline"),
    [
        ([1, 1], witness(1, [NAN, 1]), "rank 1: loss became NaN at iteration 7, on r1_0.jpg"),
        ([1, 1], witness(1, [None, None]), "a value became NaN or infinite at iteration 7"),
        (
            [1, 1],
            witness(1, [None, None], flawed=[0]),
            "rank 1: a value became NaN or infinite at iteration 7, on r1_0.jpg",
        ),
        ([NAN], witness(1, [NAN]), "all ranks: loss became NaN at iteration 7"),
    ],
    ids=["its loss", "losses on the GPU", "its flaw", "all alike"],
)
def test_the_rank_that_checks_the_reduced_loss_is_not_blamed_for_raising(own, other, headline):
    assert non_finite.judge(witness(0, own, raised_at=7), [other], 2).headline(2) == headline


def test_the_text_is_in_the_file_and_the_run_before_the_batch_is_drawn(monkeypatch):
    seen = []

    def draw(*arguments):
        seen.extend([Path("out/failure_report.txt").read_text(), Run.open("out").findings[0]["text"]])

    monkeypatch.setattr(analysis, "draw_batch", draw)
    _, text = report(detector.trainer, batches({5: detector.nan_box}))
    assert len(seen) == 2 and all(text in each for each in seen)


def test_nccls_watchdog_leaves_cuda_errors_to_us_unless_the_user_has_chosen(monkeypatch):
    variable = "TORCH_NCCL_RETHROW_CUDA_ERRORS"
    with track():
        assert os.environ[variable] == "0"
    assert variable not in os.environ
    monkeypatch.setenv(variable, "1")
    with track():
        assert os.environ[variable] == "1"


def test_a_batch_on_the_gpu_is_let_go_with_its_step():
    references, held = [], []

    def on_device():
        for batch in batches():
            held.append(sum(each() is not None for each in references[:-1]))
            batch[0]["moved"] = torch.ones(2).as_subclass(OnDevice)
            references.append(weakref.ref(batch[0]["moved"]))
            yield batch

    with track():
        detector.trainer(on_device())
    assert len(held) == 30 and max(held) == 0


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        return batches()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "the host's memory"), (signal.SIGBUS, "shared memory")]
)
def test_a_dead_loader_worker_gets_its_likely_cause_and_no_image(start, tmp_path, number, cause):
    def train(gate):
        def kill(trainer):
            if trainer.iter == 3:
                (worker,) = multiprocessing.active_children()
                os.kill(worker.pid, number)

        loader = torch.utils.data.DataLoader(Samples(), None, num_workers=1, multiprocessing_context="fork")
        with track():
            detector.trainer(loader, 10**6, extra=[CallbackHook(after_step=kill)])

    start.function(train).wait(1)
    (finding,) = Run.open(tmp_path / "out").findings
    assert f"probably for lack of {cause}" in finding["text"].partition("\n")[0]
    assert finding["kind"] == "out_of_memory" and ".jpg" not in finding["text"]
