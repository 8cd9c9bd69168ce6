"""A stand-in for W&B's server on loopback, which the real SDK and wandb-core talk to."""

from .server import API_KEY, ENTITY, WandbServer

__all__ = ["API_KEY", "ENTITY", "WandbServer"]
