"""Random scripts of trainings, resumes, loads, evaluations, new labels and errors, in several directories."""

import json
import os
import random
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer, default_setup, hooks
from detectron2.utils.events import JSONWriter
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from d2_tracking import Run, track
from d2_tracking.core import routing
from d2_tracking.core.job import job
from d2_tracking.journal import records
from d2_tracking.journal.folder import runs_in
from tests.support.in_process import new_process
from tests.support.scripts import Net, evaluate, loaded, plain_loop

DIRECTORIES = ["a", "b", "a/c"]
ERRORS = {None: "completed", MemoryError: "failed", KeyboardInterrupt: "stopped"}
CHOICE = st.integers(0, 50)


@dataclass
class Owned:
    """A model or a checkpoint, with the run that trained it and the iteration."""

    thing: object
    run: tuple
    iteration: int


def config(directory, size=60):
    return CfgNode(
        {"OUTPUT_DIR": directory, "SEED": -1, "INPUT": {"MIN_SIZE_TEST": size}, "DATASETS": {"TEST": ["val"]}}
    )


def read(folder):
    """A run's status and results. No two records may give one point different values."""
    points = {}
    for record in folder.events(records.Scalars):
        for name, value in record.values.items():
            if not name.startswith(("machine/", "throughput/")) and "time" not in name:
                assert points.setdefault((name, record.iteration), value) == value
    return folder.run_status().status, points


class Script(RuleBasedStateMachine):
    """Each rule does something, and then checks that exactly the right run has changed, and how."""

    def __init__(self):
        super().__init__()
        self.home, self.block = os.getcwd(), ExitStack()
        os.chdir(tempfile.mkdtemp(dir=self.home))
        torch.manual_seed(0)
        self.models, self.checkpoints, self.runs, self.score = [], {}, {}, 0
        self.labels = 0
        self.meanings = {}  # By score, the labels and the test size of its evaluation.
        self.evaluations = []  # Of known models, each with its size and score.
        new_process()
        self.block.enter_context(track(hang_seconds=0))

    def teardown(self):
        self.block.close()
        assert not self.changes()
        directory = os.getcwd()
        os.chdir(self.home)
        shutil.rmtree(directory)

    def changes(self):
        """Returns each run that has changed, with its points before and after."""
        now = {(d, each.id): read(each) for d in DIRECTORIES for each in runs_in(Path(d, "tracking"))}
        before, self.runs = self.runs, now
        return {run: (before.get(run), state) for run, state in now.items() if before.get(run) != state}

    def evaluate_anew(self, model, cfg=None):
        """Returns a score that no other evaluation has."""
        self.score += 1
        self.meanings[self.score] = self.labels, cfg.INPUT.MIN_SIZE_TEST if cfg else 60
        return evaluate(model, self.score, cfg=cfg, labels=self.labels)["bbox"]["AP"]

    def point_of_last_score(self, points):
        (point,) = [key for key, value in points.items() if key[0].endswith("/AP") and value == self.score]
        return point

    def fit(self, directory, model, start, as_trainer, error):
        def each_step(now):
            if now.iter == start + 9:
                storage = getattr(now, "storage", now)
                storage.put_scalar("bbox/AP", self.evaluate_anew(model), smoothing_hint=False)
            if now.iter == start + 25 and error:
                raise error()

        default_setup(cfg := config(directory), None)
        with suppress(MemoryError, KeyboardInterrupt):
            if not as_trainer:
                return plain_loop(directory, model, start, start + 40, each_step)
            trainer = SimpleTrainer(model, iter(int, 1), torch.optim.SGD(model.parameters(), lr=0.001))
            saver = hooks.PeriodicCheckpointer(DetectionCheckpointer(model, directory), 20)
            writer = hooks.PeriodicWriter([JSONWriter(f"{directory}/metrics.json")], 20)
            trainer.cfg = cfg
            trainer.register_hooks([hooks.CallbackHook(after_step=each_step), saver, writer])
            trainer.train(start, start + 40)

    def note(self, run, model, start, error):
        self.models.append(Owned(model, run, start + (25 if error else 39)))
        for iteration in [start + 19, *([] if error else [start + 39])]:
            file = f"{run[0]}/model_{iteration:07d}.pth"
            self.checkpoints[file] = Owned(file, run, iteration)

    @rule(directory=st.sampled_from(DIRECTORIES), as_trainer=st.booleans(), error=st.sampled_from([*ERRORS]))
    def train(self, directory, as_trainer, error):
        self.fit(directory, model := Net(), 0, as_trainer, error)
        ((run, (before, (status, points))),) = self.changes().items()
        assert (run[0], before, status, points["bbox/AP", 9]) == (directory, None, ERRORS[error], self.score)
        self.note(run, model, 0, error)

    @rule(choice=CHOICE, as_trainer=st.booleans(), error=st.sampled_from([*ERRORS]))
    def resume(self, choice, as_trainer, error):
        if saved := self.pick(choice, self.checkpoints.values()):
            start = saved.iteration + 1
            self.fit(saved.run[0], model := loaded(saved.thing), start, as_trainer, error)
            ((run, ((_, before), (status, points))),) = self.changes().items()
            assert (run, status, self.point_of_last_score(points)[1]) == (saved.run, ERRORS[error], start + 9)
            self.evaluations = [each for each in self.evaluations if each[0].run != run]
            assert {key: value for key, value in before.items() if key[1] < start}.items() <= points.items()
            self.models = [each for each in self.models if each.run != run or each.iteration < start]
            for file, each in list(self.checkpoints.items()):  # Those of the abandoned iterations.
                if each.run == run and each.iteration >= start:
                    del self.checkpoints[file]
            self.note(run, model, start, error)

    @rule(choice=CHOICE)
    def load(self, choice):
        if saved := self.pick(choice, self.checkpoints.values()):
            self.models.append(Owned(loaded(saved.thing), saved.run, saved.iteration))

    @rule(
        choice=CHOICE,
        directory=st.sampled_from(DIRECTORIES),
        size=st.sampled_from([60, 30]),
        fails=st.booleans(),
    )
    def evaluate_a_known_model(self, choice, directory, size, fails):
        if not (owned := self.pick(choice, self.models)):
            return
        if fails:
            with pytest.raises(KeyError):
                evaluate(owned.thing, KeyError(), cfg=config(directory, size))
            return
        self.evaluate_anew(owned.thing, config(directory, size))
        ((run, ((was, before), (status, points))),) = self.changes().items()
        assert (run, status) == (owned.run, was) and before.items() <= points.items()
        name, iteration = self.point_of_last_score(points)
        assert iteration == owned.iteration
        assert name != "bbox/AP" or size == 60
        self.evaluations.append((owned, self.score))

    @rule(choice=CHOICE, directory=st.sampled_from(DIRECTORIES), rounding=st.sampled_from([0, 1e-6]))
    def evaluate_again(self, choice, directory, rounding):
        """The invariants see to it that this changes nothing."""
        if earlier := self.pick(choice, self.evaluations):
            owned, score = earlier
            labels, size = self.meanings[score]
            evaluate(owned.thing, score + rounding, cfg=config(directory, size), labels=labels)

    @rule(labels=st.integers(0, 2))
    def change_the_labels(self, labels):
        self.labels = labels

    @rule(choice=CHOICE, size=st.sampled_from([60, 30]))
    def resume_with_no_step_left(self, choice, size):
        """Its evaluation adds one result. Doing it all again adds nothing, and the run's config stays."""
        if not (saved := self.pick(choice, self.checkpoints.values())):
            return
        directory, start = saved.run[0], saved.iteration + 1

        def resume(score):
            default_setup(cfg := config(directory, size), None)
            model = loaded(saved.thing)
            trainer = SimpleTrainer(model, iter(int, 1), torch.optim.SGD(model.parameters(), lr=0.001))
            trainer.cfg = cfg
            evaluation = hooks.EvalHook(0, lambda: {"bbox": {"AP": score(model, cfg)}})
            writer = hooks.PeriodicWriter([JSONWriter(f"{directory}/metrics.json")], 20)
            trainer.register_hooks([evaluation, writer])
            trainer.train(start, start)

        resume(self.evaluate_anew)
        ((run, ((was, before), (status, points))),) = self.changes().items()
        assert (run, status) == (saved.run, was) and before.items() <= points.items()
        assert self.point_of_last_score(points)[1] == start
        resume(lambda model, cfg: evaluate(model, self.score, cfg=cfg, labels=self.labels)["bbox"]["AP"])
        assert Run.open(*run).config["INPUT.MIN_SIZE_TEST"] == 60

    @rule(directory=st.sampled_from(DIRECTORIES), fails=st.booleans())
    def evaluate_a_stranger(self, directory, fails):
        with suppress(KeyError):
            evaluate(Net(), KeyError() if fails else -1, cfg=config(directory))
        ((run, (before, (status, _))),) = self.changes().items()
        assert (run[0], before, status) == (directory, None, "failed" if fails else "completed")

    @rule(error=st.sampled_from([*ERRORS]), exits=st.booleans())
    def leave_the_block(self, error, exits):
        with suppress(MemoryError, KeyboardInterrupt), self.block:
            if error:
                raise error()
        if exits:
            new_process()
            self.models, self.evaluations = [], []
        self.block.enter_context(track(hang_seconds=0))

    @invariant()
    def nothing_else_changes(self):
        assert not self.changes()

    @invariant()
    def each_name_has_one_meaning(self):
        for _, points in self.runs.values():
            meanings = {}
            for (name, _), score in points.items():
                if name.endswith("/AP") and score in self.meanings:
                    assert meanings.setdefault(name, self.meanings[score]) == self.meanings[score]

    @invariant()
    def choosing_a_run_changes_nothing(self):
        known = job._runs.known

        def state():
            memory = known.by_folder, known.trained, known.untrained
            return [dict(each) for each in memory], [*known.just_trained], sorted(Path().rglob("*"))

        before = state()
        for directory in map(os.path.realpath, DIRECTORIES):
            routing.for_init_clearml(known, directory, True, "training")
            for owned in self.models[-1:]:
                routing.for_training(known, directory, owned.iteration + 1, owned.thing)
                routing.for_results(known, routing.provenance_of(known, owned.thing, directory), directory)
        assert state() == before

    @staticmethod
    def pick(choice, options):
        return [*options][choice % len(options)] if options else None


def test_no_result_is_replaced_or_misplaced_and_no_run_takes_anothers_error(in_process):
    run_state_machine_as_test(Script, settings=settings(max_examples=25, stateful_step_count=16))


def play(seed):
    """Returns what a long, fixed script leaves in each run."""
    script, draw = Script(), random.Random(seed)
    for _ in range(40):
        directory, choice, error, flag = map(draw.choice, (DIRECTORIES, range(50), [*ERRORS], (True, False)))
        draw.choice(
            [
                lambda d, c, e, f: script.train(d, f, e),
                lambda d, c, e, f: script.resume(c, f, e),
                lambda d, c, e, f: script.load(c),
                lambda d, c, e, f: script.evaluate_a_known_model(c, d, 30 if f else 60, False),
                lambda d, c, e, f: script.evaluate_a_stranger(d, f),
                lambda d, c, e, f: script.leave_the_block(e, f),
            ]
        )(directory, choice, error, flag)
    script.block.close()
    result = []
    for (directory, id), (status, points) in script.runs.items():
        (folder,) = [each for each in runs_in(Path(directory, "tracking")) if each.id == id]
        offered = [(each.name, each.metrics) for each in folder.events(records.Checkpoint)]
        result.append([directory, status, Run.open(directory, id).reason[:20], list(points.items()), offered])
    return result


@pytest.mark.slow
def test_the_outcome_does_not_depend_on_hash_order_or_addresses(start, tmp_path):
    (tmp_path / "play.py").write_text(
        "import json, sys, pytest\n"
        "ballast = [object() for _ in range(int(sys.argv[1]) * 1001)]\n"
        "from tests.core.test_job_properties import play\n"
        "from tests.support.in_process import make_quick\n"
        "make_quick(pytest.MonkeyPatch())\n"
        "with open(f'{sys.argv[1]}.json', 'w') as file:\n"
        "    json.dump(play(3), file)\n"
    )
    for each in [start.script("play.py", seed, env={"PYTHONHASHSEED": seed}) for seed in (1, 2)]:
        each.wait()
    first, second = (json.loads((tmp_path / f"{seed}.json").read_text()) for seed in (1, 2))
    assert len(first) > 10 and second == first
