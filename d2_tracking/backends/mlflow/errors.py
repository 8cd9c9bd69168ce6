"""The SDK's exceptions, turned into what the delivery loop acts on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow.exceptions import MlflowException

from ...journal.redaction import redact
from ..base import Gone, Refused, Unavailable
from ..display import shortened
from .location import public

_DELETED = re.compile(r"run \S+ must be in (the )?'active'|Run (with id=)?\S+ not found")
_QUOTA = re.compile(r"quota|\blimit\b|maximum number", re.IGNORECASE)
_NO_ANSWER = re.compile(r"Connection refused|Connection aborted|Failed to resolve|timed out|No route to host")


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
