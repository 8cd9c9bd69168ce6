import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from d2_tracking.features.reports.photos import read_photo

RAMP = np.tile(np.linspace(0, 1, 60), (40, 1))
DEEP = (400 + 3300 * RAMP).astype(np.uint16)
BYTES = (255 * RAMP).astype(np.uint8)


def bands(plane, count, axis=-1):
    return np.stack([plane] * count, axis)


def with_pillow(pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    return lambda path: (image.convert(mode) if mode else image).save(path, **options)


def with_tifffile(pixels, photometric="minisblack", planarconfig="contig"):
    return lambda path: tifffile.imwrite(path, pixels, photometric=photometric, planarconfig=planarconfig)


def spoiled(value):
    pixels = RAMP.astype(np.float32)
    pixels[0, 0] = value
    return pixels


FILES = {
    **{f"{mode}.png": with_pillow(BYTES, mode) for mode in ("L", "LA", "P", "RGB", "RGBA")},
    "CMYK.jpg": with_pillow(BYTES, "CMYK"),
    "16 bits.png": with_pillow(DEEP),
    "16 bits, compressed.tif": with_pillow(DEEP, compression="tiff_lzw"),
    "32 bits.tif": with_pillow(DEEP.astype(np.int32) - 2000),
    "float with a hole.tif": with_pillow(spoiled(np.nan)),
    "float with a hot pixel.tif": with_pillow(spoiled(1e6)),
    "16-bit colour.png": lambda path: cv2.imwrite(str(path), bands(DEEP, 3)),
    "16-bit colour, compressed.tif": lambda path: cv2.imwrite(str(path), bands(DEEP, 3)),
    "dark 16-bit colour.tif": with_tifffile(bands(DEEP // 20, 3), "rgb"),
    "float colour.tif": with_tifffile(bands(RAMP, 3), "rgb"),
    **{f"{count} bands.tif": with_tifffile(bands(DEEP, count)) for count in (2, 4, 13)},
    "5 bands of bytes.tif": with_tifffile(bands(BYTES, 5)),
    "6 planes.tif": with_tifffile(bands(DEEP, 6, 0), planarconfig="separate"),
    "channels first.npy": lambda path: np.save(path, bands(RAMP, 4, 0)),
    "channels last.npy": lambda path: np.save(path, bands(DEEP, 8)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_ramp_looks_like_one_at_any_depth_and_with_any_channels(tmp_path, name):
    FILES[name](tmp_path / name)
    photo = read_photo(str(tmp_path / name), (60, 40))
    assert photo.mode == "RGB"
    assert abs(np.asarray(photo, float) - bands(255 * RAMP, 3))[1:].mean() < 12


def test_bytes_keep_their_values_and_exif_turns_the_image(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(BYTES // 4).save(tmp_path / "dark.png", exif=exif)
    photo = read_photo(str(tmp_path / "dark.png"), (40, 60))
    assert (np.asarray(photo)[..., 0] == np.rot90(BYTES // 4, -1)).all()


def test_what_cannot_be_read_is_grey_with_one_warning(in_process, caplog):
    (in_process / "text.png").write_text("no image")
    for name in ("text.png", "absent.png"):
        assert read_photo(name, (4, 3)).getcolors() == [(12, (128, 128, 128))]
    assert caplog.text.count("drawn on grey") == 1


@pytest.mark.slow
def test_reading_imports_nothing_for_which_a_loader_worker_forked_meanwhile_could_wait(start, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(BYTES).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(BYTES).save(tmp_path / "rare.webp")
    FILES["13 bands.tif"](tmp_path / "bands.tif")
    script = """
import sys
from d2_tracking.features.reports.photos import read_photo
before = set(sys.modules)
for file in sys.argv[1:]:
    read_photo(file, (6, 4))
print("imported", sorted(set(sys.modules) - before))
"""
    assert "imported []" in start.script("-c", script, "turned.jpg", "rare.webp", "bands.tif").wait().output
