"""Weights & Biases."""

from .backend import WandbBackend

__all__ = ["WandbBackend"]
