"""Holds SIGINT and SIGTERM back until an iteration has ended, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from graftrl.errors import notify


@contextlib.contextmanager
def deferred(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` at the first signal, and raise it after the block. A second is raised at once."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if received:
            _raise(number)
        received.append(number)
        on_signal()
        notify("stopping at the end of this iteration. Interrupt again to stop at once.")

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        if callable(handler := previous[signal.Signals(received[0])]):
            handler(received[0], None)
        _raise(received[0])


def _raise(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
