"""Starting ranks from code that they cannot import, because it was defined in cells."""

import codecs
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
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
    main = sys.modules["__main__"]
    return getattr(main, "__spec__", None) is None and not os.path.isfile(
        getattr(main, "__file__", None) or ""
    )


def needs_parcel(main_func: Callable[..., Any]) -> bool:
    """Return whether the ranks cannot import the function, so that it must be sent to them by value."""
    return is_main_unimportable() or "<" in getattr(main_func, "__qualname__", "")


def pack(main_func: Callable[..., Any], args: Sequence[Any]) -> bytes:
    """Pickle a call with what cells have registered. A script's ranks register that when they import it."""
    datasets, metadata, registered = {}, {}, []
    if is_main_unimportable():
        datasets = _picklable(dict(DatasetCatalog.data), "The data set")
        metadata = _picklable(
            {name: entry.as_dict() for name, entry in MetadataCatalog.items()}, "The metadata of"
        )
        registered = _registered_in_cells()
    try:
        return bytes(cloudpickle.dumps((main_func, args, datasets, metadata, registered)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            "The function, its arguments or a global that it uses cannot be sent to the ranks "
            f"({error}). Make that object inside the function."
        ) from error


def unpack(parcel: bytes) -> tuple[Callable[..., Any], Sequence[Any]]:
    main_func, args, datasets, metadata, registered = pickle.loads(parcel)
    DatasetCatalog.data.update(datasets)
    for module, name, entry in registered:
        registry = getattr(__import__(module, fromlist=[name]), name)
        if entry.__name__ not in registry:
            registry.register(entry)
    processes.pass_to_children(_Setting(cloudpickle.dumps(metadata)))
    return main_func, args


class _Setting:
    """Gives a process the metadata that cells have registered, and has it pickle their code by value.

    That takes effect where the object is made, and again in each loader worker that unpickles it.
    """

    def __init__(self, metadata: bytes) -> None:
        self._metadata = metadata
        for name, values in pickle.loads(metadata).items():
            vars(MetadataCatalog.get(name)).update(values)
        processes.override_pickling(_by_value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Setting, (self._metadata,)


def _by_value(thing: Any) -> Any:
    if isinstance(thing, type | types.FunctionType) and (
        thing.__module__ == "__main__" or "<" in thing.__qualname__
    ):
        return pickle.loads, (cloudpickle.dumps(thing),)
    return NotImplemented


def _picklable(entries: dict[str, Any], what: str) -> dict[str, Any]:
    """Leave out the entries that cannot be pickled, with a warning: the job may never use them."""
    kept = {}
    for name, entry in entries.items():
        with log_errors("send", partial(logger.warning, "%s %r cannot be sent to the ranks: %s", what, name)):
            cloudpickle.dumps(entry)
            kept[name] = entry
    return kept


def _registered_in_cells() -> list[tuple[str, str, Any]]:
    """Heads, backbones and the like, with the module and name of their registry."""
    return [
        (module_name, name, entry)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("detectron2.")
        for name, registry in list(vars(module).items())
        if type(registry) is Registry
        for _, entry in registry
        if getattr(entry, "__module__", None) == "__main__"
    ]


def shows_own_streams() -> bool:
    """Return whether what a child process prints would miss the cell."""
    return is_main_unimportable() and not isinstance(sys.stdout, io.TextIOWrapper)


def redirect(output: Sequence[Connection]) -> None:
    for descriptor, (pipe, name) in enumerate(zip(output, ("stdout", "stderr"), strict=False), 1):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
        setattr(sys, name, os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))


class Relay:
    """Copies one of a rank's streams into the cell."""

    def __init__(self, pipe: Connection, stream: Any) -> None:
        self.pipe, self._stream = pipe, stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> None:
        for _ in range(16):
            if self.pipe.closed or not self.pipe.poll():
                return
            if not (data := os.read(self.pipe.fileno(), 65536)):
                self.pipe.close()
            self._stream.write(self._decoder.decode(data, final=not data))
