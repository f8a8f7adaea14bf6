"""Long steps announce themselves here. The library is silent unless a listener, such as the command line, is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


def step(title: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """`with step("Calibrating", 100) as advance:`, then `advance(n)` as units of work finish."""
    listener = _listener.get()
    return listener(title, total) if listener else nullcontext(lambda _: None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
