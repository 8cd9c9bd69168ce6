"""Which run and iteration a put goes to, and under which name."""

import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import default_setup, hooks
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.utils.events import EventStorage
from torch.utils.data import DataLoader

from d2_tracking import Run, TensorBoardWriter, put_figure, put_file, put_table, put_text, track
from d2_tracking.capture import limits
from d2_tracking.core.clients import Client
from d2_tracking.core.job import job
from d2_tracking.core.puts import AddedFigure
from d2_tracking.delivery.status import survey
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs
from tests.features.reports import scenes, streets
from tests.features.reports.test_segmentation import both, make_evaluators_work
from tests.support.in_process import new_process
from tests.support.scripts import (
    Net,
    Score,
    Trainer,
    config,
    evaluate,
    events,
    iterations,
    loaded,
    plain_loop,
    raising,
    runs,
)

pytestmark = pytest.mark.usefixtures("in_process")
NO_RUN = "since there is no run"


class WithWriter(Trainer):
    def build_writers(self):
        return [TensorBoardWriter(self)]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary directory, in which copies wait for their run."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def texts(directory="out", run=-1):
    return [(each.name, each.iteration) for each in find_runs(directory)[run].events(records.Text)]


def put_all(name, **where):
    Path("note.txt").write_text(name)
    put_table(name, [{"a": 1}], **where)
    put_text(name, "text", **where)
    put_figure(name, PIL.Image.new("RGB", (2, 2)), **where)
    put_file(name, "note.txt", **where)


def placed():
    """The names and iterations in the latest run, which must be the same for every kind."""
    kinds = (records.Table, records.Text, records.Image, records.Artifact)
    found = [[(e.name, e.iteration) for e in events(kind) if "/" not in e.name] for kind in kinds]
    assert found[1:] == found[:-1]
    return found[0]


@pytest.mark.parametrize("by", ["writer", "track"])
def test_puts_before_in_and_after_a_training_join_its_run(by, scratch):
    def script(kind):
        trainer = kind(config(), lambda at: put_all("step") if at in (3, 25) else None)
        put_all("early")
        first, last = (lambda _: put_all("first")), (lambda _: put_all("last"))
        trainer.register_hooks([hooks.CallbackHook(before_train=first, after_train=last)])
        trainer.fit()
        put_all("late")
        put_all("chosen", iteration=7)

    if by == "writer":
        script(WithWriter)
        new_process()
    else:
        with track():
            script(Trainer)
    (run,) = runs()
    expected = {"early": [0], "first": [0], "step": [3, 25], "last": [40], "late": [40], "chosen": [7]}
    assert placed() == [(name, at) for name, each in expected.items() for at in each]
    assert (run.status, run.table("late")) == ("completed", [{"a": 1}])
    assert len(find_runs("out")[0].segments()) == 2  # All that comes late shares one.
    assert all(segment.written_end() for segment in find_runs("out")[0].segments())
    assert not [*scratch.glob(".draft*"), *Path("out").rglob(".draft*")]


def test_a_put_before_any_trainer_starts_where_a_resume_does():
    with track(), pytest.raises(KeyError):
        Trainer(
            config(), lambda at: put_text("step", "") if at in (5, 25) else {}[at] if at == 30 else 0
        ).fit()
    new_process()
    with track():
        put_text("setup", "")
        Trainer(config(), lambda at: put_text("step", "") if at == 25 else None).fit(resume=True)
    assert len(runs()) == 1
    assert texts() == [("step", 5), ("setup", 20), ("step", 25)]


@pytest.mark.parametrize("trains", [True, False])
def test_a_run_that_is_prepared_takes_early_puts(trains, in_process):
    job.acquire(client := Client({}, {}, str(in_process / "out"), keeps_run_open=True))
    job.use(client.directory)
    job.prepare(client.directory, False, "training")
    put_text("early", "")
    if trains:
        WithWriter(config()).fit()
        put_text("late", "")
    job.release(client)
    assert len(runs()) == 1
    assert texts() == [("early", 0), ("late", 40)][: 1 + trains]


def test_a_prepared_run_does_not_take_the_iteration_of_an_earlier_runs_evaluation(in_process):
    with track():
        Trainer(config()).fit()
        evaluate(loaded("out/model_0000019.pth"), 60)
        job.acquire(client := Client({}, {}, str(in_process / "next"), keeps_run_open=True))
        job.use(client.directory)
        job.prepare(client.directory, False, "training")
        put_text("early", "")
    job.release(client)
    assert (texts(), texts("next")) == ([], [("early", 0)])


def test_a_plain_loop_keeps_the_iterations_of_puts_before_its_first_write():
    writer = TensorBoardWriter("out")
    plain_loop(writers=[writer], each_step=lambda s: put_text("step", "") if s.iter in (0, 7, 30) else None)
    put_text("late", "")
    assert texts() == [("step", 0), ("step", 7), ("step", 30), ("late", 39)]


def test_a_loop_in_pieces_keeps_its_puts_in_one_run():
    with track():
        model = Net()
        for start in (0, 20):
            plain_loop(model=model, start=start, stop=start + 20, each_step=lambda s: put_text("s", ""))
            put_text("between", "")
    assert len(runs()) == 1
    assert [at for name, at in texts() if name == "s"] == list(range(40))
    assert [at for name, at in texts() if name == "between"] == [19, 39]


@pytest.mark.parametrize("ending", ["write", "close", "exit"])
def test_a_writer_that_is_given_nothing_else_makes_a_run(ending, caplog):
    writer = TensorBoardWriter("out")
    with EventStorage():
        put_text("only", "")
        if ending == "write":
            writer.write()
    {"write": lambda: None, "close": writer.close, "exit": new_process}[ending]()
    assert (texts(), runs()[0].status) == ([("only", 0)], "completed")
    assert NO_RUN not in caplog.text


def test_a_storage_at_a_checkpoints_iteration_adds_to_its_run_and_abandons_nothing():
    WithWriter(config()).fit()
    new_process()
    writer = TensorBoardWriter("out")
    with EventStorage(19):
        put_text("review", "")
        writer.write()
    (run,) = runs()
    assert (texts(), iterations(run)) == ([("review", 19)], [19, 39])


def test_a_put_in_or_after_an_evaluation_goes_with_the_weights():
    class Talking(Score):
        def evaluate(self):
            put_text("inside", "")
            return super().evaluate() if self.value else {}

    with track():
        Trainer(config()).fit()
        Trainer(config("other")).fit()
        inference_on_dataset(loaded("out/model_0000019.pth"), [[{}]], Talking(5, "val"))
        put_text("after", "")
        inference_on_dataset(loaded("out/model_0000039.pth"), [[{}]], Talking(0, "val"))
    assert (texts(), texts("other")) == ([("inside", 19), ("after", 19), ("inside", 39)], [])


def test_each_trial_of_a_sweep_gets_its_own_puts(caplog):
    with track():
        for directory in ("a", "b"):
            default_setup(cfg := config(directory), None)
            put_text(f"before {directory}", "")
            Trainer(cfg).fit()
            put_text(f"after {directory}", "")
        default_setup(config("c"), None)
        put_text("never trained", "")
    assert [texts(each) for each in "ab"] == [[(f"before {n}", 0), (f"after {n}", 40)] for n in "ab"]
    assert texts("c") == [("never trained", 0)] and NO_RUN not in caplog.text


def test_a_put_whose_run_never_comes_goes_to_the_last():
    with track():
        Trainer(config()).fit()
        Trainer(config())
        put_text("late", "")
    assert (len(runs()), texts()) == (1, [("late", 40)])


def test_a_put_before_a_set_up_that_fails_makes_no_run(caplog):
    with pytest.raises(KeyError), track():
        default_setup(config(), None)
        put_text("notes", "")
        raise KeyError("no such data set")
    assert not Path("out/tracking").exists() and NO_RUN in caplog.text


def test_a_late_put_changes_no_status_and_loses_no_checkpoint():
    with track(), pytest.raises(KeyError):
        try:
            Trainer(config(), raising(25, KeyError("broken"))).fit()
        finally:
            put_text("post mortem", "")
    assert (runs()[0].status, texts()) == ("failed", [("post mortem", 25)])

    with pytest.raises(KeyError), track():
        default_setup(config("scores"), None)
        evaluate(Net(), 5)
        put_text("remark", "")
        raise KeyError("nothing to do with the evaluation")
    assert runs("scores")[0].status == "completed"

    with track():
        plain_loop("loop")
        put_text("remark", "")
        plain_loop("loop", saves=False)
    assert [each.name for each in find_runs("loop")[0].events(records.Checkpoint)] == ["model_final"]


def test_at_a_prompt_a_late_put_leaves_no_run_open(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    WithWriter(config()).fit()
    put_text("late", "")
    assert (texts(), job.open_runs) == ([("late", 40)], [])


def test_a_writer_made_by_a_hook_does_not_turn_late_puts_away():
    WithWriter(config(), lambda at: TensorBoardWriter("out") if at == 3 else None).fit()
    put_text("late", "")
    assert texts() == [("late", 40)]


def test_with_no_run_there_is_one_warning(caplog, scratch):
    put_all("before")
    with track():
        Trainer(config()).fit()
    put_all("after")
    with track():
        put_all("in a block that does nothing")
    assert caplog.text.count(NO_RUN) == 1
    assert (texts(), list(scratch.glob(".draft*"))) == ([], [])


def test_a_removed_directory_is_not_made_again(caplog):
    WithWriter(config()).fit()
    shutil.rmtree("out")
    put_all("late")
    new_process()
    assert NO_RUN in caplog.text and not Path("out").exists()


def test_other_ranks_and_disabled_jobs_do_nothing(caplog, monkeypatch):
    with track(disabled=True):
        put_all("disabled")
    monkeypatch.setenv("RANK", "1")
    with track():
        put_all("other rank")
        put_file("only on the main rank", "missing")
    assert not caplog.text and os.listdir() == ["note.txt"]


def test_threads_put_at_the_trainings_iteration():
    def each_step(at):
        if at == 8:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda _: put_text("same", ""), range(12)))

    with track():
        Trainer(config(), each_step).fit()
    assert texts() == [("same", 8), *((f"same ({number})", 8) for number in range(2, 13))]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_loader_worker_records_nothing_and_says_so(caplog):
    def collate(batch):
        put_text("from a worker", "")
        return caplog.text

    def load(at):
        context = multiprocessing.get_context("fork")
        if at == 0:
            said.extend(DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=context))

    said = []
    with track():
        load(0)
        Trainer(config(), load).fit()
    assert [text.count("What a loader worker") for text in said] == [1, 1]
    assert texts() == []


def test_nothing_is_replaced_at_one_iteration_also_by_a_later_job(caplog):
    with track():
        Trainer(config()).fit()
        put_all("x", iteration=19)
        put_all("x", iteration=19)
    new_process()
    with track():
        evaluate(loaded("out/model_0000019.pth"), 60)
        put_all("x")
    assert placed() == [("x", 19), ("x (2)", 19), ("x (3)", 19)]
    assert caplog.text.count("The table 'x' is recorded as") == 1


def test_the_librarys_own_names_stay_its_own():
    tables = ["evaluations", "config/changes from defaults", "val/bbox/per class", "val/segm_2/errors"]
    with track() as run:
        Trainer(config()).fit()
        for name in [*tables, "errors", "val/per class"]:
            put_table(name, [{"mine": 1}])
        put_text("hang report", "")
        put_figure("val/predictions/1", PIL.Image.new("RGB", (2, 2)))
    mine = [*(f"{name} (2)" for name in tables), "errors", "val/per class"]
    assert all(run.table(name) == [{"mine": 1}] for name in mine)
    assert "key" in run.table("config/changes from defaults")[0]
    assert run.findings == [] and events(records.Image)[0].name == "val/predictions/1 (2)"


def test_every_table_and_picture_of_a_report_has_a_name_that_no_put_gets(tmp_path, monkeypatch):
    make_evaluators_work(monkeypatch)
    scenes.register(scenes.generate(tmp_path / "scenes"))
    streets.register(streets.generate(tmp_path / "streets"))
    try:
        with track():
            default_setup(config(), None)
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))
            scenes.evaluate(list(both()), streets.model, "streets")
    finally:
        for name in ("scenes", "streets"):
            DatasetCatalog.remove(name)
            MetadataCatalog.remove(name)

    def names(*kinds):
        return {each.name for folder in find_runs("out") for kind in kinds for each in folder.events(kind)}

    tables, pictures = names(records.Table, records.Confusion, records.PrecisionRecall), names(records.Image)
    assert len(tables) > 5 and len(pictures) > 5
    assert [name for name in tables if not records.is_own_table(name)] == []
    assert [name for name in pictures if not AddedFigure(None).is_reserved(name)] == []


def test_the_latest_iteration_of_a_table_is_read_back():
    with track():
        Trainer(config(), lambda at: put_table("t", [{"at": at}]) if at % 10 == 0 else None).fit()
        put_table("t", [{"at": 5}], iteration=5)
    assert Run.open("out").table("t") == [{"at": 30}]


def test_too_many_early_puts_are_counted(monkeypatch):
    monkeypatch.setattr(limits, "EARLY_ADDITIONS", 2)
    with track():
        for name in "abcde":
            put_text(name, "")
        Trainer(config()).fit()
    assert texts() == [("a", 0), ("b", 0)]
    assert survey(find_runs("out")[0])[1].total() == 3
