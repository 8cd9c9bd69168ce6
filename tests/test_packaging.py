"""What `pip install` gives someone who has no checkout."""

import re
import shutil
import zipfile
from email import message_from_bytes

import pytest

import d2_tracking
from tests.support.jobs import ROOT


@pytest.mark.slow
def test_the_wheel_is_whole_and_leaves_torch_and_detectron2_alone(start, tmp_path):
    shutil.copytree(ROOT / "d2_tracking", tmp_path / "source/d2_tracking")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    start.script("-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "./source").wait()

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        metadata = message_from_bytes(wheel.read(next(name for name in names if name.endswith("METADATA"))))
    files = [*(ROOT / "d2_tracking").rglob("*.py"), *(ROOT / "d2_tracking").rglob("templates/*")]
    assert {str(path.relative_to(ROOT)) for path in files} <= names
    assert metadata["Version"] == d2_tracking.__version__
    required = " ".join(metadata.get_all("Requires-Dist"))
    assert "clearml" in required and "tensorboard" in required
    assert not any(name in required for name in ("torch", "fvcore", "detectron2"))


def test_the_command_prints_the_packages_version(start):
    assert re.fullmatch(r"\d+\.\d+\.\d+", d2_tracking.__version__)
    assert start.cli("--version").output == f"d2-tracking {d2_tracking.__version__}\n"


def test_the_public_names_are_the_documented_ones():
    writers = ["ClearMLWriter", "MLflowWriter", "TensorBoardWriter", "WandbWriter"]
    parts = [
        f"{name}Hook" for name in ("Diagnosis", "EarlyStopping", "Preemption", "ValidationLoss", "Watchdog")
    ]
    parts += ["TrackingEvaluator"]
    functions = ["compare", "init_clearml", "launch", "track"]
    functions += ["put_figure", "put_file", "put_table", "put_text"]
    assert set(d2_tracking.__all__) == {*writers, *parts, *functions, "Run"}
    assert all(callable(getattr(d2_tracking, name)) for name in d2_tracking.__all__)
