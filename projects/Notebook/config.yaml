_BASE_: ../Quickstart/config.yaml
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 2
INPUT:
  FORMAT: RGB
DATASETS:
  TRAIN: [squares_train]
  TEST: [squares_val]
SOLVER:
  MAX_ITER: 100
TEST:
  EVAL_PERIOD: 40
