"""The manual's examples run as they are printed, page by page, with a shorter training."""

import os
import re
import shutil
import sys

import optuna
import pytest

from d2_tracking import Run
from tests.support import scripts
from tests.support.jobs import ROOT
from tests.support.ports import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# These wait for a person, or need SLURM: see the last test here, and `test_slurm.py`.
LEFT_OUT = re.compile(r"^(clearml-init|tensorboard|srun)\b", re.M)
# These show a failure.
FAILS = re.compile(r"NUM_CLASSES \d|# fails")

# By page: the trackers that it needs a server for, and the status of each run that it leaves.
PAGES = {
    "walkthrough": ([], {"first": "completed"}),
    "usage": ([], dict.fromkeys(["baseline", "block", "writer", "notes"], "completed")),
    "notebooks": ([], {"notebook": "completed"}),
    "clearml": (["clearml"], {"baseline": "completed", "native": "completed"}),
    "trackers": (["wandb"], dict.fromkeys(["baseline", "wandb", "mlflow"], "completed")),
    "clusters": ([], {"machines": "completed", "torchrun": "completed"}),
    "recording": ([], {"baseline": "completed"}),
    "resuming": (["clearml"], {"resumed": "completed"}),
    "checks": ([], {"mistaken": "failed"}),
    "diagnosis": ([], {"broken": "failed"}),
    "evaluation": ([], {"baseline": "completed"}),
    "comparing": ([], {f"lr{rate}-seed{seed}": "completed" for rate in (0.02, 0.002) for seed in (1, 2)}),
    "stopping": ([], dict.fromkeys(["patient", "trial0", "trial1"], "completed")),
    "coco": ([], {"export": "completed"}),
    "importing": ([], {"untracked": "completed", "live": "completed"}),
}


@pytest.fixture
def folder(tmp_path):
    """A copy of the folder in which the examples run, with a tenth of the iterations."""
    ignored = shutil.ignore_patterns("output", "datasets")
    copy = shutil.copytree(ROOT / "projects/Quickstart", tmp_path / "Quickstart", ignore=ignored)
    config = copy / "shapes.yaml"
    text = config.read_text().replace("MAX_ITER: 200", "MAX_ITER: 20").replace("PERIOD: 50", "PERIOD: 10")
    config.write_text(text)
    base = copy / "config.yaml"
    base.write_text(base.read_text().replace("WARMUP_ITERS: 30", "WARMUP_ITERS: 3"))
    return copy


def examples(page):
    """The language and the text of each block that can run unattended."""
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    text = text.replace("cd projects/Quickstart", "").replace("29500", str(free_port()))
    blocks = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", text)
    return [(language, code) for language, code in blocks if not LEFT_OUT.search(code)]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run_in_order(start, folder, request, page):
    trackers, expected = PAGES[page]
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "PET_MASTER_PORT": free_port()}
    for tracker in trackers:
        env |= request.getfixturevalue(f"{tracker}_tracker").env

    for language, code in examples(page):
        if language == "sh":
            job = start.script("-ec", code, python="sh", cwd=folder, env=env)
        elif page == "notebooks":  # As in a kernel, `__main__` has no file that a rank could import.
            job = start.script("-c", code, cwd=folder, env=env)
        else:
            (folder / "example.py").write_text(code)
            job = start.warm("example.py", cwd=folder, env=env)
        job.wait(1 if FAILS.search(code) else 0)

    runs = Run.find(folder / "output")
    assert sorted((run.name, run.status) for run in runs) == sorted(expected.items())


def test_the_optuna_example_outlives_a_trial_that_detects_nothing(start, folder):
    config = folder / "shapes.yaml"
    config.write_text(config.read_text().replace("ROI_HEADS:", "ROI_HEADS:\n    SCORE_THRESH_TEST: 1.0"))
    (code,) = (code for _, code in examples("stopping") if "import optuna" in code)
    (folder / "example.py").write_text(code)

    start.warm("example.py", cwd=folder).wait()

    study = optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db")
    assert [trial.value for trial in study.trials] == [0, 0]


@pytest.mark.parametrize("line", [0, 1], ids=["a task for each GPU", "a task for each node"])
def test_the_srun_lines_train_on_four_ranks(slurm, folder, line):
    commands = re.findall(r"(?m)^srun --nodes .*", (ROOT / "docs/clusters.md").read_text(encoding="utf-8"))

    slurm.run("sh", "-c", commands[line], cwd=folder)

    (run,) = Run.find(folder / "output")
    assert run.status == "completed"
    assert scripts.environment(folder / "output/baseline")["ranks"] == "4"
