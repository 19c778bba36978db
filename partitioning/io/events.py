"""Typed events, by which working code tells what it has done without knowing of terminals, dashboards or Ray.

An event is a frozen dataclass. Those of Ray's first worker are sent on to the driver, and emitted there again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar


class Event:
    """The base of all events."""


E = TypeVar("E", bound=Event)

_listeners: list[tuple[type[Event], Callable[[Any], object]]] = []


def emit(event: Event) -> None:
    """Calls each listener to this kind of event, on the calling thread. An error of a listener reaches the caller."""
    for kind, listener in list(_listeners):  # another thread may add or remove one meanwhile
        if isinstance(event, kind):
            listener(event)


@contextlib.contextmanager
def listening(kind: type[E], listener: Callable[[E], object]) -> Iterator[None]:
    """Calls `listener` with each event of the class `kind` that this process emits while the block runs."""
    entry = (kind, listener)
    _listeners.append(entry)
    try:
        yield
    finally:
        _listeners.remove(entry)
