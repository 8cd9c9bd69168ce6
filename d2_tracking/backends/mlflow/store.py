"""Chooses a run's store (its tracking URI) and experiment, and translates the store's errors for delivery.

The choice is remembered, so it also holds when `sync` runs in another directory with nothing set.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mlflow.exceptions import MlflowException
from mlflow.utils import databricks_utils

from ...journal.folder import RunFolder
from ...journal.progress import progress_path
from ...journal.redaction import redact, without_credentials
from ...util import replace_file
from ..base import DEFAULT_PROJECT, Gone, Refused, Target, Unavailable
from ..display import shortened

_SQLITE = "sqlite:///"

_DELETED = re.compile(r"run \S+ must be in (the )?'active'|Run (with id=)?\S+ not found")
_QUOTA = re.compile(r"quota|\blimit\b|maximum number", re.IGNORECASE)
_NO_ANSWER = re.compile(r"Connection refused|Connection aborted|Failed to resolve|timed out|No route to host")


def own_folder(target: Target) -> Path:
    """Return the folder in the run's journal for this backend's own files."""
    return progress_path(RunFolder(target.directory), "mlflow").parent


def remember(target: Target, **facts: object) -> None:
    """Keep the run's `uri` or `experiment` in the target's memory.

    They go in a file too, since `sync --new-run` starts with an empty memory.
    """
    if all(target.memory.get(name) == fact for name, fact in facts.items()):
        return
    target.memory.update(facts)
    location = {name: target.memory[name] for name in ("uri", "experiment") if name in target.memory}
    folder = own_folder(target)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / "location.json", json.dumps(location))


def recall(target: Target) -> None:
    """Load the file that `remember` has written, if the target has neither a run nor a store yet."""
    if not target.id and "uri" not in target.memory:
        with suppress(OSError, ValueError):
            target.memory.update(json.loads((own_folder(target) / "location.json").read_bytes()))


def candidate_uris(target: Target) -> list[str]:
    """Return the tracking URIs at which to find or create the run, best first. They may hold credentials."""
    directory = job_directory(target)
    of_job = target.extra.get("uri", "")  # What the training script's own `mlflow` was set to.
    remembered = target.memory.get("uri", "")
    of_environment = os.environ.get("MLFLOW_TRACKING_URI", "")
    # A relative URI counts from the job's directory only if it then names the job's store.
    if of_environment and not _is_same(_absolute(of_environment, directory), remembered or of_job):
        of_environment = _absolute(of_environment, Path.cwd())

    if target.id:
        choices = [remembered, of_job, of_environment]  # The last is for a server that has moved.
        if is_missing(remembered):  # The job's directory may have moved, with its store.
            choices.append(_default(directory))
    elif target.key != target.run_id:  # `sync --new-run` may be sent anywhere.
        existing = (uri for uri in (of_job, remembered) if uri and not is_missing(uri))
        choices = [of_environment or next(existing, "")]
    else:  # The second choice is for a job that was given a wrong address.
        choices = [of_job or of_environment or remembered, of_environment]

    uris = []
    for choice in filter(None, choices):
        if _is_same(_absolute(choice, directory), of_environment):
            choice = of_environment  # Only the environment has the credentials.
        uris.append(_absolute(choice, directory))
    return list(dict.fromkeys(uris)) or [_default(directory)]


def experiment(target: Target, uri: str) -> dict[str, str]:
    """Choose the experiment for a new run, and return it as `{"id": ...}` or `{"name": ...}`."""
    choices = []
    if target.project:
        choices.append({"name": target.project})
    for variables in (os.environ, target.extra):  # This process's, and then those that training had.
        # The id comes first: `mlflow.set_experiment` exports the id alone, and overrides an earlier name.
        for field in ("id", "name"):
            setting = variables.get(f"MLFLOW_EXPERIMENT_{field.upper()}")
            if setting:
                choices.append({field: setting})
    choices.append(dict(target.memory.get("experiment", {"name": DEFAULT_PROJECT})))
    # Databricks takes only a path for a name, so there a later choice can make up for an earlier one.
    return next((choice for choice in choices if is_legal(choice, uri)), choices[0])


def is_legal(experiment: dict[str, str], uri: str) -> bool:
    """Return whether a store accepts an experiment's name. Databricks wants a workspace path."""
    return not is_databricks(uri) or experiment.get("name", "/").startswith("/")


def job_directory(target: Target) -> Path:
    """Return the job's working directory if it exists on this machine, or else this process's."""
    directory = Path(target.extra.get("cwd") or ".")
    return directory.absolute() if directory.is_dir() else Path.cwd()


def public(uri: str) -> str:
    """Return a URI as it is stored, compared and shown: without credentials or a server's trailing slash."""
    if urlsplit(uri).netloc:
        return without_credentials(uri).rstrip("/")
    return without_credentials(uri)


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] == "databricks"


def is_database(uri: str) -> bool:
    return uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))


def is_missing(uri: str) -> bool:
    """Return whether a URI names a missing SQLite file. Opening it would create an empty store."""
    file = uri.removeprefix(_SQLITE).partition("?")[0]  # SQLAlchemy unquotes it from 2.1 on.
    return uri.startswith(_SQLITE) and not Path(file).exists() and not Path(unquote(file)).exists()


def run_url(uri: str, experiment_id: str, run_id: str) -> str:
    """Return the run's page. A store without a server has none, so return the command that serves it."""
    if uri.startswith(("http://", "https://")):
        # Without the query, the UI opens its pages for LLMs.
        return f"{public(uri)}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"
    if is_databricks(uri):
        host = public(databricks_utils.get_databricks_host_creds(uri).host)
        return f"{host}/ml/experiments/{experiment_id}/runs/{run_id}"
    if is_database(uri) or uri.startswith("file:"):
        return f"mlflow ui --backend-store-uri {shlex.quote(public(uri))}  # run {run_id}"
    return f"run {run_id} in {public(uri)}"


def _is_same(one: str, other: str) -> bool:
    """Return whether two URIs are given and name one store, whatever their credentials and queries."""
    if not one or not other:
        return False
    return public(one).partition("?")[0] == public(other).partition("?")[0]


def _absolute(uri: str, directory: Path) -> str:
    """Resolve a relative SQLite URI, `file:` URI or path against a directory. Any other URI is unchanged."""
    if uri.startswith(_SQLITE) and not uri.startswith(f"{_SQLITE}/"):
        folder = str(directory).replace("%", "%25").replace("?", "%3F")
        return f"{_SQLITE}{folder}/{uri.removeprefix(_SQLITE)}"
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return (directory / uri.removeprefix("file:")).as_uri()
    if not urlsplit(uri).scheme and uri != "databricks":
        return (directory / uri).as_uri()
    return uri


def _default(directory: Path) -> str:
    """Return the store that MLflow would choose by default if it ran in this directory."""
    if any(directory.glob("mlruns/[0-9]*/meta.yaml")):
        return _absolute("mlruns", directory)
    return _absolute(f"{_SQLITE}mlflow.db", directory)


@contextmanager
def translated(uri: str, refusable: bool = False, prefix: str = "") -> Iterator[None]:
    """Turn the SDK's errors within the block into `Gone`, `Refused` or `Unavailable`.

    Only a `refusable` request, one that carries records which may be at fault themselves, raises `Refused`.
    `prefix` goes before the URI in messages, to name a part of the server.
    """
    try:
        yield
    except (MlflowException, OSError) as error:  # Artifact uploads raise requests' own, which are OSErrors.
        text = " ".join(str(error).split())
        text = redact(re.sub(r"://[^/\s]*@", "://", text))  # Messages quote the URL, password included.
        status = _http_status(error)
        where = prefix + public(uri)
        if _DELETED.search(text):
            raise Gone(f"the run was deleted from {public(uri)}") from None
        if status in (401, 403):
            raise Unavailable(
                f"{where} rejected the credentials (HTTP {status}: {text[-150:]}). Check "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
            ) from None
        if refusable and status == 413:
            raise Refused("too large for the server (HTTP 413)") from None
        code = getattr(error, "error_code", "")
        # Databricks gives BAD_REQUEST for a full quota, but MLflow's own server for its database's errors.
        is_over_quota = code == "BAD_REQUEST" and _QUOTA.search(text)
        if refusable and (code == "INVALID_PARAMETER_VALUE" or is_over_quota):
            raise Refused(text) from None
        cause = _NO_ANSWER.search(text)
        if cause:
            raise Unavailable(
                f"cannot reach {where} ({cause[0].lower()}). Check the server and MLFLOW_TRACKING_URI"
            ) from None
        raise Unavailable(f"{where} failed: {shortened(text, 600)}") from None


def _http_status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    if response is not None:
        return int(response.status_code)
    quoted = re.search(r"failed with error code (\d{3})", str(error))
    if quoted:
        return int(quoted[1])
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    return None
