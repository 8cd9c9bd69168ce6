"""The reports on semantic and panoptic segmentation."""
