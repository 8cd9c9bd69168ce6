"""The same faults for d2_tracking and for what people use without it."""

import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support import tiny

from . import report, trials
from .lab import Lab
from .victims import Plan
from .writers import LABELS, SERVED

# What happens, the fault's name in `trials` and `victims`, and the tracker.
_WAITING = [
    ("Server down at the start", "down", "mlflow"),
    ("Server gone halfway", "killed", "mlflow"),
    ("Server frozen", "frozen", "mlflow"),
]
_ONE_RANK = [
    ("`wandb-core` killed", "wandb-core", "wandb"),
    *(("Trainer SIGKILLed", "SIGKILL", tracker) for tracker in SERVED),
    *(("Model raises", "raises", tracker) for tracker in SERVED),
    ("Disk full for three writes", "disk", "tensorboard"),
    ("A class name with brackets", "brackets", "mlflow"),
    ("A writer after `TensorboardXWriter`", "images", "mlflow"),
]
_TWO_RANKS = [
    ("A collective on rank 0 only", "collective", "mlflow"),
    ("Port taken", "port", "mlflow"),
    ("SIGHUP to the group", "SIGHUP", "mlflow"),
    ("SIGTERM to the group", "SIGTERM", "mlflow"),
    ("SIGTERM to a launcher started with `&`", "orphans", "mlflow"),
]
_SHORT = ["SOLVER.MAX_ITER", "10", "TEST.EVAL_PERIOD", "0"]
_TTA = ["TEST.AUG.ENABLED", "True", "TEST.AUG.MIN_SIZES", "(60,)", "TEST.AUG.FLIP", "False"]
_TOOLS = [
    ("`--eval-only`", "bbox/AP", "train_net.py", ["--eval-only"], []),
    ("Test-time augmentation", "bbox_TTA/AP", "train_net.py", [], _SHORT + _TTA),
    ("The plain loop's AP", "bbox/AP", "plain_train_net.py", [], _SHORT),
]
_HEAD = ("Fault", "Writer", "Training", "Longest stall", "Last step to exit", "Points", "Status left", "Also")


def measure(lab: Lab) -> list[str]:
    data = tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))
    rows: list[tuple[str, str, Future[report.Row]]] = []
    pools = waiting, single, double = [ThreadPoolExecutor(size) for size in (2 * len(_WAITING), 3, 2)]

    def add(pool: ThreadPoolExecutor, what: str, who: str, trial: Callable[[], report.Row]) -> None:
        rows.append((what, who, pool.submit(trial)))

    try:
        for pool, faults in ((waiting, _WAITING), (single, _ONE_RANK), (double, _TWO_RANKS)):
            for what, fault, tracker in faults:
                label, is_stock = LABELS[tracker], tracker not in SERVED
                peer = partial(trials.run, lab, Plan(False, "stock" if is_stock else tracker, fault))
                add(pool, what, "Stock writers" if is_stock else f"Direct {label}", peer)
                add(pool, "", f"d2_tracking, {label}", partial(trials.run, lab, Plan(True, tracker, fault)))
        for what, *command in _TOOLS:
            add(single, what, "Stock writers", partial(trials.run_tool, lab, False, data, *command))
            add(single, "", "`d2-tracking run`", partial(trials.run_tool, lab, True, data, *command))
        return [report.table(_HEAD, [(what, who, *_cells(outcome)) for what, who, outcome in rows])]
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _cells(outcome: Future[report.Row]) -> report.Row:
    """One trial that goes wrong does not cost the others' rows."""
    if error := outcome.exception():
        traceback.print_exception(error)
        return "**not measured**", "", "", "", "", type(error).__name__
    return outcome.result()
