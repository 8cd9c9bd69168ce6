"""The inside of detectron2's data loaders."""

from typing import Any


def innermost_dataset(loader: Any) -> Any:
    """Return the records under the loader's layers of batching, sampling and mapping."""
    while (inner := getattr(loader, "dataset", getattr(loader, "_dataset", None))) is not None:
        loader = inner
    return loader
