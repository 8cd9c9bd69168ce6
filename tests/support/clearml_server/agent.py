"""Runs the real clearml-agent in this environment: it installs nothing, and keeps out of the home folder."""

import json
import sys


def execute(start, tracker, task, directory):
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
        "CLEARML_CPU_ONLY": "1",
    }
    return start.script("-m", "clearml_agent", "execute", "--id", task, env=env)
