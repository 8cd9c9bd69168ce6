"""Handing events to subscribers, in a fixed order."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from ..delivery.faults import log_errors
from ..upstream.events import Event
from ..upstream.observer import Observer

Handler = TypeVar("Handler", bound=Callable[..., None])
S = TypeVar("S", bound="Subscriber")


class Order(enum.IntEnum):
    """Who hears of an event first. Subscribers of one kind hear in the order in which they subscribed."""

    EDITS = enum.auto()  # They change a config before anyone reads it.
    TRACKING = enum.auto()  # The block says where things go.
    REPORTS = enum.auto()  # They add to an evaluation before it is recorded.
    DIAGNOSIS = enum.auto()  # It explains an error before other ranks are told of it.
    STOPPING = enum.auto()  # It counts an evaluation before a signal ends the job in the same step.
    GUARDS = enum.auto()  # They save, and name the first cause, before the run ends.
    RECORDING = enum.auto()


def on(kind: type[Event], may_raise: bool = False) -> Callable[[Handler], Handler]:
    """Mark a subscriber's method as its handler of one kind of event.

    An `Exception` in a handler is only logged, unless `may_raise` says that it is meant for the script.
    """

    def mark(method: Handler) -> Handler:
        vars(method)["handles"] = kind, may_raise
        return method

    return mark


class Subscriber:
    """A feature. Its methods that are marked with `on` are called on the thread that caused the event."""

    order: ClassVar[Order]
    purpose: ClassVar[str]  # Completes "Tracking could not ...".


class Subscribers:
    """Upstream is wrapped only as far, and for as long, as some subscriber needs it."""

    def __init__(self) -> None:
        self.observer = Observer(self.emit)
        self._members: list[Subscriber] = []
        self._handlers: dict[type[Event], list[tuple[Callable[[Any], None], log_errors | None]]] = {}

    def add(self, subscriber: Subscriber) -> None:
        if subscriber not in self._members:
            self._set([*self._members, subscriber])

    def remove(self, subscriber: Subscriber) -> None:
        if subscriber in self._members:
            self._set([member for member in self._members if member is not subscriber])

    @contextmanager
    def including(self, subscriber: S) -> Iterator[S]:
        self.add(subscriber)
        try:
            yield subscriber
        finally:
            self.remove(subscriber)

    def find(self, kind: type[S]) -> S | None:
        """Return the subscriber of this class that came last."""
        return next((member for member in reversed(self._members) if isinstance(member, kind)), None)

    def handle(self, kind: type[Event]) -> bool:
        return kind in self._handlers

    def emit(self, event: Event) -> None:
        """Call every handler, also after one has raised to stop the job. The first such error goes on."""
        raised: list[BaseException] = []
        for handler, boundary in self._handlers.get(type(event), ()):
            try:
                handler(event)
            except BaseException as error:  # noqa: BLE001 (logged, or raised again below)
                if not (boundary and boundary.swallows(error)):
                    raised.append(error)
        if raised:
            raise raised.pop(0)

    def _set(self, members: list[Subscriber]) -> None:
        handlers: dict[type[Event], list[Any]] = {}
        for member in sorted(members, key=lambda member: member.order):
            for name, method in vars(type(member)).items():
                if kind_and_mode := getattr(method, "handles", None):
                    kind, may_raise = kind_and_mode
                    boundary = None if may_raise else log_errors(member.purpose)
                    handlers.setdefault(kind, []).append((getattr(member, name), boundary))
        self._members, self._handlers = members, handlers
        self.observer.watch(set(handlers))
