"""Envs in subprocesses, which fail with a named error and leave no child behind."""

import contextlib
import functools
import os
import pickle
import signal
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from graftrl.errors import GraftError
from graftrl.sending import Packer

Env = gymnasium.Env[Any, Any]


class WorkerError(GraftError):
    """An env in a subprocess raised an exception, whose traceback is in the message, or died."""


class Workers(AsyncVectorEnv):
    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        makers = [functools.partial(_make, _Sent(maker), index, os.getpid()) for index, maker in enumerate(makers)]
        # Spawned, since a fork copies locks that other threads hold. Spawning would run the user's script
        # again in each worker, so it is hidden; what the envs need from it is sent by value.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            with self._watched():
                super().__init__(makers, copy=False, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
        finally:
            sys.modules["__main__"] = main

    def reset(self, **keywords: Any) -> Any:
        with self._watched():
            return super().reset(**keywords)

    def step(self, actions: Any) -> Any:
        with self._watched():
            return super().step(actions)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        with self._watched():
            return super().call(name, *arguments, **keywords)

    def set_attr(self, name: str, values: Any) -> None:
        with self._watched():
            super().set_attr(name, values)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        with contextlib.suppress(WorkerError), self._watched():
            super().close_extras(timeout, terminate)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*ERROR: ")  # Gymnasium's copy of what the error will say.
                yield
        except (EOFError, ConnectionError):
            for process in self.processes:
                process.join(1 / len(self.processes))
            dead = [f"env {i} (exit code {p.exitcode})" for i, p in enumerate(self.processes) if not p.is_alive()]
            self._kill()
            raise WorkerError(f"The worker process of {', '.join(dead) or 'an env'} has died.") from None
        except BaseException:
            self._kill()
            raise

    def _kill(self) -> None:
        self.closed = True
        for process in getattr(self, "processes", []):
            process.kill()
            process.join()


class _Sent:
    """A maker that keeps its file names on the way to a worker."""

    def __init__(self, maker: Callable[[], Env]) -> None:
        self._maker = maker

    def __call__(self) -> Env:
        return self._maker()

    def __reduce__(self) -> Any:
        return pickle.loads, (Packer.pack(self._maker),)


class _Reporting(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Turns any exception into one that can be pickled. Gymnasium waits for ever on one that cannot."""

    def __init__(self, env: Env, index: int) -> None:
        super().__init__(env)
        self._index = index

    def reset(self, **keywords: Any) -> Any:
        return self._reported(self.env.reset, **keywords)

    def step(self, action: Any) -> Any:
        return self._reported(self.env.step, action)

    def replay(self) -> Any:
        return self._reported(self.env.get_wrapper_attr("replay"))

    def _reported(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception:
            raise WorkerError(f"Env {self._index} failed in its worker:\n{traceback.format_exc()}") from None


def _make(maker: Callable[[], Env], index: int, parent: int) -> Env:
    if os.getpid() != parent:
        # Signals meant for the run must leave its envs alive until it has saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if sys.platform != "win32":
            os.setpgrp()
    return _Reporting(maker(), index)
