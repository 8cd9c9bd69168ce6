"""Which store and experiment a run belongs to, and what that store's errors mean for delivery.

The choice holds also when `sync` runs elsewhere with nothing set.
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
    return progress_path(RunFolder(target.directory), "mlflow").parent


def remember(target: Target, **facts: object) -> None:
    """In a file too, since `sync --new-run` starts with an empty memory."""
    if any(target.memory.get(name) != fact for name, fact in facts.items()):
        target.memory.update(facts)
        known = {name: target.memory[name] for name in ("uri", "experiment") if name in target.memory}
        with suppress(OSError):
            own_folder(target).mkdir(parents=True, exist_ok=True)
            replace_file(own_folder(target) / "location.json", json.dumps(known))


def recall(target: Target) -> None:
    if not target.id and "uri" not in target.memory:
        with suppress(OSError, ValueError):
            target.memory.update(json.loads((own_folder(target) / "location.json").read_bytes()))


def stores(target: Target) -> list[str]:
    """The tracking URIs to try, best first. They may hold credentials."""
    own = os.environ.get("MLFLOW_TRACKING_URI", "")
    given, used = target.extra.get("uri", ""), target.memory.get("uri", "")
    if own and not _same(_absolute(own, job_directory(target)), used or given):
        own = _absolute(own, Path.cwd())
    if target.id:
        # The environment comes last: the server may have moved. So may the job's folder, with its store.
        choices = [used, given, own, _default(job_directory(target)) if is_missing(used) else ""]
    elif target.key != target.run_id:  # `sync --new-run` may be sent anywhere.
        choices = [own or next((uri for uri in (given, used) if uri and not is_missing(uri)), "")]
    else:
        choices = [given or own or used, own]  # The job may have been given a wrong address.
    found = [_absolute(uri, job_directory(target)) for uri in choices if uri]
    # Only the environment has the credentials.
    found = [_absolute(own, job_directory(target)) if _same(uri, own) else uri for uri in found]
    return list(dict.fromkeys(found)) or [_default(job_directory(target))]


def experiment(target: Target, uri: str) -> dict[str, str]:
    """{"id": ...} or {"name": ...}"""
    choices = [{"name": target.project}] if target.project else []
    for variables in (os.environ, target.extra):  # Ours, and then those that training had.
        # `mlflow.set_experiment` exports the id alone, and overrides an earlier name.
        found = ((field, variables.get(f"MLFLOW_EXPERIMENT_{field.upper()}")) for field in ("id", "name"))
        choices += [{field: setting} for field, setting in found if setting]
    choices.append(dict(target.memory.get("experiment", {"name": DEFAULT_PROJECT})))
    # Databricks takes only a path for a name, so there a later choice can make up for an earlier one.
    return next((choice for choice in choices if is_legal(choice, uri)), choices[0])


def is_legal(experiment: dict[str, str], uri: str) -> bool:
    return not is_databricks(uri) or experiment.get("name", "/").startswith("/")


def job_directory(target: Target) -> Path:
    """Where the job ran, if that exists on this machine."""
    directory = Path(target.extra.get("cwd") or ".")
    return directory.absolute() if directory.is_dir() else Path.cwd()


def public(uri: str) -> str:
    """As it is stored, compared and shown."""
    return without_credentials(uri).rstrip("/") if urlsplit(uri).netloc else without_credentials(uri)


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] == "databricks"


def is_database(uri: str) -> bool:
    return uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))


def is_missing(uri: str) -> bool:
    """Opening a SQLite store that is not there would create an empty one."""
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


def _same(one: str, other: str) -> bool:
    return bool(one and other) and public(one).partition("?")[0] == public(other).partition("?")[0]


def _absolute(uri: str, directory: Path) -> str:
    if uri.startswith(_SQLITE) and not uri.startswith(f"{_SQLITE}/"):
        folder = str(directory).replace("%", "%25").replace("?", "%3F")
        return f"{_SQLITE}{folder}/{uri.removeprefix(_SQLITE)}"
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return (directory / uri.removeprefix("file:")).as_uri()
    if not urlsplit(uri).scheme and uri != "databricks":
        return (directory / uri).as_uri()
    return uri


def _default(directory: Path) -> str:
    """MLflow's own rule, applied to the job's directory rather than to ours."""
    has_file_store = any(directory.glob("mlruns/[0-9]*/meta.yaml"))
    return _absolute("mlruns" if has_file_store else f"{_SQLITE}mlflow.db", directory)


@contextmanager
def translated(uri: str, refusable: bool = False, store: str = "") -> Iterator[None]:
    """`refusable`: the request carries records, which may be at fault themselves."""
    try:
        yield
    except (MlflowException, OSError) as error:  # Artifact uploads raise requests' own, which are OSErrors.
        # Messages quote the URL, password included.
        text = redact(re.sub(r"://[^/\s]*@", "://", " ".join(str(error).split())))
        status, where = _status(error), store + public(uri)
        if _DELETED.search(text):
            raise Gone(f"the run was deleted from {public(uri)}") from None
        if status in (401, 403):
            raise Unavailable(
                f"{where} rejected the credentials (HTTP {status}: {text[-150:]}). Check "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
            ) from None
        code = getattr(error, "error_code", "")
        # Databricks gives a run's full quota this code, and MLflow's own server its database's errors.
        is_invalid = code == "INVALID_PARAMETER_VALUE" or (code == "BAD_REQUEST" and _QUOTA.search(text))
        if refusable and (is_invalid or status == 413):
            raise Refused("too large for the server (HTTP 413)" if status == 413 else text) from None
        if cause := _NO_ANSWER.search(text):
            raise Unavailable(
                f"cannot reach {where} ({cause[0].lower()}). Check the server and MLFLOW_TRACKING_URI"
            ) from None
        raise Unavailable(f"{where} failed: {shortened(text, 600)}") from None


def _status(error: Exception) -> int | None:
    if (response := getattr(error, "response", None)) is not None:
        return int(response.status_code)
    if quoted := re.search(r"failed with error code (\d{3})", str(error)):
        return int(quoted[1])
    return int(error.get_http_status_code()) if isinstance(error, MlflowException) else None
