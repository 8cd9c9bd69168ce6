"""Lets the URL of a model that is registered in ClearML be a config's initial weights."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import HTTPURLHandler, file_lock, get_cache_dir

from ..backends.base import Unavailable
from ..backends.clearml import api, storage
from ..util import digest
from . import clearml_sdk, configs
from .configs import Config

# We and the SDK both store a model under the id of its task.
_MODEL_URL = re.compile(r"(https?|s3|gs|azure|file)://.*[./][0-9a-f]{32}/models/[^/]+")


def allow_weights_of(cfg: Config | None) -> None:
    """Have detectron2 fetch these weights with ClearML's credentials, if they are a ClearML model."""
    url = configs.weights(cfg)
    if _MODEL_URL.fullmatch(url) and _is_left_to_us(url):
        PathManager.register_handler(_ModelHandler(url))


def _is_left_to_us(url: str) -> bool:
    """Return whether no handler but the stock one claims the URL. The script's own has its credentials."""
    handlers = [handler for prefix, handler in PathManager._path_handlers.items() if url.startswith(prefix)]
    return all(type(handler) is HTTPURLHandler for handler in handlers)


class _ModelHandler(HTTPURLHandler):
    """Downloads one model's URL with ClearML's credentials, when `PathManager` is asked for it."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._copy = ""  # The path of the download.

    def _get_supported_prefixes(self) -> list[str]:
        return [self._url]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        plain = partial(super()._get_local_path, path, force, **kwargs)
        if path != self._url:
            return str(plain())
        if force or not os.path.exists(self._copy):
            try:
                with clearml_sdk.side_effects_undone():
                    self._copy = _fetch(path)
            except Unavailable as error:
                with suppress(OSError):
                    if path.startswith("http"):
                        return str(plain())  # Some file servers ask for no credentials.
                raise OSError(f"Cannot load the ClearML model {path}: {error}.") from None
        return self._copy


def _fetch(url: str) -> str:
    """Download a model into iopath's cache, unless an up-to-date copy is there. Return the local path."""
    if url.startswith("file://"):
        return url.removeprefix("file://")
    folder = Path(get_cache_dir(), "clearml", digest(url))
    file = folder / os.path.basename(unquote(url))
    folder.mkdir(0o700, parents=True, exist_ok=True)  # The model is for those who have the credentials.
    with file_lock(str(file)):  # Every rank comes here at once.
        if not url.startswith("http"):
            return storage.download_by_driver(url)
        connection = api.Api()
        connection.connect()
        storage.Storage(connection).download(url, file)
    return str(file)
