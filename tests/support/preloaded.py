"""What the fork server of `start.function` imports. Each job imports d2_tracking itself."""

from .warm import preload

preload("detectron2.engine", "torch.utils.tensorboard", "torch._dynamo", "pytest", "tests.support.jobs")
