"""The interval: each resample against pycocotools, and the whole against a simulated truth."""

import numpy as np
import pytest

from d2_tracking.analysis import bootstrap
from d2_tracking.features.reports.detection import to_matches
from d2_tracking.features.reports.matching import Matching
from d2_tracking.upstream import evaluators
from tests.features.reports import crowded
from tests.support import simulated


@pytest.mark.parametrize("seed", range(6))
def test_a_resample_scores_as_a_data_set_with_copies_of_the_images(seed):
    content, detections = crowded.generate(seed)
    for place, each in enumerate(detections):  # Copies of different detections must not tie.
        each["score"] -= place * 1e-5
    matching = Matching(evaluators.read_cocoeval(crowded.evaluated(content, detections, "bbox")))
    kept = to_matches(matching, "val", "bbox", 0, 1, list("abcd"))
    counts = np.random.default_rng(seed).integers(0, 4, (1, len(kept.images)), np.int32)

    def copies(items, key):
        many = dict(zip(kept.images, counts[0].tolist(), strict=True))
        return [each | {key: 100 * n + each[key]} for each in items for n in range(many[each[key]])]

    objects = [each | {"id": n} for n, each in enumerate(copies(content["annotations"], "image_id"), 1)]
    content |= {"images": copies(content["images"], "id"), "annotations": objects}
    precision = crowded.evaluated(content, copies(detections, "image_id"), "bbox").eval["precision"]
    expected = 100 * precision[:, :, :, 0, -1].mean(axis=(0, 1))
    found = bootstrap.weighted(kept, counts)
    np.testing.assert_allclose(found[0], np.where(expected < 0, np.nan, expected), atol=1e-9)
    assert bootstrap.mean_of_classes(found) == pytest.approx([expected[expected >= 0].mean()])


def test_pairing_narrows_the_interval():
    one, other = (
        bootstrap.resampled(each)[:, 0] for each in simulated.two_models(np.random.default_rng(0), 300)
    )
    assert np.ptp(bootstrap.interval(other - one)) < 0.7 * np.ptp(bootstrap.interval(other[::-1] - one))


@pytest.mark.slow
def test_the_interval_covers_the_true_difference_95_times_in_100(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 400)
    assert simulated.coverage(images=80, trials=500) == pytest.approx(0.95, abs=0.025)
