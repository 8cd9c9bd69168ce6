"""Clone and enqueue, with the real clearml-agent."""

import json
import shutil
from pathlib import Path

import pytest

from d2_tracking import Run
from tests.support.checks import assert_delivered, only_run
from tests.support.clearml_server import agent

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-t0ken-value"

LAZY_SCRIPT = """
import json, sys
from detectron2.config import LazyConfig
from detectron2.engine import default_setup, launch
from detectron2.utils import comm
from d2_tracking import init_clearml
from tests.support.ports import free_url

def main(size, config, *opts):
    cfg = LazyConfig.apply_overrides(LazyConfig.load(config), list(opts))
    init_clearml(cfg)
    cfg.train.max_iter *= 2
    default_setup(cfg, None)
    note = [cfg.train.max_iter, cfg.optimizer.lr, cfg.train.seed, cfg.train.amp.enabled]
    with open(f"{cfg.train.output_dir}/rank{comm.get_rank()}.json", "w") as file:
        json.dump(note, file)

if __name__ == "__main__":
    launch(main, int(sys.argv[1]), dist_url=free_url(), args=sys.argv[1:])
"""

LAZY_CONFIG = """
train = dict(output_dir="out", max_iter=10, seed=1, amp=dict(enabled=False))
optimizer = dict(lr=0.1)
"""


@pytest.fixture
def tracker(clearml_tracker):
    return clearml_tracker


def notes(directory):
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_an_unchanged_script_is_replayed_from_git_with_the_edits_on_every_rank(
    tracker, start, shapes, tmp_path
):
    repository, script = tmp_path / "cells", tmp_path / "cells/tools/train.py"
    script.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("clearml_train.py"), script)
    agent.commit_all(repository)
    script.write_text(script.read_text().replace('"plain"', '"uncommitted"'))

    # Written for two ranks and run on one, so the task shows a rate of 0.01 and 8 iterations.
    opts = ["SOLVER.REFERENCE_WORLD_SIZE", 2, "SOLVER.MAX_ITER", 4, "MINE.TOKEN", SECRET]
    command = ["-m", "d2_tracking", "run", "--to", "clearml", "--project", tracker.project, "tools/train.py"]
    start.warm(*command, "--data", shapes, *opts, env=tracker.env, cwd=repository).wait()
    assert not json.loads((repository / "output/rank0.json").read_text())["sdk"]
    original = only_run(tracker)
    assert tracker.parameters(original)["SOLVER.BASE_LR"] == "0.01"
    assert SECRET.encode() not in tracker.everything(original)

    out = tmp_path / "second"
    edits = {"SOLVER.BASE_LR": "3e-3", "SOLVER.NESTEROV": "true", "OUTPUT_DIR": str(out)}
    clone = tracker.clone(original, edits, arguments="SOLVER.MOMENTUM 0.5")
    entry_point = tracker.task(clone)["script"]["entry_point"].replace(" --data", " --num-gpus 2 --data")
    tracker.call("tasks.edit", task=clone, script={"entry_point": entry_point})
    job = agent.execute(start, tracker, clone, tmp_path).wait()

    first, second = notes(out)
    assert first == second
    solver, mine = first["SOLVER"], first["MINE"]
    assert (solver["BASE_LR"], solver["MAX_ITER"], solver["IMS_PER_BATCH"]) == (0.006, 4, 2)
    assert (solver["NESTEROV"], solver["MOMENTUM"], first["frozen"]) == (True, 0.5, True)
    assert (mine["TOKEN"], mine["NOTE"]) == ("", "uncommitted")
    assert mine["FOLDER"].startswith(str(tmp_path / "agent"))
    assert tracker.runs() == [original, clone]
    assert tracker.status(clone)[0] == "completed"
    assert_delivered(tracker, clone, Run.open(out).metrics(), ["total_loss", "lr"])
    assert tracker.parameters(clone)["SOLVER.MOMENTUM"] == "0.5"
    assert tracker.log(clone).count("Starting training from iteration 0") == 1
    assert "not applied" not in job.output + tracker.log(clone)


def test_a_script_outside_git_with_init_clearml_and_a_lazy_config(tracker, start, tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY_SCRIPT)
    (config := tmp_path / "config.py").write_text(LAZY_CONFIG)
    command = ["-m", "d2_tracking", "run", "--to", "clearml", "--project", tracker.project, "lazy.py"]
    start.warm(*command, 1, config, "train.seed=5", env=tracker.env).wait()
    (tmp_path / "lazy.py").unlink()

    out = tmp_path / "second"
    edits = {"train.max_iter": "30", "train.amp.enabled": "True", "train.output_dir": str(out)}
    clone = tracker.clone(only_run(tracker), edits, arguments="optimizer.lr=0.5")
    entry_point = tracker.task(clone)["script"]["entry_point"].replace("lazy.py 1", "lazy.py 2")
    tracker.call("tasks.edit", task=clone, script={"entry_point": entry_point})
    agent.execute(start, tracker, clone, tmp_path).wait()
    assert notes(out) == [[60, 0.5, 5, True]] * 2
    assert len(tracker.runs()) == 2
    assert tracker.status(clone)[0] == "completed"
