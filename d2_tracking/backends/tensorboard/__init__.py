"""TensorBoard: event files in the run's folder, written without torch or TensorFlow."""

from .backend import TensorBoardBackend

__all__ = ["TensorBoardBackend"]
