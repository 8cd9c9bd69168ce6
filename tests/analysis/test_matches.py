"""Each resample against pycocotools."""

import numpy as np
import pytest

from d2_tracking.analysis import matches
from d2_tracking.features.reports.detection import to_matches
from d2_tracking.features.reports.matching import Matching
from d2_tracking.upstream import evaluators
from tests.features.reports import crowded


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
    found = matches.weighted(kept, counts)
    np.testing.assert_allclose(found[0], np.where(expected < 0, np.nan, expected), atol=1e-9)
    assert matches.mean_of_classes(found) == pytest.approx([expected[expected >= 0].mean()])
