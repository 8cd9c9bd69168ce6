"""A client for ClearML's API server.

Each request is sent once, has a time limit, and fails with a message that gives the cause and the cure. That
takes some of the SDK's private names, so `require` checks that the installed SDK still has them.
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
_CREDENTIALS_CURE = "Run `clearml-init`, or set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY"
_ADDRESS_CURE = "Check the server, and api_server in clearml.conf or CLEARML_API_HOST"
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
    """Raise `MissingName` unless the SDK has these names, each written as `module:attribute.attribute`."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            # If the whole SDK or one of its dependencies is missing, the original error says so.
            if isinstance(error, ImportError) and not (error.name or "").startswith("clearml."):
                raise
            raise MissingName(name) from None


class Rejected(Refused):
    """The server has refused a request as invalid. `subcode` is ClearML's number for the cause."""

    def __init__(self, subcode: int, message: str) -> None:
        super().__init__(message)
        self.subcode = subcode


class _NoRetries(logging.Logger):
    """A logger that raises when `Session` announces a retry.

    `Session` repeats a request for ever after a TLS error, a torn reply or a 503, whatever its retry settings
    are. It logs a warning each time round, which is the only way out of that loop.
    """

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if "retrying" in str(msg).lower():
            raise ConnectionError(re.sub(r"(?i),? retrying\.*", "", str(msg)))


class Api:
    """Logs in to ClearML's API server, and sends it requests."""

    def __init__(self) -> None:
        self.session: Any = None
        self._config: Any = None  # The parsed clearml.conf. None makes `connect` read the file again.
        self._logged_in = False

    def connect(self) -> None:
        """Log in, unless that is done. Raise `Unavailable` if it fails."""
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
            _session_timeout = TIMEOUT
            _write_session_timeout = TIMEOUT

        if ENV_OFFLINE_MODE.get():
            raise Unavailable("CLEARML_OFFLINE_MODE is set. Unset it to deliver")
        # The SDK would read clearml.conf only once, and miss a correction made while training runs.
        self._config = self._config or load_config(config.__path__[0])
        try:
            self.session = LimitedSession(
                config=self._config, logger=_NoRetries("clearml", "ERROR"), http_retries_config={"total": 0}
            )
        except MissingConfigError:
            self._config = None
            raise Unavailable(f"ClearML is not configured. {_CREDENTIALS_CURE}") from None
        except LoginError as error:
            raise self._explain(error) from error
        self._logged_in = True

    def call(self, endpoint: str, /, **request: Any) -> Json:
        """Send a request to an endpoint such as `tasks.get_all`, and return the reply's data."""
        return self._send(endpoint, _encode(request), "application/json")

    def add_events(self, events: Sequence[Json]) -> None:
        """Send events in one request. Raise unless the server has stored them all."""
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
        return self._data_of(reply, endpoint)

    def _data_of(self, reply: Any, endpoint: str) -> Json:
        """Return the data of a successful reply. For any other, raise `Refused` or `Unavailable`."""
        try:
            content = reply.json()
            subcode = content["meta"]["result_subcode"]
            message = content["meta"]["result_msg"]
        except (ValueError, LookupError, TypeError):
            if reply.status_code == 413:
                raise Refused("too large for the proxy in front of ClearML (HTTP 413)") from None
            raise Unavailable(
                f"{self.session.host} answered HTTP {reply.status_code}, and not as ClearML's API does. "
                f"{_ADDRESS_CURE}"
            ) from None
        if reply.ok:
            return dict(content["data"])
        if reply.status_code == 400 or _BAD_EVENT.search(message):
            raise Rejected(subcode, f"ClearML refused {endpoint}: {message}")
        cure = "Check this user's permissions" if reply.status_code in (401, 403) else "Check its log"
        raise Unavailable(f"{self.session.host} failed {endpoint} ({reply.status_code}: {message}). {cure}")

    def _explain(self, error: Exception) -> Unavailable:
        """Return the error to raise for a failed login or connection. Rejected credentials are forgotten."""
        from clearml.backend_api import Session

        host = Session.get_api_server_host(self._config or self.session.config)
        if re.search(r"\(error 40[13] ", str(error)):
            self._logged_in = False
            self._config = None
            return Unavailable(f"{host} rejected the credentials. {_CREDENTIALS_CURE}")
        return Unavailable(f"cannot reach {host} ({root_cause(error)}). {_ADDRESS_CURE}")


def root_cause(error: BaseException) -> str:
    """Return the message of the innermost exception in a chain.

    requests wraps a plain "Connection refused" in three layers of text with memory addresses.
    """
    inner = error.__cause__ or error.__context__
    if inner:
        return root_cause(inner)
    return str(error) or type(error).__name__


def _encode(content: Json) -> bytes:
    # A lone surrogate, as from an undecodable file name, becomes "?": the server cannot store it.
    return json.dumps(content, ensure_ascii=False, allow_nan=False).encode(errors="replace")
