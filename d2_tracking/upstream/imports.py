"""Running a function when the script imports a package, and explaining a missing detectron2.

detectron2 is not on PyPI, so pip cannot install it as our dependency.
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
    """If the block fails to import one of `modules`, say that `who` needs detectron2 and how to get it."""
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
    """Call `then` if the package is imported already, or as soon as the block imports it."""
    cancel = when_imported(package, then)
    try:
        yield
    finally:
        cancel()


def when_imported(package: str, then: Callable[[], None]) -> Callable[[], None]:
    """Call `then` as soon as the package's `__init__` has run. Return a function that cancels this."""
    finder = _Finder(package, then)
    if package in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    return finder.retire


class _Finder(MetaPathFinder):
    """Lets the other finders locate one package, and puts a `_Loader` around the loader that they give."""

    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package = package
        self._then = then

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        for other in sys.meta_path:
            if other is self or not hasattr(other, "find_spec"):
                continue
            spec = other.find_spec(name, path, target)
            if spec:
                spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
                return spec
        return None

    def retire(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _loaded(self) -> None:
        self.retire()
        self._then()


class _Loader:
    """Has the real loader run a module, and then calls `loaded`. The module never sees this loader."""

    def __init__(self, real: Any, loaded: Callable[[], None]) -> None:
        self._real = real
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._loaded()
