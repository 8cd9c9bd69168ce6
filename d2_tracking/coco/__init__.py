"""Checks, repairs and registers the data sets that `d2-tracking run --coco` is given.

`file` reads and repairs one COCO file, with `images` for its images and `objects` for its annotations.
`registration` makes the files agree with each other, and registers them with detectron2 in every process.
"""
