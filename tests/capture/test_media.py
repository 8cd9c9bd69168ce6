import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from detectron2.evaluation import COCOEvaluator

from d2_tracking import put_figure, track
from d2_tracking.journal import records
from tests.features.reports import scenes
from tests.support import scripts


def test_a_users_images_keep_every_pixel_and_our_pictures_are_jpegs(in_process, scenes_set):
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)

    def each_step(storage):
        if storage.iter == 5:
            storage.put_image("image", noise.transpose(2, 0, 1))
            put_figure("figure", PIL.Image.fromarray(noise))
            scenes.evaluate(COCOEvaluator("scenes", ("bbox",)))

    with track():
        scripts.plain_loop(stop=20, each_step=each_step)
    folder, recorded = scenes.recorded("out", (records.Image,))
    images = {each.name: each for each in recorded}
    for name in ("image", "figure"):
        picture = PIL.Image.open(folder / images[name].path)
        assert images[name].path.endswith(".png") and picture.format == "PNG"
        assert (np.asarray(picture) == noise).all()
    ours = images["scenes/predictions/1"]
    for path in (ours.path, ours.overlay["path"]):
        assert path.endswith(".jpg") and PIL.Image.open(folder / path).format == "JPEG"


@pytest.mark.parametrize(("total", "kept"), [(10**6, 3), (10**5, 0), (0, 10)])
def test_images_leave_a_small_disk_to_the_checkpoints(in_process, monkeypatch, tmp_path, caplog, total, kept):
    """Each takes about 30 kB. A disk of no size is a mount that does not tell."""
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total, free=total))
    noise = np.random.default_rng(0).integers(0, 256, (3, 100, 100), np.uint8)
    with track():
        scripts.plain_loop(
            stop=20, each_step=lambda storage: storage.iter < 10 and storage.put_image("a", noise)
        )
    assert len(list(tmp_path.glob("out/tracking/*/media/*.png"))) == kept
    assert caplog.text.count("leaves out images beyond 10% of the disk's free room") == (kept < 10)
