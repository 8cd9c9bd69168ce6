"""The report on boxes, masks and keypoints."""
