"""Average precision by COCO's rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def average_precision(hits: Any, positives: int, recall_points: Sequence[float]) -> float:
    """Return one class's AP in percent. `hits` tells of each detection, by falling score, if it is true."""
    if not positives:
        return 0.0
    places = np.flatnonzero(hits)  # Precision peaks only at true detections.
    true = np.arange(1, len(places) + 1)
    envelope = np.maximum.accumulate((true / (places + 1))[::-1])[::-1]
    reached = np.searchsorted(true / positives, recall_points, side="left")
    return float(100 * np.append(envelope, 0)[reached].mean())
