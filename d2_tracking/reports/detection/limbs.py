"""Which keypoints a picture joins with lines."""

from detectron2.data.catalog import Metadata

from ...compat.cocoeval import Annotation


def limbs_of(category: Annotation, metadata: Metadata) -> list[tuple[int, int]]:
    """Return pairs of keypoints, counted from 0: the category's skeleton, or else the metadata's rules."""
    return _of_skeleton(category) or _of_rules(metadata)


def _of_skeleton(category: Annotation) -> list[tuple[int, int]]:
    """COCO counts keypoints from 1. Some labelling tools count from 0, or give names."""
    pairs = [[str(end) for end in pair] for pair in category.get("skeleton") or () if len(pair) == 2]
    ends = {end for pair in pairs for end in pair}
    places = {str(name): place for place, name in enumerate(category.get("keypoints") or ())}
    if all(map(str.isdecimal, ends)):
        first = 0 if "0" in ends else 1
        places = {end: int(end) - first for end in ends}
    return [(places[one], places[other]) for one, other in pairs if {one, other} <= set(places)]


def _of_rules(metadata: Metadata) -> list[tuple[int, int]]:
    places = {name: place for place, name in enumerate(metadata.get("keypoint_names") or ())}
    rules = metadata.get("keypoint_connection_rules") or ()
    return [(places[one], places[other]) for one, other, *_ in rules if {one, other} <= set(places)]
