"""detectron2 cannot be a dependency of ours, so its absence needs explaining."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_COME_WITH_DETECTRON2 = ("detectron2", "fvcore", "numpy", "omegaconf", "pycocotools", "torch", "yaml")


@contextmanager
def needing_detectron2(who: str, modules: Sequence[str] = _COME_WITH_DETECTRON2) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in modules:
            raise
        raise ModuleNotFoundError(
            f"{who} needs detectron2, which is not on PyPI ({error}). Get it with "
            "`conda install -c conda-forge detectron2`, or build it from source: "
            "https://detectron2.readthedocs.io/tutorials/install.html",
            name=error.name,
        ) from None
