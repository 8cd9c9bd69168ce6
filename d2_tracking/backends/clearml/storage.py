"""Moving files to and from ClearML's file server, and the stores that the SDK has drivers for."""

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
        self._opened = self._version()

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self._version() != self._opened:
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
        session = self._api.session
        try:
            return str(session.get_files_server_host(session.config))
        except ValueError:
            raise Unavailable(
                "the file server is unknown. Set files_server in clearml.conf, or CLEARML_FILES_HOST"
            ) from None

    def server_of(self, url: str) -> str | None:
        """Return the file server, present or former, that holds a URL. The token is for no other host."""
        former = self._api.session.config.get("sdk.storage.http.legacy_fileservers", None) or []
        servers = [server.rstrip("/") for server in (self.file_server(), *former)]
        return next((server for server in servers if f"{url}/".startswith(f"{server}/")), None)

    def upload(self, file: Path, destination: str, key: str) -> str:
        """Return the file's URL."""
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
        """Bring `file` up to date from a file server, where a better model takes an earlier one's URL."""
        if not self.server_of(url):
            raise Unavailable(f"it is not on the file server, {self.file_server()}. {_ANOTHER_SERVER}")
        version = file.with_name(f"{file.name}.etag")
        headers = self._api.session.add_auth_headers({})
        if file.exists() and version.exists():
            headers["If-None-Match"] = version.read_text()
        try:
            with self._http() as http, http.get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
                if reply.status_code == 304:
                    return
                if reply.status_code != 200:
                    raise Unavailable(f"the file server answered HTTP {reply.status_code}")
                with replacing(file) as draft, draft.open("wb") as content:
                    content.writelines(reply.iter_content(_CHUNK))
                replace_file(version, reply.headers.get("ETag", ""))
        except OSError as error:
            raise Unavailable(f"the download failed ({root_cause(error)}). {_CURE}") from error

    def _http(self) -> Any:
        api.require("clearml.backend_api.utils:get_http_session_with_retry")
        from clearml.backend_api.utils import get_http_session_with_retry

        return get_http_session_with_retry(config=self._api.session.config)

    def _post(self, file: Path, destination: str, key: str) -> None:
        """`StorageManager` would log in again with 240 retries, and repeat the upload 15 times."""
        api.require("clearml.utilities.requests_toolbelt:MultipartEncoder")
        from clearml.utilities.requests_toolbelt import MultipartEncoder

        server = self.server_of(destination)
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
        if reply.status_code in (401, 403, 405) and not server:
            raise Unavailable(f"{url} answered an upload with HTTP {reply.status_code}. {_ANOTHER_SERVER}")
        if reply.status_code != 200:
            raise Unavailable(f"{url} answered an upload with HTTP {reply.status_code}. {_CURE}")


def download_by_driver(url: str) -> str:
    """Return the path of a fresh copy of a file in a bucket."""
    return _by_driver(
        f"read {url}", lambda manager: manager.get_local_copy(url, extract_archive=False, force_download=True)
    )


def _by_driver(doing: str, call: Callable[[Any], str | None]) -> str:
    """Call `StorageManager`, which only logs why it fails, and then raises something unrelated or nothing."""
    from clearml import StorageManager

    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            complaints.append(record.getMessage().strip())
        return True

    # Not a handler, which the SDK removes when it first reads its settings.
    (log := logging.getLogger("clearml.storage")).addFilter(note)
    try:
        if result := call(StorageManager):
            return str(result)
    except Exception as error:  # noqa: BLE001 (each driver has errors of its own, and this is raised again)
        complaints.append(str(error))
    finally:
        log.removeFilter(note)
    cause = next(iter(complaints), "the SDK gives no reason").rstrip(".")
    cure = "" if "pip install" in cause else ". Check the address, and its credentials in clearml.conf"
    raise Unavailable(f"cannot {doing}: {cause}{cure}")
