"""Calls a user's function many times, so that an error or a timeout touches one call alone."""

import asyncio
import inspect
import pickle
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graftrl import GraftError, Packer

ASYNC_CALLS = 64
"""Async calls in progress at once, unless `workers` says otherwise."""
TIMED_WORKERS = 2
_NOT_THE_USERS = (__package__, "asyncio", "concurrent.futures")

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Failure:
    """Stands in for the value of a call that gave none."""

    status: Literal["error", "timeout"]
    reason: str

    def info(self) -> dict[str, Any]:
        """What the result of an unscored step says."""
        return {"status": self.status, "error": self.reason, "rewards": {}}


class Caller:
    """An async function runs on an event loop of its own, and is cancelled at its timeout. A plain one runs here
    or, given a timeout or several workers, in other processes, since only a process can be stopped."""

    def __init__(self, function: Callable[..., Any], timeout: float | None = None, workers: int | None = None) -> None:
        self.function, self.timeout, self.workers = function, timeout, workers
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._releases: list[Callable[[], Any]] = [weakref.finalize(self, _stop_workers, self._idle)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.function, self.timeout, self.workers)

    def __call__(self, calls: Sequence[Arguments]) -> list[Any]:
        """The value, or a `Failure`, for each tuple of arguments."""
        if any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__))):
            return self._await(lambda arguments: self.function(*arguments), calls)
        if self.timeout is None and (self.workers or 1) == 1:
            values = [_guarded(self.function, arguments) for arguments in calls]
            pending = [value for value in values if inspect.isawaitable(value)]  # As from a lambda around an async one.
            awaited = iter(self._await(lambda awaitable: awaitable, pending) if pending else ())
            return [next(awaited) if inspect.isawaitable(value) else value for value in values]
        with ThreadPoolExecutor(self.workers or TIMED_WORKERS) as threads:
            return list(threads.map(self._in_worker, calls))

    def _await(self, start: Callable[[Any], Any], calls: Sequence[Any]) -> list[Any]:
        async def one(call: Any, room: asyncio.Semaphore) -> Any:
            async with room:
                try:
                    async with asyncio.timeout(self.timeout) as limit:
                        return await start(call)
                except (Exception, SystemExit) as error:  # The latter would stop the loop, and leave us waiting.
                    return self._timed_out() if limit.expired() else _failed(error)

        async def each() -> list[Any]:
            room = asyncio.Semaphore(self.workers or ASYNC_CALLS)
            return await asyncio.gather(*(one(call, room) for call in calls))

        if self._loop is None:
            # One loop for all calls, since clients stay bound to theirs; in a thread, since a notebook has its own.
            loop = self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_loop, args=(loop,), daemon=True).start()
            self._releases.append(weakref.finalize(self, loop.call_soon_threadsafe, loop.stop))
        return asyncio.run_coroutine_threadsafe(each(), self._loop).result()

    def _in_worker(self, arguments: Arguments) -> Any:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._new_worker()
        try:
            value = worker.submit(_call_installed, arguments).result(self.timeout)
        except Exception as error:
            worker.shutdown(kill_workers=True)
            return self._timed_out() if isinstance(error, TimeoutError) else _failed(error)
        self._idle.put(worker)
        return value

    def _new_worker(self) -> Any:
        """A process that has loaded the function, so that starting it does not count against a timeout."""
        import loky

        worker = loky.ProcessPoolExecutor(1)
        try:
            worker.submit(_install, Packer.pack(self.function)).result()
        except Exception as error:
            worker.shutdown(kill_workers=True)
            raise GraftError(
                f"With a timeout or workers, {self.function!r:.80} runs in another process, but it cannot be sent "
                f"there ({_failed(error).reason}). Make it async, or leave those settings out."
            ) from error
        return worker

    def _timed_out(self) -> Failure:
        return Failure("timeout", f"it was stopped after {self.timeout:g} seconds")

    def close(self) -> None:
        """Free the workers and the loop. A later call starts new ones."""
        _stop_workers(self._idle)
        if self._loop is not None:
            self._releases.pop()()
            self._loop = None


_installed: list[Callable[..., Any]] = []


def _install(pickled: bytes) -> None:
    _installed.append(pickle.loads(pickled))
    getattr(_installed[0], "warm_up", lambda: None)()


def _call_installed(arguments: Arguments) -> Any:
    try:
        value = _installed[0](*arguments)
        return asyncio.run(value) if inspect.iscoroutine(value) else value
    except (Exception, SystemExit) as error:  # The latter would be raised again in the caller, and end it.
        return _failed(error)


def _guarded(function: Callable[..., Any], arguments: Arguments) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return _failed(error)


def _failed(error: BaseException) -> Failure:
    """It says in which line of the user's code the error came up, since no traceback is shown."""
    frames = traceback.walk_tb(error.__traceback__)
    theirs = ((frame, line) for frame, line in frames if frame.f_globals.get("__package__") not in _NOT_THE_USERS)
    place = next((f" ({Path(frame.f_code.co_filename).name}, line {line})" for frame, line in theirs), "")
    return Failure("error", f"{type(error).__name__}: {error}{place}")


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop_workers(idle: queue.LifoQueue[Any]) -> None:
    while not idle.empty():
        idle.get().shutdown(kill_workers=True)
