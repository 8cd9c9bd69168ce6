"""Reads runs back with `wandb.Api`, in a process of its own, which keeps the SDK out of pytest's."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
import urllib.request
from pathlib import Path

from .server import API_KEY, ENTITY

# The SDK reports errors to its makers, and asks a cloud's metadata address which machine it is on.
QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
}


def private_home(directory):
    """Variables that keep the SDK away from the developer's own login and folders."""
    names = ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    return QUIET | {name: str(directory / name.lower()) for name in names}


class Reader:
    def __init__(self, directory):
        env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        env |= private_home(directory) | {"WANDB_DIR": str(directory), "WANDB_SILENT": "true"}
        env |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "TMPDIR": tempfile.gettempdir()}
        self._unanswered = 0
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            cwd=Path(__file__).parents[3],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ask(self, url, project, what, *arguments):
        with self._lock:
            pickle.dump((url, project, what, arguments), self._process.stdin)
            self._process.stdin.flush()
            self._unanswered += 1
            while self._unanswered:  # A test that timed out leaves its reply behind.
                failure, result = pickle.load(self._process.stdout)
                self._unanswered -= 1
        assert not failure, failure
        return result

    def close(self):
        self._process.communicate()


def serve():
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    import wandb

    while sys.stdin.buffer.peek(1):
        url, project, what, arguments = pickle.load(sys.stdin.buffer)
        try:
            api = wandb.Api({"base_url": url, "entity": ENTITY}, api_key=API_KEY)
            if what == "runs":
                reply = None, [run.id for run in api.runs(f"{ENTITY}/{project}")]
            else:
                reply = None, _READS[what](api.run(f"{ENTITY}/{project}/{arguments[0]}"), *arguments[1:])
        except Exception:  # noqa: BLE001 (raised again in the test)
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()


def _overview(run):
    names = ("name", "state", "tags", "group", "commit", "config", "rawconfig", "summary_metrics", "url")
    return {name: getattr(run, name) for name in names}


def _files(run, names=None):
    """`File.download` takes far longer than fetching the address that it is given."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return {file.name: opener.open(file.url).read() for file in run.files(names) if file.size}


def _artifacts(run):
    found = []
    for artifact in run.logged_artifacts():
        with tempfile.TemporaryDirectory() as folder:
            for entry in artifact.manifest.entries:
                artifact.get_entry(entry).download(folder, skip_cache=True)
            names = ("name", "type", "metadata", "aliases")
            found.append(
                {name: getattr(artifact, name) for name in names} | {"files": _contents(Path(folder))}
            )
    return found


def _contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


_READS = {
    "overview": _overview,
    "history": lambda run: list(run.scan_history(use_cache=False)),
    "log": lambda run: [line.content for line in run.console_logs()],
    "files": _files,
    "artifacts": _artifacts,
    "delete": lambda run: run.delete(),
    "stop": lambda run: run.stop(),
}
