"""Failures and slowness in jobs of several ranks."""

import functools
import os
import pickle
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from detectron2.engine import CallbackHook, DefaultTrainer
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import get_event_storage

from d2_tracking import DiagnosisHook, Run, TensorBoardWriter, track
from d2_tracking.ranks.channel import RankChannel
from tests.scenarios.test_tools import TOOLS
from tests.support import detector, planted, tiny
from tests.support.checks import only_run
from tests.support.detector import batches
from tests.support.ranks import start_ranks
from tests.support.waiting import wait_for

LOOPS = {"trainer": detector.trainer, "plain": detector.plain}


def on_machines(start, train, size=2, backend="gloo", code=1):
    """Each rank has a host name and a working directory of its own. Returns rank 0's run."""

    def run(gate):
        os.mkdir(directory := f"node{comm.get_rank()}")
        os.chdir(directory)
        train()

    for job in start_ranks(start, run, size, backend, host_names=True):
        job.wait(code)
    return Run.open(start.directory / "node0/out")


def tracked(loop, *arguments, **options):
    with track():
        LOOPS[loop](*arguments, **options)


@pytest.mark.parametrize("loop", ["trainer", pytest.param("plain", marks=pytest.mark.slow)])
def test_the_rank_with_the_bad_box_is_named_though_it_is_on_another_machine(start, tmp_path, backend, loop):
    run = on_machines(start, lambda: tracked(loop, batches({7: detector.nan_box}, rank=2)), 3, backend)
    (finding,) = run.findings
    headline = "rank 2: loss_box became NaN at iteration 7, on r2_7b.jpg and r2_7a.jpg\n\n"
    assert run.reason.startswith(headline + ("FloatingPointError" if loop == "trainer" else "AssertionError"))
    assert (finding["kind"], finding["rank"], finding["iteration"]) == ("non_finite", 2, 7)
    for part in (headline, "r2_7b.jpg: instance 1 has a non-finite box", "r2_6a.jpg"):
        assert part in finding["text"]
    for name in ("log.txt", "failure_report.txt"):
        written = (tmp_path / "node0/out" / name).read_text()
        assert written.count(finding["text"]) == written.count("is saved on node2 as") == 1
    (saved,) = tmp_path.glob("node*/out/*.pkl")
    assert saved == tmp_path / "node2/out/failing_batch_rank2.pkl"
    assert pickle.loads(saved.read_bytes())[1]["file_name"] == "/data/r2_7b.jpg"
    assert (tmp_path / "node0/out/failing_batch.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "kind", "what"),
    [
        (detector.wrong_class, "bad_sample", "the model failed"),
        (detector.raising(RuntimeError("CUDA out of memory.")), "out_of_memory", "out of memory"),
        (lambda sample: Path("missing.jpg").read_bytes(), "bad_sample", "the data loader failed"),
    ],
    ids=["model", "memory", "loader"],
)
def test_another_ranks_error_is_explained_by_the_hook_while_rank_0_waits_for_it(
    start, backend, change, kind, what
):
    def train():
        detector.trainer(batches({7: change}, rank=1), extra=[DiagnosisHook()], writer=TensorBoardWriter)

    run = on_machines(start, train, 2, backend)
    assert [(each["kind"], each["rank"]) for each in run.findings] == [(kind, 1)]
    assert run.status == "failed" and run.reason.startswith(f"rank 1: {what} at iteration 7")
    log, _, ending = (start.directory / "node0/out/log.txt").read_text().partition("Run out: failed")
    assert log.count(f"{what} at iteration 7") == ending.count(f"{what} at iteration 7") == 1


@pytest.mark.slow
def test_ranks_that_all_fail_at_once_give_one_report(start, tmp_path, backend):
    run = on_machines(start, lambda: tracked("plain", batches({7: detector.nan_pixels})), 3, backend)
    assert [(each["kind"], each["rank"]) for each in run.findings] == [("non_finite", None)]
    assert run.reason.startswith("all ranks: loss_cls became NaN at iteration 7, on ")
    assert len(list(tmp_path.glob("node*/out/failure_report.txt"))) == 1


@pytest.mark.slow
def test_a_rank_that_cannot_answer_is_still_named_by_its_losses(start, tmp_path):
    def train(gate):
        def gather_and_pause(losses):
            gathered = gather(losses)
            if comm.get_rank() == 0 and get_event_storage().iter == 7:
                gate("gathered")
            return gathered

        gather, comm.gather = comm.gather, gather_and_pause
        tracked("trainer", batches({7: detector.nan_box}, rank=1))

    main, other = start_ranks(start, train)
    main.reach("gathered")
    os.kill(other.pid, signal.SIGSTOP)
    main.go()
    main.wait(1)
    (finding,) = Run.open(tmp_path / "out").findings
    assert finding["rank"] == 1 and finding["text"].startswith("rank 1: loss_box became NaN at iteration 7")


@pytest.mark.slow
def test_the_report_and_the_picture_reach_every_tracker_and_the_batch_does_not(start, tracker):
    name, project = tracker.name, tracker.project

    def train(gate):
        def change(sample):
            detector.nan_box(sample)
            sample["note"] = "only-in-the-batch"

        with track(name, project=project, checkpoints="all", drain_seconds=200):
            detector.trainer(batches({25: change}))

    start.function(train, tracker.env).wait(1)
    run = only_run(tracker)
    status, reason = tracker.status(run)
    assert status == "failed" and "loss_box became NaN at iteration 25, on 25b.jpg and 25a.jpg" in reason
    stored = tracker.everything(run)
    assert b"instance 1 has a non-finite box" in stored and b"only-in-the-batch" not in stored
    (pictures,) = [images for name, images in tracker.images(run).items() if "failing" in name]
    assert [at for at, _ in pictures] == [25]


def pausing(place):
    """A change that costs its rank far more time than a whole step takes the others."""
    pause = functools.partial(time.sleep, 0.04)
    return lambda sample: pause() if place == "data" else sample.update(action=pause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "place", "rank", "kind"),
    [
        ("trainer", "model", 1, "slow_rank"),
        ("plain", "model", 0, "slow_rank"),
        ("plain", "data", 1, "slow_data"),
    ],
)
def test_the_rank_that_holds_the_others_back_is_named(start, tmp_path, backend, loop, place, rank, kind):
    def train():
        def await_finding(sample):
            wait_for(lambda: comm.get_rank() or Run.open("out").findings, "a finding")

        changes = dict.fromkeys(range(20, 125), pausing(place)) if comm.get_rank() == rank else {}
        tracked(loop, batches(changes | {125: await_finding}), 130)

    run = on_machines(start, train, 2, backend, code=0)
    (finding,) = run.findings
    assert (finding["kind"], finding["rank"], finding["iteration"]) == (kind, rank, 119)
    assert finding["text"].startswith(f"rank {rank} on node{rank} ")
    assert finding["text"] in (tmp_path / "node0/out/log.txt").read_text()
    assert [at for at, _ in run.metrics()["diagnosis/rank_spread_percent"]] == [69, 119]


@pytest.mark.slow
def test_weights_and_collectives_are_the_same_without_it_and_no_step_asks_the_store(start, shapes):
    def train(gate):
        def count_calls(channel, *arguments, **options):
            calls.append(threading.current_thread() is threading.main_thread())
            return call(channel, *arguments, **options)

        def note(trainer):
            groups = (dist.group.WORLD, comm._get_global_gloo_group())
            notes.append([sum(calls), *(group._get_sequence_number_for_group() for group in groups)])

        tiny.register(shapes)
        calls, call, results = [], RankChannel._call, []
        RankChannel._call = count_calls
        cfg = tiny.config(shapes, "out", "DATALOADER.NUM_WORKERS", 0)
        for context in (nullcontext(), track()):
            notes = []
            with context:
                seed_all_rng(5)
                model, data = DefaultTrainer.build_model(cfg), DefaultTrainer.build_train_loader(cfg)
                detector.trainer(data, 75, model, extra=[CallbackHook(after_step=note)])
            results.append(
                (model.state_dict(), [last - first for first, last in zip(notes[0], notes[-1], strict=True)])
            )
        (plain_weights, plain_counts), (weights, counts) = results
        assert all(torch.equal(weights[name], plain_weights[name]) for name in weights)
        assert counts == plain_counts and counts[0] == 0 < counts[1]

    for job in start_ranks(start, train):
        job.wait()


FAULTS = {
    "box": ("non_finite", "loss_rpn_loc became NaN", "instance 0 has a non-finite box"),
    "pixels": ("non_finite", "the RPN's predictions became NaN or infinite", "non-finite pixels: 300 of"),
    "class_id": ("bad_sample", "the model failed", "has a class id out of range (0 to 2): 7"),
    "memory": ("out_of_memory", "out of memory", "The usual size is 60x80"),
    "truncated": ("bad_sample", "the data loader failed", "OSError: image file is truncated"),
}


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("BCCD_DIR"), reason="BCCD_DIR does not name the BCCD data set")
@pytest.mark.parametrize("fault", [*FAULTS, "divergence"])
@pytest.mark.parametrize("tool", ["train_net.py", "plain_train_net.py", "lazyconfig_train_net.py"])
def test_each_failure_on_bccd_is_named_under_each_stock_tool(start, tmp_path, tool, fault):
    data, lazy = Path(os.environ["BCCD_DIR"]).resolve(), "lazy" in tool
    opts = {
        # On a CPU, torchvision's `roi_align` may crash if the box is drawn as a proposal.
        "box": ["model.roi_heads.proposal_append_gt=False"]
        if lazy
        else ["MODEL.ROI_HEADS.PROPOSAL_APPEND_GT", False],
        "truncated": ["dataloader.train.num_workers=1"] if lazy else ["DATALOADER.NUM_WORKERS", 1],
        "divergence": ["optimizer.lr=10000.0"] if lazy else ["SOLVER.BASE_LR", 10000.0],
    }.get(fault, [])
    config = (
        [data / "tiny_lazy.py", "train.output_dir=out"]
        if lazy
        else [data / "tiny_faster_rcnn.yaml", "OUTPUT_DIR", "out"]
    )
    ours = ["-m", "d2_tracking", "run", "--coco", "bccd_train", data / "train.json", data / "images"]
    env = {"TOOL": TOOLS / tool, "FAULT": fault if fault in FAULTS else ""}
    start.warm(*ours, planted.__file__, "--num-gpus", 2, "--config-file", *config, *opts, env=env).wait(1)

    run = Run.open(tmp_path / "out")
    (finding,) = run.findings
    assert run.status == "failed" and finding["text"] in (tmp_path / "out/failure_report.txt").read_text()
    if fault == "divergence":
        assert (
            finding["kind"] == "non_finite" and "Cause: divergence. The loss was rising." in finding["text"]
        )
        return
    (kind, what, detail), (before, file) = FAULTS[fault], (tmp_path / "planted").read_text().split()
    assert (finding["kind"], finding["rank"], finding["iteration"]) == (kind, 1, planted.ITERATION)
    assert run.reason.startswith(f"rank 1: {what} at iteration {planted.ITERATION}, on {file}")
    assert detail in finding["text"]
    if fault != "truncated":
        assert before in finding["text"] and (tmp_path / "out/failing_batch.png").exists()
        assert pickle.loads((tmp_path / "out/failing_batch_rank1.pkl").read_bytes())[0]["file_name"].endswith(
            file
        )
