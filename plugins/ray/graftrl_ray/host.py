"""`Host`: the Ray actor. It holds one worker or learner, and calls its methods."""

import contextlib
import logging.handlers
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle


class Host:
    def __init__(self) -> None:
        self._resident: Any = None
        self._notices = logging.handlers.BufferingHandler(sys.maxsize)
        logger = logging.getLogger("graftrl")
        logger.addHandler(self._notices)
        logger.propagate = False

    def settle(self, path: list[str], folder: str, home: str | None, maker: bytes) -> tuple[None, list[str]]:
        """Make the resident, which finds modules and files as the run's process does, if this machine has them."""
        sys.path += [entry for entry in path if entry not in sys.path]
        with contextlib.suppress(OSError):
            os.chdir(folder)
        if home is not None:
            os.environ["HOME"] = home
        with _sendable_errors():
            self._resident = pickle.loads(maker)()
        return self._reply(None)

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """The method's result, and what graftrl had to tell the user meanwhile."""
        with _sendable_errors():
            return self._reply(getattr(self._resident, method)(*arguments))

    def _reply(self, result: Any) -> tuple[Any, list[str]]:
        notices = [record.getMessage() for record in self._notices.buffer]
        self._notices.flush()
        return result, notices


@contextlib.contextmanager
def _sendable_errors() -> Iterator[None]:
    """An exception that does not survive pickling would arrive as one of Ray's own, like the actor's death."""
    try:
        yield
    except Exception as error:
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise
