"""What a script puts is what each tracker shows."""

import os
from pathlib import Path

import PIL.Image
import pytest
from detectron2.engine import hooks
from detectron2.utils import comm
from matplotlib.figure import Figure

import d2_tracking
from d2_tracking import Run, put_figure, put_file, put_table, put_text
from d2_tracking.delivery.status import survey
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.progress import Progress
from tests.support import toy
from tests.support.checks import find, only_run, warnings
from tests.support.ranks import start_ranks

MARKUP = "<b>a</b> | *b* _c_ `d` $e$ &amp; [f](g) 猫"
ODD_NAMES = ["../../up", "/root", "a//b/", "<i>é</i> 猫?#%*", "x" * 400, "run/config", "total_loss"]


def put_content(name, content, file="split.json", **where):
    Path(file).write_text(content)
    put_file(name, file, **where)
    os.remove(file)


def assert_nothing_is_lost(directory, *trackers):
    (folder,) = find_runs(directory)
    assert not survey(folder)[1]
    assert not any(Progress.load(folder, tracker.name).refused for tracker in trackers)


@pytest.mark.slow
def test_a_job_of_two_ranks_reaches_all_four_trackers(
    start, tmp_path, monkeypatch, clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker
):
    trackers = [clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker]
    for tracker in trackers:
        tracker.project = clearml_tracker.project
        for name, value in tracker.env.items():
            monkeypatch.setenv(name, value)
    names, project = [tracker.name for tracker in trackers], clearml_tracker.project

    def rank(gate):
        who = comm.get_rank()

        def put(trainer):
            if trainer.iter in (9, 29):
                put_table("val/hard", [{MARKUP: MARKUP, "rank": who}, {"score": trainer.iter + 0.123456}])
                put_figure("val/plot", Figure(figsize=(1, 1), dpi=trainer.iter + 1 + who))
                put_content("split", f"{who} at {trainer.iter}", f"split{who}.json")

        with d2_tracking.track(to=names, project=project):
            put_text("notes", f"rank {who} says\n```\n{MARKUP}")
            trainer = toy.ToyTrainer("out")
            trainer.register_hooks([hooks.CallbackHook(after_step=put)])
            trainer.fit()
            put_content("split", f"{who} at the end", f"split{who}.json")
            put_figure("photo", PIL.Image.new("RGB", (3, 2), "red"))

    for job in start_ranks(start, rank):
        assert not warnings(job.wait())
    for tracker in trackers:
        run = only_run(tracker)
        assert find(tracker.tables(run), "val/hard") == [
            (at, [[MARKUP, "rank", "score"], [MARKUP, "0", ""], ["", "", f"{at}.123456"]]) for at in (9, 29)
        ]
        text, images = tracker.shown_text(run), tracker.images(run)
        assert text.count(f"rank 0 says\n```\n{MARKUP}") == 1 and "rank 1 says" not in text
        assert [(at, image.size) for at, image in find(images, "val/plot")] == [(9, (10, 10)), (29, (30, 30))]
        assert [(at, image.getpixel((0, 0))) for at, image in find(images, "photo")] == [(40, (255, 0, 0))]
        if tracker is tensorboard_tracker:
            assert Path(text.rpartition("is kept at\n")[2].splitlines()[0]).read_text() == "0 at the end"
        else:
            contents = {9: b"0 at 9", 29: b"0 at 29", 40: b"0 at the end"}
            assert tracker.artifacts(run) == {("split", at): ("split0.json", c) for at, c in contents.items()}
        assert tracker.status(run)[0] == "completed"
    assert Run.open(tmp_path / "out").table("val/hard")[1]["score"] == 29.123456
    assert_nothing_is_lost(tmp_path / "out", *trackers)


@pytest.mark.slow
def test_odd_names_and_the_largest_things_arrive_by_sync_and_a_resend_doubles_none(start, tracker, tmp_path):
    def train(gate):
        with d2_tracking.track():
            toy.ToyTrainer("out").fit()
            for number, name in enumerate(ODD_NAMES):
                put_table(name, [{"odd": number}])
                put_text(name, f"odd text {number}")
                put_figure(name, PIL.Image.new("RGBA", (number + 1, 1)))
                put_content(name, f"odd file {number}", "résumé #1?.tar.gz")
            put_table("nothing", [])
            put_text("nothing", "")
            put_content("nothing", "")
            put_table("long", [{"row": row} for row in range(10_000)])
            put_text("long", "word " * 200_000)

    start.function(train).wait()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    tracker.project, numbers = "detectron2", range(len(ODD_NAMES))
    start.cli("sync", moved, "--to", tracker.name, env=tracker.env)
    (folder,) = find_runs(moved)
    progress = Progress.load(folder, tracker.name)
    progress.go_back_to({})
    progress.save(folder, tracker.name)
    start.cli("sync", moved, env=tracker.env)

    run = progress.id
    tables = [rows for each in tracker.tables(run).values() for _, rows in each]
    assert sorted(rows[1] for rows in tables if rows[0] == ["odd"]) == [[str(number)] for number in numbers]
    assert max(map(len, tables)) == 10_001
    text = tracker.shown_text(run)
    assert [text.count(f"odd text {number}") for number in numbers] == [1] * len(numbers)
    assert text.count("word ") >= 199_999
    widths = [image.width for each in tracker.images(run).values() for _, image in each]
    assert sorted(widths) == [number + 1 for number in numbers]
    assert [at for at, _ in find(tracker.scalars(run), "total_loss")] == [19, 39]
    if tracker.name != "tensorboard":
        files = tracker.artifacts(run).values()
        assert sorted(content for _, content in files) == [b"", *(b"odd file %d" % n for n in numbers)]
        assert all(name.endswith(".gz") for name, content in files if content)
    assert_nothing_is_lost(moved, tracker)


@pytest.mark.slow
def test_what_wandb_took_offline_reaches_its_server_by_sync(start, wandb_tracker, tmp_path):
    train = toy.job(wandb_tracker)

    def job(gate):
        train(gate)
        put_content("split", "after training")
        put_table("notes", [{"a": 1}])

    assert not warnings(start.function(job, wandb_tracker.env | {"WANDB_MODE": "offline"}).wait())
    start.cli("sync", tmp_path / "out", env=wandb_tracker.env)
    run = only_run(wandb_tracker)
    assert wandb_tracker.artifacts(run) == {("split", 40): ("split.json", b"after training")}
    assert wandb_tracker.tables(run)["notes"] == [(40, [["a"], ["1"]])]
    assert wandb_tracker.status(run)[0] == "completed"


@pytest.mark.slow
def test_a_late_put_under_a_writer_is_delivered_before_the_process_ends(start, remote_tracker):
    script = f"""
import d2_tracking, PIL.Image
from tests.support import toy
toy.ToyTrainer("out", [{remote_tracker.writer!r}], project={remote_tracker.project!r}).fit()
d2_tracking.put_file("last", "out/last_checkpoint")
d2_tracking.put_figure("photo", PIL.Image.new("RGB", (1, 1)))
d2_tracking.put_text("note", "the last word")
"""
    start.script("-c", script, env=remote_tracker.env).wait()
    run = only_run(remote_tracker)
    assert remote_tracker.artifacts(run) == {("last", 40): ("last_checkpoint", b"model_final.pth")}
    assert find(remote_tracker.images(run), "photo") and "the last word" in remote_tracker.shown_text(run)
    assert remote_tracker.status(run)[0] == "completed"
