"""The contenders: ours, detectron2's, and the writer that one would write for each SDK.

The direct ones keep the SDK's defaults, and hand over a write's scalars in one call where the SDK has one.
"""

import os
from typing import Any

from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter, get_event_storage

PROJECT = "BENCHMARK_PROJECT"  # The variable that names it.
LABELS = {"clearml": "ClearML", "tensorboard": "TensorBoard", "wandb": "W&B", "mlflow": "MLflow"}
SERVED = ("clearml", "wandb", "mlflow")
_OURS = {
    "clearml": "ClearMLWriter",
    "tensorboard": "TensorBoardWriter",
    "wandb": "WandbWriter",
    "mlflow": "MLflowWriter",
}


def project() -> str:
    return os.environ.get(PROJECT, "benchmark")


def make(kind: str, names: tuple[str, ...], source: Any = "out") -> list[Any]:
    """`kind` is "ours" or "direct", with names of trackers, or "stock", with "json" and "tensorboard"."""
    if kind == "ours":
        import d2_tracking

        return [getattr(d2_tracking, _OURS[name])(source, project=project()) for name in names]
    if kind == "direct":
        return [{"clearml": ClearML, "wandb": Wandb, "mlflow": MLflow}[name]() for name in names]
    os.makedirs("out", exist_ok=True)
    return [JSONWriter("out/metrics.json") if name == "json" else TensorboardXWriter("out") for name in names]


class _Direct(EventWriter):
    _last = -1

    def write(self) -> None:
        storage = get_event_storage()
        latest = storage.latest_with_smoothing_hint(20)
        scalars = {name: value for name, (value, at) in latest.items() if at > self._last}
        images = {name: image.transpose(1, 2, 0) for name, image, _ in storage._vis_data}
        self._last = storage.iter
        if scalars or images:
            self._send(storage.iter, scalars, images)
        storage.clear_images()

    def _send(self, iteration: int, scalars: dict[str, float], images: dict[str, Any]) -> None:
        raise NotImplementedError


class ClearML(_Direct):
    def __init__(self) -> None:
        from clearml import Task

        self._task = Task.init(project_name=project(), task_name="direct")

    def _send(self, iteration: int, scalars: dict[str, float], images: dict[str, Any]) -> None:
        logger = self._task.get_logger()
        for name, value in scalars.items():
            logger.report_scalar(name, name, value, iteration)
        for name, image in images.items():
            logger.report_image(name, name, iteration, image=image)

    def close(self) -> None:
        self._task.close()


class Wandb(_Direct):
    def __init__(self) -> None:
        import wandb

        self._image = wandb.Image
        self._run = wandb.init(project=project())

    def _send(self, iteration: int, scalars: dict[str, float], images: dict[str, Any]) -> None:
        pictures = {name: self._image(image) for name, image in images.items()}
        self._run.log(scalars | pictures, step=iteration, commit=True)

    def close(self) -> None:
        self._run.finish()


class MLflow(_Direct):
    def __init__(self) -> None:
        import mlflow

        self._mlflow = mlflow
        mlflow.set_experiment(project())
        mlflow.start_run()

    def _send(self, iteration: int, scalars: dict[str, float], images: dict[str, Any]) -> None:
        self._mlflow.log_metrics(scalars, step=iteration)
        for name, image in images.items():
            self._mlflow.log_image(image, key=name, step=iteration)

    def close(self) -> None:
        self._mlflow.end_run()
