"""Handing events to subscribers, in a fixed order."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from ..delivery.faults import log_errors
from ..upstream.events import Event, Loop
from ..upstream.observer import Observer

Handler = TypeVar("Handler", bound=Callable[..., None])
S = TypeVar("S", bound="Subscriber")
_Handling = tuple[Callable[[Any], None], Loop | None, log_errors | None]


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
    """Hears the events for which it, or a class that it inherits from, has a method marked with `on`.

    Handlers are called on the thread that caused the event.
    """

    order: ClassVar[Order]
    purpose: ClassVar[str]  # Completes "Tracking could not ...".
    loop: Loop | None = None  # If it is set, events about any other loop are not heard.
    handlers: ClassVar[dict[str, tuple[type[Event], bool]]]  # What `on` was given, by the method's name.

    def __init_subclass__(cls) -> None:
        """Collect the marks of all base classes, so that an override without one is still a handler."""
        cls.handlers = {
            name: method.handles
            for base in reversed(cls.__mro__)
            for name, method in vars(base).items()
            if hasattr(method, "handles")
        }


class Dispatcher:
    """Hands each event to the subscribers. Of several of one class, only the latest hears.

    Upstream is wrapped only as far, and for as long, as some subscriber needs it.
    """

    def __init__(self) -> None:
        self.observer = Observer(self.emit)
        self.loops = self.observer.loops
        self._members: list[Subscriber] = []
        self._handlers: dict[type[Event], list[_Handling]] = {}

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

    def is_heard(self, kind: type[Event]) -> bool:
        return kind in self._handlers

    def emit(self, event: Event) -> None:
        """Call every handler, also after one has raised to stop the job. The first such error goes on."""
        raised: list[BaseException] = []
        for handler, only_loop, boundary in self._handlers.get(type(event), ()):
            if only_loop and getattr(event, "loop", only_loop) is not only_loop:
                continue
            try:
                handler(event)
            except BaseException as error:  # noqa: BLE001 (logged, or raised again below)
                if not (boundary and boundary.swallows(error)):
                    raised.append(error)
        if raised:
            raise raised.pop(0)

    def _set(self, members: list[Subscriber]) -> None:
        latest = {type(member): member for member in members}
        hearing = [member for member in members if member is latest[type(member)]]
        handlers: dict[type[Event], list[_Handling]] = {}
        for member in sorted(hearing, key=lambda member: member.order):
            for name, (kind, may_raise) in member.handlers.items():
                boundary = None if may_raise else log_errors(member.purpose)
                handlers.setdefault(kind, []).append((getattr(member, name), member.loop, boundary))
        self._members = members
        self._handlers = handlers
        self.observer.watch(set(handlers))


dispatcher = Dispatcher()
