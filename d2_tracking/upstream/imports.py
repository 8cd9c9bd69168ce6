"""Being told when someone else imports a package, and explaining that detectron2 is missing.

detectron2 cannot be a dependency of ours, so pip does not see to it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_COME_WITH_DETECTRON2 = ("detectron2", "fvcore", "numpy", "omegaconf", "pycocotools", "torch", "yaml")


@contextmanager
def needing_detectron2(who: str, modules: Sequence[str] = _COME_WITH_DETECTRON2) -> Iterator[None]:
    """Explain an `ImportError` of the block that is due to a missing detectron2."""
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


@contextmanager
def after_import(package: str, then: Callable[[], None]) -> Iterator[None]:
    """Do as `when_imported` does, until the block is left."""
    cancel = when_imported(package, then)
    try:
        yield
    finally:
        cancel()


def when_imported(package: str, then: Callable[[], None]) -> Callable[[], None]:
    """Call `then` when the package's `__init__` has run, before the import goes on. Return a cancel."""
    finder = _Finder(package, then)
    if package in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return finder.retire


class _Finder(MetaPathFinder):
    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package, self._then = package, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        others = (other for other in sys.meta_path if other is not self and hasattr(other, "find_spec"))
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def retire(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _loaded(self) -> None:
        self.retire()
        self._then()


class _Loader:
    def __init__(self, real: Any, loaded: Callable[[], None]) -> None:
        self._real, self._loaded = real, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._loaded()
