import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from d2_tracking import track
from tests.support import scripts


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
