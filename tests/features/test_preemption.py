import os
import signal
import threading

import psutil
import pytest
from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from torch.utils.data import DataLoader

from d2_tracking import PreemptionHook, WatchdogHook
from d2_tracking.core.options import Options
from d2_tracking.tracking.features import guarded
from tests.support.ranks import CountingTrainer, Numbers, assert_quiet, at, last_checkpoint
from tests.support.waiting import wait_for

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGURG)


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


def state_of_the_process():
    classes = [dict(vars(owner)) for owner in (TrainerBase, EventStorage, Checkpointer, PeriodicCheckpointer)]
    return classes, handlers(), signal.set_wakeup_fd(-1), threading.enumerate()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WatchdogHook(-1), "hang_seconds must be"),
        (lambda: WatchdogHook(on_hang="kill"), "on_hang must be"),
        (lambda: PreemptionHook(grace_seconds="25"), "grace_seconds must be"),
        (lambda: PreemptionHook("output"), "must be a Checkpointer"),
    ],
)
def test_a_wrong_argument_is_an_error_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_trainer_with_nothing_to_save_with_is_an_error():
    trainer = TrainerBase()
    trainer.register_hooks([PreemptionHook()])
    before = handlers()
    with pytest.raises(ValueError, match="nothing to save with"):
        trainer.train(0, 1)
    assert handlers() == before


def test_everything_is_undone_even_when_the_final_evaluation_raises(start):
    def check(gate):
        before = state_of_the_process()
        trainer = CountingTrainer(evaluate=lambda: 1 / 0, max_iter=5)
        trainer.register_hooks([WatchdogHook(), PreemptionHook()])
        with pytest.raises(ZeroDivisionError):
            trainer.fit()
        assert state_of_the_process() == before and "after_step" not in vars(trainer)
        with guarded(Options()):
            CountingTrainer("other", max_iter=5).fit()
        assert state_of_the_process() == before

    start.function(check).wait()


def test_a_grace_of_0_leaves_signals_alone(start):
    def check(gate):
        seen = [handlers()]
        with guarded(Options(grace_seconds=0)):
            CountingTrainer(extra=[at(1, lambda: seen.append(handlers()))], max_iter=3).fit()
        assert seen[0] == seen[1]

    start.function(check).wait()


def test_an_ignored_signal_stays_ignored_and_an_earlier_handler_runs_after_the_save(start):
    def train(gate):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, lambda *_: print("requeue from", last_checkpoint("out")["iteration"]))
        signals = [at(3, lambda: os.kill(os.getpid(), signal.SIGHUP))]
        signals += [at(6, lambda: os.kill(os.getpid(), signal.SIGUSR1))]
        with guarded(Options()):
            CountingTrainer(extra=[PreemptionHook(), *signals]).fit()

    output = start.function(train).wait(138).output
    assert output.count("requeue from 6") == output.count("Saved model_") == 1


def test_a_loader_worker_that_the_signal_reaches_after_the_save_disturbs_nothing(start):
    def train(gate):
        batches = iter(DataLoader(Numbers(), num_workers=1, multiprocessing_context="fork"))
        stop = at(3, lambda: os.kill(os.getpid(), signal.SIGTERM))
        try:
            CountingTrainer(extra=[PreemptionHook(), stop], data=batches).fit()
        finally:
            (worker,) = psutil.Process().children()
            worker.kill()
            wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE)
            signal.raise_signal(signal.SIGCHLD)

    assert_quiet(start.function(train).wait(143))


def test_a_signal_to_a_forked_child_is_not_taken_for_the_parents(start):
    def end_a_child():
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    def train(gate):
        CountingTrainer(extra=[PreemptionHook(), at(1, end_a_child)], max_iter=200).fit()

    start.function(train).wait()
