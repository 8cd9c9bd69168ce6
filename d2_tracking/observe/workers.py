"""Learning on which sample a loader's worker has failed. torch sends on only the text of its traceback."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker

from ..compat import loader_errors, loaders
from ..delivery.boundary import contain
from .errors import error_in_flight, frames_of


class SampleError(ExceptionWrapper):
    """Takes the place of torch's wrapper in a worker, and raises the same error in the training process."""

    record: dict[str, str] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with contain("find the sample that failed"):
            self.record = loader_errors.record_being_mapped(frames_of(error_in_flight()))


def workers_naming_samples() -> AbstractContextManager[None]:
    """Have the workers that start inside the block send a `SampleError`."""
    return loaders.starting_workers_with(_start_worker)


def _start_worker(own: Callable[[int], None] | None, number: int) -> None:
    worker.ExceptionWrapper = SampleError
    if own:
        own(number)
