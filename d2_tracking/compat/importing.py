"""Being told when someone else imports a package."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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
