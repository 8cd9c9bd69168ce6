"""The `Subscriber`, which handles events, and the process's one `dispatcher`, which delivers them."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from ..delivery.faults import log_errors
from ..upstream.events import Event, Loop
from ..upstream.observer import Observer

Handler = TypeVar("Handler", bound=Callable[..., None])
S = TypeVar("S", bound="Subscriber")
# A bound handler, the only loop that it hears of, and what logs its errors unless it may raise.
_Handling = tuple[Callable[[Any], None], Loop | None, log_errors | None]


class Order(enum.IntEnum):
    """A subscriber's turn at each event, from the first to the last.

    Subscribers with the same order take their turns as they subscribed.
    """

    EDITS = enum.auto()  # An agent's or a sweep's values change a config before anyone reads it.
    TRACKING = enum.auto()  # `track` chooses the output directory and starts the features.
    REPORTS = enum.auto()  # Features that only observe. They add to an evaluation before it is recorded.
    DIAGNOSIS = enum.auto()  # An error is explained before the other ranks are told of it.
    STOPPING = enum.auto()  # Early stopping counts an evaluation before a signal ends the job in that step.
    GUARDS = enum.auto()  # Pre-emption saves, and the first cause of a failure is named, before the run ends.
    RECORDING = enum.auto()  # `Job` opens runs, records into them and ends them.


def on(kind: type[Event], may_raise: bool = False) -> Callable[[Handler], Handler]:
    """Mark a subscriber's method as its handler of one kind of event.

    An `Exception` in a handler is only logged, unless `may_raise` says that it is meant for the script.
    """

    def mark(method: Handler) -> Handler:
        vars(method)["handles"] = kind, may_raise
        return method

    return mark


class Subscriber:
    """The base class of everything that handles events. A method marked with `on` is a handler:

        class PrintSaves(Subscriber):
            order = Order.REPORTS
            purpose = "print the saves"

            @on(CheckpointSaved)
            def _saved(self, event: CheckpointSaved) -> None:
                print(event.file)

        with dispatcher.including(PrintSaves()):  # `Checkpointer.save` is wrapped inside this block.
            trainer.train()

    `upstream/events.py` lists detectron2's events in their order, and `core/events.py` those about runs.
    A handler is called on the thread that caused the event. If it raises, the user gets one warning and
    training goes on, unless the handler is marked `may_raise`. Subclasses inherit handlers.
    """

    order: ClassVar[Order]
    purpose: ClassVar[str]  # Completes "Tracking could not ...".
    loop: Loop | None = None  # If it is set, events about any other loop are not heard.
    handlers: ClassVar[dict[str, tuple[type[Event], bool]]]  # What `on` was given, by the method's name.

    def __init_subclass__(cls) -> None:
        """Collect the handlers of all base classes. An override is a handler without being marked again."""
        cls.handlers = {
            name: method.handles
            for base in reversed(cls.__mro__)
            for name, method in vars(base).items()
            if hasattr(method, "handles")
        }


class Dispatcher:
    """Hands each event to the subscribers that handle it, in their `Order`.

    Of several subscribers of one class, only the latest gets events. A name of detectron2's is wrapped only
    while some subscriber handles an event that comes from it.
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
        """Hand events to the subscriber inside the block."""
        self.add(subscriber)
        try:
            yield subscriber
        finally:
            self.remove(subscriber)

    def is_heard(self, kind: type[Event]) -> bool:
        """Return whether any subscriber handles this kind of event."""
        return kind in self._handlers

    def emit(self, event: Event) -> None:
        """Call every handler of the event, and then raise the first error that was not merely logged."""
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
        """Replace the subscribers. The tables are built anew, since another thread may be in `emit`."""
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
