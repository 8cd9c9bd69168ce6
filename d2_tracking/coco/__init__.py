"""Checking, repairing and registering data sets in COCO format."""
