"""Moving labels along with an image that is turned or resized."""

from PIL import Image

from .headers import Header, Size
from .objects import Entry, compressed

# Each EXIF orientation is these flips of the stored pixels, and from 5 on an exchange of x and y after them.
_FLIPS_X, _FLIPS_Y = (2, 3, 7, 8), (3, 4, 6, 7)
MIRRORING = (2, 4, 5, 7)


def move_object(annotation: Entry, source: Header, size: Size) -> None:
    """Turn an object upright from the stored pixels of `source`, and scale it to an image of `size`."""
    scale_x, scale_y = size[0] / source.upright[0], size[1] / source.upright[1]

    def moved(x: float, y: float) -> tuple[float, float]:
        x = source.stored[0] - x if source.orientation in _FLIPS_X else x
        y = source.stored[1] - y if source.orientation in _FLIPS_Y else y
        x, y = (y, x) if source.orientation >= 5 else (x, y)
        return x * scale_x, y * scale_y

    x, y, width, height = annotation["bbox"]
    (x0, y0), (x1, y1) = moved(x, y), moved(x + width, y + height)
    annotation["bbox"] = [min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0)]
    annotation["area"] *= scale_x * scale_y
    if isinstance(mask := annotation.get("segmentation"), dict):
        annotation["segmentation"] = move_rle(mask, size, source.orientation)
    elif mask:
        annotation["segmentation"] = [
            [value for point in map(moved, ring[::2], ring[1::2]) for value in point] for ring in mask
        ]
    points = annotation.get("keypoints", [])
    for start in range(0, len(points), 3):
        if points[start + 2]:  # A keypoint is the index of a pixel, whose middle is half a pixel on.
            x, y = moved(points[start] + 0.5, points[start + 1] + 0.5)
            points[start : start + 2] = x - 0.5, y - 0.5


def move_rle(mask: Entry, size: Size, orientation: int = 1) -> Entry:
    import numpy as np  # Not before it is needed: the script may yet set OMP_NUM_THREADS.
    from pycocotools import mask as masks

    pixels = masks.decode(compressed(mask))
    pixels = pixels[:: -1 if orientation in _FLIPS_Y else 1, :: -1 if orientation in _FLIPS_X else 1]
    picture = Image.fromarray(pixels.T if orientation >= 5 else pixels)
    encoded = masks.encode(np.asfortranarray(picture.resize(size, Image.Resampling.NEAREST)))
    return {"size": [size[1], size[0]], "counts": encoded["counts"].decode()}
