"""The real `wandb agent` runs the Sweep project's recipe, against the stand-in."""

import re

import pytest
import yaml

from d2_tracking import Run
from tests.scenarios.test_tools import TOOLS
from tests.support import checks, tiny
from tests.support.jobs import ROOT
from tests.support.waiting import wait_for
from tests.support.wandb_server.sweeps import Sweep


@pytest.mark.slow
def test_each_trial_is_one_run_with_its_values_and_a_stopped_one_is_no_failure(
    start, shapes, wandb_tracker, tmp_path
):
    recipe = (ROOT / "projects/Sweep/README.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", recipe, re.DOTALL)[1])
    config["program"] = str(TOOLS / "train_net.py")
    ours = [*tiny.coco_flags(shapes), "--project", "elsewhere", "--tags", "mine", "--min-delta", 100]
    config["command"][4:4] = map(str, ours)
    (tmp_path / "cells.yaml").write_text(f"_BASE_: {shapes}/tiny.yaml")
    trials = [
        {"SOLVER.BASE_LR": 0.005, "SOLVER.MAX_ITER": 1e6, "TEST.EVAL_PERIOD": 0},
        {"SOLVER": {"BASE_LR": 0.01, "MAX_ITER": 900, "STEPS": [500, 700]}, "SEED": 7},
    ]
    sweep = wandb_tracker.server.sweep = Sweep(wandb_tracker.project, config, trials)

    # With this, one exit code above 0 makes the agent give up.
    env = wandb_tracker.env | {"WANDB_AGENT_MAX_INITIAL_FAILURES": 1}
    agent = start.script("-m", "wandb", "agent", "--count", 2, sweep.path, env=env)
    wait_for(lambda: sweep.runs or agent.poll() is not None, "the first trial")
    agent.wait_for_output("iter: 19")
    sweep.to_stop.add("trial0")
    agent.wait().wait_until_gone()

    assert wandb_tracker.runs() == sweep.runs == ["trial0", "trial1"] and not wandb_tracker.runs("elsewhere")
    assert not wandb_tracker.server.unknown
    for name, rate, state in [("trial0", 0.005, "killed"), ("trial1", 0.01, "finished")]:
        overview, output = wandb_tracker.read("overview", name), tmp_path / "output" / name
        assert (overview["state"], overview["name"], overview["tags"]) == (state, f"sunny-{name}", ["mine"])
        assert (overview["config"]["SOLVER"]["BASE_LR"], overview["config"]["SOLVER"]["MOMENTUM"]) == (
            rate,
            0.9,
        )
        assert f"BASE_LR: {rate}" in (output / "config.yaml").read_text()
        checks.assert_delivered(wandb_tracker, name, Run.open(output).metrics(), ["total_loss"])
    assert Run.open(output).reason.startswith("stopped early at iteration 59")
    assert "model_best" in wandb_tracker.models("trial1")
