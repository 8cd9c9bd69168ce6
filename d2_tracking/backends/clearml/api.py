"""Requests that are sent once, have a time limit, and fail with the cause and the cure.

`require` checks that the installed SDK has the names that we use and that it does not promise to keep.
"""

import json
import logging
import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import Any

from ..base import Refused, Unavailable

_TESTED_SDK = "2.1.12"

Json = dict[str, Any]

TIMEOUT = (10.0, 60.0)  # Seconds to connect, and to wait for the next byte.
_API_VERSION = "2.20"
_CREDENTIALS = "Run `clearml-init`, or set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY"
# The event index fails a request with 500 both for a bad event and for its own troubles (a full disk).
_BAD_EVENT = re.compile("failed to parse|immense term")
_PRIVATE_NAMES = (
    "clearml.backend_api:load_config",
    "clearml.backend_api:Session._session_initial_timeout",
    "clearml.backend_api:Session._session_timeout",
    "clearml.backend_api:Session._write_session_timeout",
    "clearml.backend_api.session.defs:ENV_OFFLINE_MODE",
    "clearml.backend_api.session.defs:MissingConfigError",
    "clearml.backend_api.session.session:LoginError",
    "clearml.config:__path__",
)


class MissingName(Unavailable):
    """The SDK has dropped or moved a private name."""

    def __init__(self, name: str) -> None:
        version = getattr(sys.modules.get("clearml"), "__version__", "of an unknown version")
        super().__init__(
            f"clearml {version} has no {name.replace(':', '.')}, a private name that d2_tracking uses. "
            f"Upgrade d2_tracking, or run `pip install 'clearml<={_TESTED_SDK}'`"
        )


def require(*names: str) -> None:
    """Import names that are written as `module:attribute.attribute`, and raise `MissingName` for a gap."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            # An SDK that is absent, or that lacks a dependency, is another matter.
            if isinstance(error, ImportError) and not (error.name or "").startswith("clearml."):
                raise
            raise MissingName(name) from None


class Rejected(Refused):
    """The server understood the request and said no."""

    def __init__(self, subcode: int, message: str) -> None:
        super().__init__(message)
        self.subcode = subcode


class _NoRetries(logging.Logger):
    """`Session` repeats a request for ever after a TLS error, a torn reply or a 503, whatever its retry
    settings are. It logs a warning each time round, which is the only way out of that loop."""

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if "retrying" in str(msg).lower():
            raise ConnectionError(re.sub(r"(?i),? retrying\.*", "", str(msg)))


class Api:
    """Logs in to ClearML's API server, and sends it requests."""

    def __init__(self) -> None:
        self.session: Any = None
        self.config: Any = None
        self._logged_in = False

    def connect(self) -> None:
        if self._logged_in:
            return
        # Importing clearml patches argparse and takes a while, so it waits until it is needed.
        require(*_PRIVATE_NAMES)
        from clearml import config
        from clearml.backend_api import Session, load_config
        from clearml.backend_api.session.defs import ENV_OFFLINE_MODE, MissingConfigError
        from clearml.backend_api.session.session import LoginError

        class LimitedSession(Session):
            _session_initial_timeout = (5.0, 20.0)
            _session_timeout = _write_session_timeout = TIMEOUT

        if ENV_OFFLINE_MODE.get():
            raise Unavailable("CLEARML_OFFLINE_MODE is set. Unset it to deliver")
        # The SDK would read clearml.conf only once, and miss a correction made while training runs.
        self.config = self.config or load_config(config.__path__[0])
        try:
            self.session = LimitedSession(
                config=self.config, logger=_NoRetries("clearml", "ERROR"), http_retries_config={"total": 0}
            )
        except MissingConfigError:
            self.config = None
            raise Unavailable(f"ClearML is not configured. {_CREDENTIALS}") from None
        except LoginError as error:
            raise self._explain(error) from error
        self._logged_in = True

    def call(self, endpoint: str, /, **request: Any) -> Json:
        return self._send(endpoint, _encode(request), "application/json")

    def add_events(self, events: Sequence[Json]) -> None:
        # Not `send_request_batch`, which drops an event that is too large and still reports success.
        reply = self._send("events.add_batch", b"\n".join(map(_encode, events)), "application/json-lines")
        if reply["added"] != len(events):
            raise Unavailable(f"ClearML stored only part of a batch: {reply.get('errors_info')}")

    def _send(self, endpoint: str, body: bytes, content_type: str) -> Json:
        from clearml.backend_api.session.session import LoginError

        if len(body) > self.session.config.get("api.http.max_req_size"):
            raise Refused("larger than ClearML's request limit (api.http.max_req_size)")
        service, action = endpoint.split(".")
        try:
            reply = self.session.send_request(
                service, action, version=_API_VERSION, data=body, headers={"Content-Type": content_type}
            )
        except (LoginError, OSError) as error:
            raise self._explain(error) from error
        try:
            content = reply.json()
            subcode, message = content["meta"]["result_subcode"], content["meta"]["result_msg"]
        except (ValueError, LookupError, TypeError):
            if reply.status_code == 413:
                raise Refused("too large for the proxy in front of ClearML (HTTP 413)") from None
            raise Unavailable(
                f"{self.session.host} answered HTTP {reply.status_code}, and not as ClearML's API does. "
                "Check the server, and api_server in clearml.conf or CLEARML_API_HOST"
            ) from None
        if reply.ok:
            return dict(content["data"])
        if reply.status_code == 400 or _BAD_EVENT.search(message):
            raise Rejected(subcode, f"ClearML refused {endpoint}: {message}")
        cure = "Check this user's permissions" if reply.status_code in (401, 403) else "Check its log"
        raise Unavailable(f"{self.session.host} failed {endpoint} ({reply.status_code}: {message}). {cure}")

    def _explain(self, error: Exception) -> Unavailable:
        from clearml.backend_api import Session

        host = Session.get_api_server_host(self.config or self.session.config)
        if re.search(r"\(error 40[13] ", str(error)):
            self._logged_in, self.config = False, None
            return Unavailable(f"{host} rejected the credentials. {_CREDENTIALS}")
        return Unavailable(
            f"cannot reach {host} ({root_cause(error)}). "
            "Check the server, and api_server in clearml.conf or CLEARML_API_HOST"
        )


def root_cause(error: BaseException) -> str:
    """requests wraps a plain "Connection refused" in three layers of text with memory addresses."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__


def _encode(content: Json) -> bytes:
    # A lone surrogate, as from an undecodable file name, becomes "?": the server cannot store it.
    return json.dumps(content, ensure_ascii=False, allow_nan=False).encode(errors="replace")
