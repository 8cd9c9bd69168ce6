import os
import random
from pathlib import Path
from urllib.parse import urlsplit


def isolate():
    """No test or benchmark may read the developer's own accounts, and no SDK may call home."""
    real_servers = [
        urlsplit(value).hostname for name, value in os.environ.items() if name.startswith("TEST_CLEARML_")
    ]
    for name in list(os.environ):
        if (
            name.startswith(
                ("CLEARML_", "TRAINS_", "MLFLOW_", "WANDB_", "D2_TRACKING_", "SLURM_", "SUBMITIT_")
            )
            or name == "RANK"
        ):
            del os.environ[name]
    nowhere = "http://127.0.0.1:9"
    direct = ",".join(["127.0.0.1", "localhost", *filter(None, real_servers)])
    for name, value in {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": direct}.items():
        os.environ[name] = os.environ[name.upper()] = value  # ClearML's update check has no switch.
    os.environ.update(
        DO_NOT_TRACK="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=nowhere,
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere,
        CLEARML_API_HOST=nowhere,
        CLEARML_WEB_HOST=nowhere,
        CLEARML_FILES_HOST=nowhere,
        CLEARML_AGENT_HOST_IP="127.0.0.1",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(
            filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parents[2])])
        ),
    )


def seed(value):
    """Seed Python, NumPy and torch, so that a training is the same on every run of its test.

    A config's SEED takes effect only in `default_setup`, which many tests leave out. About one unseeded tiny
    model in a hundred detects nothing after ten steps, and its AP is NaN. detectron2's `seed_all_rng` would
    also fix PYTHONHASHSEED in child processes, which hides faults that depend on a set's order.
    """
    import numpy as np
    import torch

    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
