# The config of train_net.py.
_BASE_: config.yaml
OUTPUT_DIR: output/baseline
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 3
DATASETS:
  TRAIN: [shapes_train]
  TEST: [shapes_val]
SOLVER:
  MAX_ITER: 200
  CHECKPOINT_PERIOD: 50
TEST:
  EVAL_PERIOD: 50
