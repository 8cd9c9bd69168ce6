import json
from importlib.util import find_spec

import numpy as np
import pytest

from d2_tracking import Run, track
from d2_tracking.journal import records
from tests.reports import scenes


@pytest.mark.skipif(find_spec("lvis") is None, reason="the LVIS API is not installed")
def test_the_table_follows_the_lvis_rules(start, tmp_path):
    data = scenes.generate(tmp_path / "data")
    content = json.loads((data / "scenes.json").read_text())
    for image in content["images"]:
        image.update(neg_category_ids=[11], not_exhaustive_category_ids=[2] if image["id"] % 2 else [])
    for category, frequency in zip(content["categories"], "rcff", strict=True):
        category["frequency"] = frequency
    (data / "scenes.json").write_text(json.dumps(content))

    def job(gate):
        from detectron2.evaluation import LVISEvaluator

        np.float = float  # The LVIS API still uses it.
        scenes.register(data)
        for name, model in {"some": scenes.Model(), "none": scenes.Model(answer=lambda record: [])}.items():
            with track(journal_dir=str(tmp_path / name)):
                scenes.evaluate(LVISEvaluator("scenes"), model)

    assert "could not" not in start.function(job).wait().output
    run = Run.open(tmp_path / "some")
    for task in ("bbox", "segm"):
        by_frequency = [run.metrics()[f"{task}/AP{frequency}"][0][1] for frequency in "rcf"]
        assert [row["AP"] for row in run.per_class("scenes", task)[:3]] == pytest.approx(by_frequency)
    assert len(scenes.recorded(tmp_path / "some", (records.Image,))[1]) == 8
    assert [row["AP"] for row in Run.open(tmp_path / "none").per_class("scenes")] == [0, 0, 0, None]
