"""Starting ranks from a notebook: sending them its code, and showing their output in the cell."""

import codecs
import importlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from detectron2.data import DatasetCatalog, MetadataCatalog
from fvcore.common.registry import Registry

from ..delivery.faults import log_errors
from ..upstream import processes
from ..util import logger


def is_main_unimportable() -> bool:
    """Return whether `__main__` is neither a module nor a file, as in a notebook or an interactive shell."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None) or ""
    return getattr(main, "__spec__", None) is None and not os.path.isfile(file)


def must_send_by_value(main_func: Callable[..., Any]) -> bool:
    """Return whether the ranks cannot import the function, because it is in a cell, nested or a lambda."""
    return is_main_unimportable() or "<" in getattr(main_func, "__qualname__", "")


def pack(main_func: Callable[..., Any], args: Sequence[Any]) -> bytes:
    """Pickle a function and its arguments by value, for `unpack`.

    From a notebook, the data sets, metadata and registry entries go along. A script's ranks need none of
    those, since they register them when they import the script.
    """
    datasets = {}
    metadata = {}
    registered = []
    if is_main_unimportable():
        datasets = _picklable(dict(DatasetCatalog.data), "The data set")
        all_metadata = {name: entry.as_dict() for name, entry in MetadataCatalog.items()}
        metadata = _picklable(all_metadata, "The metadata of")
        registered = _registered_in_cells()
    try:
        return bytes(cloudpickle.dumps((main_func, args, datasets, metadata, registered)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            "The function, its arguments or a global that it uses cannot be sent to the ranks "
            f"({error}). Make that object inside the function."
        ) from error


def unpack(pickled_call: bytes) -> tuple[Callable[..., Any], Sequence[Any]]:
    """In a rank, register what `pack` has sent along, and return the function and its arguments."""
    main_func, args, datasets, metadata, registered = pickle.loads(pickled_call)
    DatasetCatalog.data.update(datasets)
    for module, name, entry in registered:
        registry = getattr(importlib.import_module(module), name)
        if entry.__name__ not in registry:
            registry.register(entry)
    processes.pass_to_children(_ProcessSetup(cloudpickle.dumps(metadata)))
    return main_func, args


class _ProcessSetup:
    """Registers the notebook's metadata in a process, and makes the process pickle the cells' code by value.

    The constructor does the work. So it is done in the rank, and again in each loader worker that unpickles
    this object.
    """

    def __init__(self, metadata: bytes) -> None:
        self._metadata = metadata
        for name, values in pickle.loads(metadata).items():
            vars(MetadataCatalog.get(name)).update(values)
        processes.override_pickling(_reduce_by_value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProcessSetup, (self._metadata,)


def _reduce_by_value(value: Any) -> Any:
    """Reduce a class or function with cloudpickle if a worker could not import it. Decline all else."""
    is_code = isinstance(value, type | types.FunctionType)
    if is_code and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def _picklable(entries: dict[str, Any], what: str) -> dict[str, Any]:
    """Return the entries that can be pickled. The others only get a warning: the job may never use them."""
    kept = {}
    for name, entry in entries.items():
        warn = partial(logger.warning, "%s %r cannot be sent to the ranks: %s", what, name)
        with log_errors("send", warn):
            cloudpickle.dumps(entry)
            kept[name] = entry
    return kept


def _registered_in_cells() -> list[tuple[str, str, Any]]:
    """Return the heads, backbones and so on that cells have put in detectron2's registries.

    Each is given as (the registry's module, the registry's name in that module, the entry).
    """
    found = []
    for module, name, registry in _registries():
        for _, entry in registry:
            if getattr(entry, "__module__", None) == "__main__":
                found.append((module, name, entry))
    return found


def _registries() -> Iterator[tuple[str, str, Registry]]:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("detectron2."):
            for name, value in list(vars(module).items()):
                if type(value) is Registry:
                    yield module_name, name, value


def must_relay_output() -> bool:
    """Return whether a child process's output would miss the cell, since the kernel has replaced stdout."""
    return is_main_unimportable() and not isinstance(sys.stdout, io.TextIOWrapper)


def redirect(output: Sequence[Connection]) -> None:
    """In a rank, send stdout and stderr to the two pipes of the launcher's `Relay`s, if there are any."""
    for pipe, descriptor, name in zip(output, (1, 2), ("stdout", "stderr"), strict=False):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
        setattr(sys, name, os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))


class Relay:
    """Copies a rank's stdout or stderr from a pipe into the cell."""

    def __init__(self, pipe: Connection, stream: Any) -> None:
        self.pipe = pipe
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> None:
        """Copy up to 1 MiB of what is in the pipe, without waiting for more."""
        for _ in range(16):
            if self.pipe.closed or not self.pipe.poll():
                return
            data = os.read(self.pipe.fileno(), 65536)
            if not data:
                self.pipe.close()
            self._stream.write(self._decoder.decode(data, final=not data))
