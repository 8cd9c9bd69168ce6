"""Build the environment in .conda/, or do nothing if it is up to date. Needs Python 3.8 and nothing else."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PREFIX = ROOT / ".conda"
SPECIFICATION = ROOT / "environment.yml"
# Each is written when its step has succeeded, so an interrupted build is never taken for a finished one.
CONDA_STAMP = PREFIX / "conda.stamp"
PIP_STAMP = PREFIX / "pip.stamp"
# For the tests. Both ask for opencv-python, which would overwrite the headless build and needs libGL.
WITHOUT_DEPENDENCIES = ["lvis", "tidecv"]


def conda_inputs():
    # An environment has its own path built in, so a moved checkout needs a new one.
    return digest(f"{PREFIX}\n{SPECIFICATION.read_text(encoding='utf-8')}")


def pip_inputs():
    """Our version, and all of pyproject.toml but the tools' settings."""
    package = (ROOT / "d2_tracking" / "__init__.py").read_text(encoding="utf-8")
    version = re.findall(r"^__version__ = .*", package, re.M)
    tables = (ROOT / "pyproject.toml").read_text(encoding="utf-8").split("\n[")
    kept = [table for table in tables if not table.lstrip("[").startswith("tool.")]
    return digest("\n".join(version + kept + WITHOUT_DEPENDENCIES))


def digest(text):
    """Of the content, since git changes files' times freely."""
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def run(*command, **variables):
    print("+", *command, flush=True)
    # Packages that Python finds elsewhere would pass for installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), check=True, env={**environment, **variables})


def create(prefix, specification):
    if prefix.is_symlink():
        sys.exit(f"{prefix} links to an environment that was not built for this checkout. Remove the link.")
    if prefix.exists():
        shutil.rmtree(prefix)
    if shutil.which("micromamba"):
        run("micromamba", "create", "--yes", "--prefix", prefix, "--file", specification)
    elif tool := shutil.which("mamba") or shutil.which("conda"):
        # Versions disagree on whether `env create` takes --yes.
        arguments = ("env", "create", "--prefix", prefix, "--file", specification)
        run(tool, *arguments, CONDA_ALWAYS_YES="true", MAMBA_ALWAYS_YES="true")
    else:
        create_with_rattler(prefix, specification)


def create_with_rattler(prefix, specification):
    with tempfile.TemporaryDirectory() as scratch:
        python = sys.executable
        if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
            python = f"{scratch}/venv/bin/python"
            if subprocess.run([sys.executable, "-m", "venv", f"{scratch}/venv"]).returncode:
                sys.exit("Found neither micromamba, mamba, conda nor pip. Install one of them.")
        run(python, "-m", "pip", "install", "--quiet", "--target", f"{scratch}/lib", "py-rattler", "pyyaml")
        run(python, ROOT / "tools" / "rattler_create.py", specification, prefix, PYTHONPATH=f"{scratch}/lib")


def install():
    pip = (PREFIX / "bin" / "python", "-s", "-m", "pip", "install", "--quiet")
    run(*pip, "--editable", f"{ROOT}[dev,mlflow,wandb]")
    run(*pip, "--no-deps", *WITHOUT_DEPENDENCIES)


def main():
    with SPECIFICATION.open() as lock:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)  # A second `make` waits for the first one's build.
        for stamp, inputs, step in (
            (CONDA_STAMP, conda_inputs(), lambda: create(PREFIX, SPECIFICATION)),
            (PIP_STAMP, pip_inputs(), install),
        ):
            if not stamp.exists() or stamp.read_text() != inputs:
                if not PREFIX.is_symlink():
                    stamp.unlink(missing_ok=True)
                    PIP_STAMP.unlink(missing_ok=True)
                step()
                stamp.write_text(inputs)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("Building .conda/ failed; the cause is above. Once it is fixed, run make again.")
