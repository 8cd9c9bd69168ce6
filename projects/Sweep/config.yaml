# The Quickstart's model, on a shorter schedule.
_BASE_: ../Quickstart/config.yaml
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 3
DATASETS:
  TRAIN: [shapes_train]
  TEST: [shapes_val]
SOLVER:
  MAX_ITER: 120
  WARMUP_ITERS: 20
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS:
    ENABLED: true # So that too high a rate gives a poor trial, and no NaN.
TEST:
  EVAL_PERIOD: 40
