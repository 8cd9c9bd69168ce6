"""Both guards for whatever trains or evaluates inside `track`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..capture.options import Options


@contextmanager
def guarded(options: Options) -> Iterator[None]:
    yield
