"""Taking images and histograms from a storage, and encoding pictures into the run's media folder."""

import io
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import PIL.Image
import torch

from ..journal.appender import Appender
from ..journal.records import Box, Histogram, Image, Overlay
from ..journal.rules import FreeNames
from . import limits

T = TypeVar("T")
_MOST_KEPT = 500


class BufferReader(Generic[T]):
    """Finds what is new in a list that others append to and clear."""

    def __init__(self) -> None:
        self._seen = 0
        self._last: T | None = None
        self._kept: list[T] = []

    def has_news(self, buffer: list[T]) -> bool:
        return bool(self._kept) or len(buffer) > self._known(buffer)

    def read(self, buffer: list[T]) -> list[T]:
        new, self._kept = self._kept + buffer[self._known(buffer) :], []
        self._seen, self._last = len(buffer), buffer[-1] if buffer else None
        return new

    def keep(self, buffer: list[T]) -> None:
        """Hold what is new until the next `read`."""
        del self._kept[:-_MOST_KEPT]
        self._kept = self.read(buffer)

    def discard_seen(self, buffer: list[T]) -> None:
        del buffer[: self._known(buffer)]
        self._seen, self._last = 0, None

    def _known(self, buffer: list[T]) -> int:
        return self._seen if 0 < self._seen <= len(buffer) and buffer[self._seen - 1] is self._last else 0


def numbered(images: Iterable[tuple[str, Any, int]]) -> Iterator[tuple[str, Any, int]]:
    """Number further images of one name and iteration, since trackers keep only one."""
    names: defaultdict[int, FreeNames] = defaultdict(FreeNames)
    for name, image, iteration in images:
        yield names[int(iteration)].claim(str(name)), image, int(iteration)


def is_on_host(image: Any) -> bool:
    return not isinstance(image, torch.Tensor) or image.device.type == "cpu"


def copy_of(image: Any) -> npt.NDArray[Any]:
    """Copy an image to the host. The storage holds the caller's own array, which may change at any time."""
    if isinstance(image, torch.Tensor):
        # NumPy makes the copy, so torch computes nothing for an image that is on the host already.
        image = image.detach().cpu()
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy()
    return np.array(image, order="K")


def is_image(shape: tuple[int, ...]) -> bool:
    return all(shape) and (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3, 4)))


def to_picture(image: npt.NDArray[Any]) -> PIL.Image.Image:
    """Convert an array with its channels first. As in torch's summaries, all but bytes run from 0 to 1."""
    if image.dtype != np.uint8:
        image = np.nan_to_num(image.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    channels = image.reshape(-1, *image.shape[-2:])
    return PIL.Image.fromarray(
        np.ascontiguousarray(channels[[0, 0, 0] if len(channels) == 1 else ...].transpose(1, 2, 0))
    )


def to_histogram(put: dict[str, Any]) -> Histogram:
    minimum, maximum, total, squares = np.nan_to_num(
        [put[key] for key in ("min", "max", "sum", "sum_squares")]
    ).tolist()
    return Histogram(
        iteration=int(put["global_step"]),
        name=str(put["tag"]),
        minimum=minimum,
        maximum=maximum,
        sum=total,
        sum_squares=squares,
        edges=np.nan_to_num(put["bucket_limits"]).tolist(),
        counts=np.nan_to_num(put["bucket_counts"]).tolist(),
    )


# Now, not on the encoder's thread: a loader worker forked during that import would wait for it for ever.
PIL.Image.preinit()


@dataclass(frozen=True)
class Picture:
    image: PIL.Image.Image
    # For trackers that draw boxes themselves: the image with nothing on it, and the boxes by layer.
    undrawn: PIL.Image.Image | None = None
    layers: dict[str, list[Box]] | None = None


class ImageStore:
    """Encodes images into a run's media folder, within the limits. For one thread at a time."""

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
