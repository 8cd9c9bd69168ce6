import pytest
from detectron2.data.catalog import Metadata

from d2_tracking.features.reports.gallery import limbs_of

NAMES = ["top", "left", "right"]
RULES = Metadata(keypoint_names=NAMES, keypoint_connection_rules=[("left", "right", (0, 0, 0))])


@pytest.mark.parametrize(
    "skeleton",
    [
        [[1, 2], [1, 3]],
        [[0, 1], [0, 2]],
        [["1", "2"], ["1", "3"]],
        [["top", "left"], ["top", "right"], ["top", "tail"]],
        [[1, 2], [1, 3], [1, 2, 3], []],
    ],
)
def test_a_skeleton_may_count_from_0_or_1_or_give_names(skeleton):
    assert limbs_of({"keypoints": NAMES, "skeleton": skeleton}, RULES) == [(0, 1), (0, 2)]


def test_without_a_skeleton_the_metadatas_rules_hold():
    assert limbs_of({"skeleton": None}, RULES) == [(1, 2)]
    assert limbs_of({}, Metadata()) == []
