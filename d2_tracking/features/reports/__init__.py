"""The evaluation report: on boxes, masks and keypoints, and on semantic and panoptic segmentation."""
