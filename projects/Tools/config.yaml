# The Quickstart's model, for detectron2's own tools. `--coco` registers the data sets.
_BASE_: ../Quickstart/config.yaml
OUTPUT_DIR: ./output/tools
MODEL:
  DEVICE: cpu
  ROI_HEADS:
    NUM_CLASSES: 3
DATASETS:
  TRAIN: [my_train]
  TEST: [my_val]
SOLVER:
  MAX_ITER: 200
