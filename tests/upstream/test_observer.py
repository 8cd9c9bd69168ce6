"""What is wrapped, and the order of events and of subscribers."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from detectron2.engine import default_setup
from detectron2.utils.events import EventStorage

import d2_tracking
from d2_tracking import TensorBoardWriter, track
from d2_tracking.core.dispatcher import Order, Subscriber, dispatcher, on
from d2_tracking.delivery.faults import fault_log, log_errors
from d2_tracking.upstream import events
from tests.support.scripts import Net, Trainer, config, evaluate, plain_loop, raising

pytestmark = pytest.mark.usefixtures("in_process")
KINDS = [kind for kind in events.Event.__subclasses__() if kind.__module__ == events.__name__]
SOURCES = {
    str(path.relative_to(Path(d2_tracking.__file__).parent)): path.read_text()
    for path in Path(d2_tracking.__file__).parent.rglob("*.py")
}


def listener(heard, kinds=KINDS, order=Order.RECORDING, may_raise=False):
    handlers = {f"on_{k.__name__}": on(k, may_raise)(lambda self, event: heard(event)) for k in kinds}
    return type("Listener", (Subscriber,), {"order": order, "purpose": "listen", **handlers})()


def hear(script):
    heard = []
    with dispatcher.including(listener(heard.append)), suppress(KeyError):
        script()
    return heard


def depths():
    """For each name in the table, through how many wrappers of ours a call goes."""
    found = {}
    for _, owner, name, _, _ in dispatcher.observer.table:
        function = getattr(vars(owner)[name], "fset", vars(owner)[name])
        function = function.__wrapped__ if hasattr(function, "cache_info") else function
        found[f"{owner.__name__}.{name}"] = 0
        while function is not None:
            found[f"{owner.__name__}.{name}"] += function.__code__.co_filename.endswith("upstream/patches.py")
            function = getattr(function, "__wrapped__", None)
    return found


def test_each_name_is_wrapped_once_whatever_is_switched_on():
    seen = []
    with track(validation_loss=True), track(on_hang="abort"):
        trainer = Trainer(
            config("out", "SOLVER.MAX_ITER", 1, "DATASETS.TEST", ()), lambda _: seen.append(depths())
        )
        trainer.register_hooks([d2_tracking.PreemptionHook(), d2_tracking.WatchdogHook()])
        writer = TensorBoardWriter(trainer)
        trainer.fit()
        writer.close()
    assert len(seen[0]) == len(dispatcher.observer.table) and set(seen[0].values()) == {1}
    assert set(depths().values()) == {0} and not {"after_step", "after_train"} & vars(trainer).keys()


def test_a_writer_alone_wraps_only_what_shows_storages_checkpoints_evaluations_and_loggers():
    writer = TensorBoardWriter("out")
    assert {name.split(".")[-2] for name, depth in depths().items() if depth} == {
        *(
            "EventStorage",
            "Checkpointer",
            "PeriodicCheckpointer",
            "TrainerBase",
            "JSONWriter",
            "TensorboardXWriter",
            "logger",
            "evaluator",
        )
    }
    writer.close()
    assert set(depths().values()) == {0}


def test_only_upstream_wraps_detectron2_and_reads_the_error_in_flight():
    calls = {
        (file, owner)
        for file, text in SOURCES.items()
        for owner in re.findall(r"\b(?:wrapped|wrapped_for|diverted)\(\s*([\w.]+)", text)
    }
    assert {owner for file, owner in calls if not file.startswith("upstream/")} == {"sys"}
    assert [file for file, text in SOURCES.items() if "sys.exc_info" in text] == ["upstream/frames.py"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_trainer_and_a_plain_loop_give_the_same_events(fails):
    def each_step(now):
        raising(1 if fails else None, KeyError())(now)
        if getattr(now, "iter", now) == 0:
            evaluate(Net(), 1)

    def of_training(script):
        kept = ("StorageEntered", "Training", "Step", "Evaluation", "CheckpointSav")
        return [event for event in hear(script) if type(event).__name__.startswith(kept)]

    cfg = config("out", "SOLVER.MAX_ITER", 2, "DATASETS.TEST", ())
    by_trainer = of_training(lambda: Trainer(cfg, each_step).fit())
    by_loop = of_training(lambda: plain_loop(stop=2, each_step=each_step))
    first = [
        "StorageEntered",
        "TrainingStarted",
        "StepStarted",
        "EvaluationStarted",
        "EvaluationEnded",
        "StepEnded",
    ]
    second = ["StepStarted", *([] if fails else ["CheckpointSaving", "CheckpointSaved", "StepEnded"])]
    for heard in (by_trainer, by_loop):
        assert [type(event).__name__ for event in heard] == [*first, *second, "TrainingEnded"]
        assert isinstance(heard[-1].error, KeyError) == fails and heard[-1].loop.completed == (
            0 if fails else 1
        )


def test_a_job_gives_its_events_in_the_documented_order():
    def script():
        default_setup(cfg := config("out", "SOLVER.MAX_ITER", 1), None)
        Trainer(cfg).fit()

    assert [type(event).__name__ for event in hear(script)] == [
        *("ConfigChosen", "ConfigChosen", "CheckpointerMade", "StorageEntered", "TrainingStarted"),
        *("StepStarted", "HooksStarted", "CheckpointSaving", "CheckpointSaved", "StockWriting", "StepEnded"),
        *("HooksStarted", "EvaluationStarted", "EvaluationEnded", "StockWriting", "TrainingEnded"),
    ]
    assert set(re.findall(r"\b[A-Z][a-z]+[A-Z]\w+", events.__doc__)) == {kind.__name__ for kind in KINDS}


def test_subscribers_hear_in_their_order_and_all_hear_though_one_stops_the_job():
    heard = []

    def hearing(order):
        def handle(event):
            heard.append(order)
            if order is Order.GUARDS:
                raise SystemExit(143)

        return listener(handle, [events.TrainingEnded], order)

    for order in reversed(Order):
        dispatcher.add(hearing(order))
    with pytest.raises(SystemExit), EventStorage():
        pass
    assert heard == [
        Order.EDITS,
        Order.TRACKING,
        Order.REPORTS,
        Order.DIAGNOSIS,
        Order.STOPPING,
        Order.GUARDS,
        Order.RECORDING,
    ]
    assert not dispatcher.loops.training


@pytest.mark.faults("listen")
def test_a_subscribers_bug_costs_one_warning_and_its_traceback_is_kept(caplog):
    def buggy(event):
        raise ValueError("token=hunter2hunter2")

    with dispatcher.including(listener(buggy, [events.StepEnded])):
        assert plain_loop(stop=3)
    assert caplog.text.count("Tracking could not listen (ValueError") == 1 and str(fault_log()) in caplog.text
    kept = fault_log().read_text()
    assert kept.count("Traceback") == 1 and "in buggy" in kept and "hunter2" not in kept


def test_with_no_room_for_the_fault_log_the_warning_has_the_traceback(caplog, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", "file")
    with log_errors("divide"):
        assert 1 / 0
    assert "Traceback" in caplog.text and "1 / 0" in caplog.text


def test_an_error_that_is_meant_for_the_script_reaches_it():
    refusing = listener(lambda event: {}[event.by_setup], [events.ConfigChosen], may_raise=True)
    with dispatcher.including(refusing), pytest.raises(KeyError):
        default_setup(config(), None)


def test_looking_for_a_loops_model_leaves_what_the_script_has_from_locals():
    def script(rate=0.1):
        settings = locals()
        with EventStorage() as storage:
            storage.iter = 0
        return settings["rate"]

    with track():
        assert script() == 0.1
