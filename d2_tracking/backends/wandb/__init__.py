"""Delivery to Weights & Biases.

The SDK passes each call to a helper process, wandb-core, which talks to the server and acknowledges nothing.
So every history row carries a *marker* that says how far into the journal it is, and a record counts as
delivered once its marker has been read back from the server. Start reading at `backend.py`.
"""

from .backend import WandbBackend

__all__ = ["WandbBackend"]
