"""Takes images and histograms from an `EventStorage`, and saves pictures in a run's media folder."""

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
# Pillow's settings, by file suffix. WebP would be smaller than JPEG, but TensorBoard does not know its type.
_ENCODINGS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 80},
}


class BufferReader(Generic[T]):
    """Reads the new items of a storage's list of images or histograms, which other writers may clear."""

    def __init__(self) -> None:
        self._seen = 0  # The list's length at the last read.
        self._last: T | None = None  # Its last item then. If that has left its place, the list was cleared.
        self._kept: list[T] = []

    def has_news(self, buffer: list[T]) -> bool:
        return bool(self._kept) or len(buffer) > self._count_seen(buffer)

    def read(self, buffer: list[T]) -> list[T]:
        """Return the items that no earlier call has returned."""
        new = self._kept + buffer[self._count_seen(buffer) :]
        self._kept = []
        self._seen = len(buffer)
        self._last = buffer[-1] if buffer else None
        return new

    def keep(self, buffer: list[T]) -> None:
        """Set the new items aside for the next `read`, because the list is about to be cleared."""
        del self._kept[:-_MOST_KEPT]
        self._kept = self.read(buffer)

    def discard_seen(self, buffer: list[T]) -> None:
        """Remove the items that have been read from the list."""
        del buffer[: self._count_seen(buffer)]
        self._seen = 0
        self._last = None

    def _count_seen(self, buffer: list[T]) -> int:
        """Return how many items at the front of the list have been read."""
        if 0 < self._seen <= len(buffer) and buffer[self._seen - 1] is self._last:
            return self._seen
        return 0


def numbered(images: Iterable[tuple[str, Any, int]]) -> Iterator[tuple[str, Any, int]]:
    """Rename images that share a name and an iteration to `NAME (2)` and so on. Trackers keep only one."""
    names: defaultdict[int, FreeNames] = defaultdict(FreeNames)
    for name, image, iteration in images:
        yield names[int(iteration)].claim(str(name)), image, int(iteration)


def is_on_host(image: Any) -> bool:
    """Return whether an array or tensor can be read without touching a GPU."""
    return not isinstance(image, torch.Tensor) or image.device.type == "cpu"


def to_array(tensor: torch.Tensor) -> npt.NDArray[Any]:
    """Return a tensor's values on the host. If the tensor is there already, the two may share memory."""
    tensor = tensor.detach()
    if not is_on_host(tensor):
        tensor = tensor.cpu()
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type.
        tensor = tensor.float()
    return np.asarray(tensor.numpy())


def copy_of(image: Any) -> npt.NDArray[Any]:
    """Copy an image to the host. The storage holds the caller's own array, which may change at any time."""
    if isinstance(image, torch.Tensor):
        # NumPy makes the copy, so torch computes nothing for an image that is on the host already.
        image = to_array(image)
    return np.array(image, order="K")


def is_image(shape: tuple[int, ...]) -> bool:
    """Return whether a shape is (height, width), or that after 1, 3 or 4 channels, and is not empty."""
    has_channels = len(shape) == 3 and shape[0] in (1, 3, 4)
    return all(shape) and (len(shape) == 2 or has_channels)


def to_picture(image: npt.NDArray[Any]) -> PIL.Image.Image:
    """Convert an array with its channels first to an RGB or RGBA picture.

    As in torch's TensorBoard summaries, values of any type but uint8 are taken to run from 0 to 1.
    """
    if image.dtype != np.uint8:
        image = np.nan_to_num(image.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    channels = image.reshape(-1, *image.shape[-2:])
    if len(channels) == 1:
        channels = channels[[0, 0, 0]]
    return PIL.Image.fromarray(np.ascontiguousarray(channels.transpose(1, 2, 0)))


def to_histogram(put: dict[str, Any]) -> Histogram:
    """Convert what `EventStorage.put_histogram` has stored to a record, in which every number is finite."""
    statistics = [put["min"], put["max"], put["sum"], put["sum_squares"]]
    minimum, maximum, total, squares = np.nan_to_num(statistics).tolist()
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


# Import Pillow's file formats here. The first `save` would import them on the encoder's thread, and a data
# loader worker that is forked during that import would wait for it for ever.
PIL.Image.preinit()


@dataclass(frozen=True)
class Picture:
    """An image to record."""

    image: PIL.Image.Image
    # For trackers that draw boxes themselves: the image with nothing on it, and the boxes by layer.
    undrawn: PIL.Image.Image | None = None
    layers: dict[str, list[Box]] | None = None
    is_lossless: bool = False  # Set for a user's own image, whose pixels may be data.


class ImageStore:
    """Saves pictures in a run's media folder, as JPEG or if lossless as PNG, and appends a record for each.

    A picture that a limit or the disk refuses is passed to `drop`, as a reason and a count. The store is for
    one thread at a time.
    """

    def __init__(self, appender: Appender, drop: Callable[[str, int], None]) -> None:
        self._appender = appender
        self._drop = drop
        self._directory = appender.folder.path / "media"
        self._prefix = os.urandom(4).hex()  # Several processes may record into one run.
        self._numbers = count()
        self._bytes: int | None = None  # The folder's size. It is measured when the first picture comes.

    def add(self, name: str, iteration: int, time: float, picture: Picture) -> None:
        try:
            if self._bytes is None:
                self._directory.mkdir(parents=True, exist_ok=True)
                self._bytes = sum(file.stat().st_size for file in self._directory.iterdir())
            if self._bytes >= limits.MEDIA_BYTES:
                return self._drop(f"images beyond {limits.MEDIA_BYTES >> 30} GiB on disk", 1)
            suffix = "png" if picture.is_lossless else "jpg"
            drawn = _encoded(picture.image, suffix)
            undrawn = _encoded(picture.undrawn, suffix) if picture.undrawn else b""
            disk = shutil.disk_usage(self._directory)  # Some mounts of object stores report no size.
            if disk.total and self._bytes + len(drawn) + len(undrawn) > limits.MEDIA_SHARE * disk.free:
                return self._drop(f"images beyond {limits.MEDIA_SHARE:.0%} of the disk's free room", 1)
            path = self._save(drawn, suffix)
            overlay = None
            if undrawn:
                overlay = Overlay(path=self._save(undrawn, suffix), layers=picture.layers or {})
        except OSError as error:
            return self._drop(f"images that the disk refused: {error.strerror or error}", 1)
        self._appender.append(
            Image(
                time=time,
                iteration=iteration,
                name=name,
                path=path,
                width=picture.image.width,
                height=picture.image.height,
                overlay=overlay,
            )
        )

    def _save(self, content: bytes, suffix: str) -> str:
        """Write a new file, whole or not at all, and return its path from the run's folder."""
        file = self._directory / f"{self._prefix}-{next(self._numbers):06d}.{suffix}"
        try:
            file.write_bytes(content)
        except OSError:
            with suppress(OSError):
                file.unlink()
            raise
        self._bytes = (self._bytes or 0) + len(content)
        return f"media/{file.name}"


def _encoded(image: PIL.Image.Image, suffix: str) -> bytes:
    file = io.BytesIO()
    image.save(file, **_ENCODINGS[suffix])
    return file.getvalue()
