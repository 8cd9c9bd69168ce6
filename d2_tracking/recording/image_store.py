"""Encoding images into the run's media folder, within the limits."""

import io
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import PIL.Image

from ..journal.appender import Appender
from ..journal.records import Box, Image, Overlay
from . import limits

# Now, not on the encoder's thread: a loader worker forked during that import would wait for it for ever.
PIL.Image.preinit()


@dataclass(frozen=True)
class Picture:
    image: PIL.Image.Image
    # For trackers that draw boxes themselves: the image with nothing on it, and the boxes by layer.
    undrawn: PIL.Image.Image | None = None
    layers: dict[str, list[Box]] | None = None


class ImageStore:
    """For one thread at a time."""

    def __init__(self, appender: Appender, drop: Callable[[str, int], None]) -> None:
        self._appender = appender
        self._drop = drop
        self._directory = appender.folder.path / "media"
        self._prefix = os.urandom(4).hex()  # Several processes may record into one run.
        self._numbers = count()
        self._bytes: int | None = None

    def add(self, name: str, iteration: int, time: float, picture: Picture) -> None:
        try:
            if self._bytes is None:
                self._directory.mkdir(parents=True, exist_ok=True)
                self._bytes = sum(file.stat().st_size for file in self._directory.iterdir())
            if self._bytes >= limits.MEDIA_BYTES:
                return self._drop(f"images beyond {limits.MEDIA_BYTES >> 30} GiB on disk", 1)
            drawn, undrawn = _encoded(picture.image), _encoded(picture.undrawn) if picture.undrawn else b""
            disk = shutil.disk_usage(self._directory)  # Some mounts of object stores report no size.
            if disk.total and self._bytes + len(drawn) + len(undrawn) > limits.MEDIA_SHARE * disk.free:
                return self._drop(f"images beyond {limits.MEDIA_SHARE:.0%} of the disk's free room", 1)
            path = self._save(drawn)
            overlay = Overlay(path=self._save(undrawn), layers=picture.layers or {}) if undrawn else None
        except OSError as error:
            return self._drop(f"images that the disk refused: {error.strerror or error}", 1)
        width, height = picture.image.size
        self._appender.append(
            Image(
                time=time,
                iteration=iteration,
                name=name,
                path=path,
                width=width,
                height=height,
                overlay=overlay,
            )
        )

    def _save(self, png: bytes) -> str:
        file = self._directory / f"{self._prefix}-{next(self._numbers):06d}.png"
        try:
            file.write_bytes(png)
        except OSError:
            with suppress(OSError):
                file.unlink()
            raise
        self._bytes = (self._bytes or 0) + len(png)
        return f"media/{file.name}"


def _encoded(image: PIL.Image.Image) -> bytes:
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()
