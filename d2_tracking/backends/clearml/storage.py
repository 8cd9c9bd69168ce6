"""Moves files to and from ClearML's file server, and the stores that the SDK has drivers for, such as S3."""

import io
import logging
import mimetypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...util import replace_file, replacing
from ..base import Refused, Unavailable
from . import api
from .api import TIMEOUT, Api, root_cause

_CURE = "Check the file server, and files_server in clearml.conf or CLEARML_FILES_HOST"
_ANOTHER_SERVER = "List other ClearML file servers under sdk.storage.http.legacy_fileservers in clearml.conf"
_CHUNK = 1 << 20


class _UnchangedFile(io.FileIO):
    """A file whose reads raise once it has been written to, so that no mix of two saves is sent."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._version_at_open = self._version()

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self._version() != self._version_at_open:
            raise Refused("checkpoint rewritten during its upload")
        return data

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns


class Storage:
    """Uploads and downloads files, and gives ClearML's token to its own file servers alone."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def file_server(self) -> str:
        """Return the file server's URL. Raise `Unavailable` if none is configured."""
        session = self._api.session
        try:
            return str(session.get_files_server_host(session.config))
        except ValueError:
            raise Unavailable(
                "the file server is unknown. Set files_server in clearml.conf, or CLEARML_FILES_HOST"
            ) from None

    def _server_of(self, url: str) -> str | None:
        """Return the present or former file server that holds a URL, or None if the URL is another host's."""
        former = self._api.session.config.get("sdk.storage.http.legacy_fileservers", None) or []
        servers = [server.rstrip("/") for server in (self.file_server(), *former)]
        return next((server for server in servers if f"{url}/".startswith(f"{server}/")), None)

    def upload(self, file: Path, destination: str, key: str) -> str:
        """Upload a file to `destination/key`, and return its URL. The destination is a URL or a folder."""
        destination = destination.rstrip("/")
        if destination.startswith(("http://", "https://")):
            self._post(file, destination, key)
            return f"{destination}/{key}"
        if "://" not in destination:
            destination = f"file://{Path(destination).expanduser().absolute()}"  # The SDK does not unquote.
        return _by_driver(
            f"write to {destination}",
            lambda manager: manager.upload_file(str(file), f"{destination}/{key}", retries=1),
        )

    def download(self, url: str, file: Path) -> None:
        """Download a URL on a file server to `file`, unless its ETag shows that the file is up to date.

        An earlier download may be stale, since a new `model_best` keeps the URL of the one that it replaces.
        """
        if not self._server_of(url):
            raise Unavailable(f"it is not on the file server, {self.file_server()}. {_ANOTHER_SERVER}")
        etag_file = file.with_name(f"{file.name}.etag")
        headers = self._api.session.add_auth_headers({})
        if file.exists() and etag_file.exists():
            headers["If-None-Match"] = etag_file.read_text()
        try:
            with self._http() as http, http.get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
                if reply.status_code == 304:
                    return
                if reply.status_code != 200:
                    raise Unavailable(f"the file server answered HTTP {reply.status_code}")
                with replacing(file) as draft, draft.open("wb") as content:
                    content.writelines(reply.iter_content(_CHUNK))
                replace_file(etag_file, reply.headers.get("ETag", ""))
        except OSError as error:
            raise Unavailable(f"the download failed ({root_cause(error)}). {_CURE}") from error

    def _http(self) -> Any:
        """Return a `requests` session that the SDK has set up from clearml.conf."""
        api.require("clearml.backend_api.utils:get_http_session_with_retry")
        from clearml.backend_api.utils import get_http_session_with_retry

        return get_http_session_with_retry(config=self._api.session.config)

    def _post(self, file: Path, destination: str, key: str) -> None:
        """Upload a file over HTTP, in one request.

        The SDK's `StorageManager` would log in again with 240 retries, and repeat the upload 15 times.
        """
        api.require("clearml.utilities.requests_toolbelt:MultipartEncoder")
        from clearml.utilities.requests_toolbelt import MultipartEncoder

        server = self._server_of(destination)
        url = server or destination  # ClearML's file server takes uploads at its root only.
        path = f"{destination}/{key}"[len(url) :]
        headers = self._api.session.add_auth_headers({}) if server else {}
        with self._http() as http, _UnchangedFile(file) as content:
            body = MultipartEncoder({path: (path, content, mimetypes.guess_type(key)[0])})
            try:
                reply = http.post(
                    url, data=body, headers=headers | {"Content-Type": body.content_type}, timeout=TIMEOUT
                )
            except OSError as error:
                raise Unavailable(f"cannot reach {url} ({root_cause(error)}). {_CURE}") from error
        if reply.status_code == 413:
            raise Refused(f"too large for {url} (HTTP 413)")
        if reply.status_code != 200:
            may_want_token = reply.status_code in (401, 403, 405) and not server
            cure = _ANOTHER_SERVER if may_want_token else _CURE
            raise Unavailable(f"{url} answered an upload with HTTP {reply.status_code}. {cure}")


def download_by_driver(url: str) -> str:
    """Download a file from a bucket, even if the SDK has cached it, and return the local path."""
    return _by_driver(
        f"read {url}", lambda manager: manager.get_local_copy(url, extract_archive=False, force_download=True)
    )


def _by_driver(action: str, call: Callable[[Any], str | None]) -> str:
    """Return the result of `call(StorageManager)`, or raise `Unavailable` with "cannot `action`" and why.

    `StorageManager` only logs why it fails, and then raises something unrelated or nothing. So the cause is
    taken from its log.
    """
    from clearml import StorageManager

    errors: list[str] = []

    def note_error(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage().strip())
        return True

    # A filter and not a handler, since the SDK removes handlers when it first reads its settings.
    log = logging.getLogger("clearml.storage")
    log.addFilter(note_error)
    try:
        result = call(StorageManager)
        if result:
            return str(result)
    except Exception as error:  # noqa: BLE001 (each driver has errors of its own, and this is raised again)
        errors.append(str(error))
    finally:
        log.removeFilter(note_error)
    cause = next(iter(errors), "the SDK gives no reason").rstrip(".")
    if "pip install" in cause:  # A driver is missing, and the SDK has named the cure.
        raise Unavailable(f"cannot {action}: {cause}")
    raise Unavailable(f"cannot {action}: {cause}. Check the address, and its credentials in clearml.conf")
