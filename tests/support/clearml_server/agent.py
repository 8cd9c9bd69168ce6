"""Runs the real clearml-agent in this environment: it installs nothing, and keeps out of the home folder."""

import json
import subprocess
import sys


def commit_all(directory):
    """Make a folder a git repository, which is all that an agent can fetch."""
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Train"]):
        subprocess.run(["git", *identity, *command], cwd=directory, check=True, capture_output=True)


def execute(start, tracker, task, directory):
    return _start(start, tracker, directory, "execute", "--id", task)


def daemon(start, tracker, queue, directory):
    return _start(start, tracker, directory, "daemon", "--queue", queue)


def _start(start, tracker, directory, *arguments):
    home = directory / "agent"
    home.mkdir(exist_ok=True)
    settings = {
        "python_binary": sys.executable,
        "venvs_dir": str(home / "builds"),
        "venvs_cache": {"path": ""},
        "vcs_cache": {"path": str(home / "vcs")},
        "pip_download_cache": {"enabled": False, "path": str(home / "pip")},
        "bootstrap": {"use_bootstrap": False},
    }
    (home / "clearml.conf").write_text(f"agent {json.dumps(settings)}\n")
    env = tracker.env | {
        "HOME": home,
        "TMPDIR": home,
        "CLEARML_CONFIG_FILE": home / "clearml.conf",
        "CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1",
        "CLEARML_AGENT_HOST_IP": "127.0.0.1",
        "CLEARML_WORKER_ID": tracker.project,
        "CLEARML_CPU_ONLY": "1",
    }
    return start.script("-m", "clearml_agent", *arguments, env=env)
