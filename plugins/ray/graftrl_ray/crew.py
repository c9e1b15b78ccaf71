"""`Crew`: numbered Ray actors that are replaced when they die."""

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

import graftrl
from graftrl import GraftError
from graftrl_ray import session, wire
from graftrl_ray.errors import Replaced
from graftrl_ray.host import Host

BYTES_FOR_ONE = 200_000_000
"""Less than any process needs that has imported torch."""
INLINE_BYTES = 100_000
"""Ray sends a smaller argument with the call. A larger one goes through its object store."""
CLOSING_SECONDS = 3
"""How long an actor has to close its envs before it is killed."""

_Actor: Any = ray.remote(Host)


class Crew:
    """`resident(index)` gives what makes that actor's object. `on_death` hears of each death, and may raise.

    With `gpu`, each actor has one, and it is never `own_gpu`: Ray does not know that this process uses that.
    """

    def __init__(
        self,
        role: str,
        size: int,
        resident: Callable[[int], Callable[[], Any]],
        address: str | None,
        gpu: bool,
        own_gpu: torch.device | None,
        on_death: Callable[[str, Exception], None],
    ) -> None:
        self.role, self.size, self.on_death = role, size, on_death
        self.actors: dict[int, Any] = {}
        self._resident, self._gpus = resident, int(gpu)
        self._taken = None if own_gpu is None else _gpu_name(own_gpu)
        self._told: set[str] = set()
        free = graftrl.hardware.free_memory(torch.device("cpu"))
        if address is None and not ray.is_initialized() and size * BYTES_FOR_ONE > free:
            raise GraftError(f"{size:,} {role}s need more than the {free / 1e9:.1f} GB of memory that are free here.")
        ending = contextlib.ExitStack()
        self.close = weakref.finalize(self, ending.close)
        try:
            self._local = ending.enter_context(session.connected(address))
            ending.callback(_dismiss, self.actors)
            cpus = self._reserve()
            for index, started in enumerate([self._launch(index, cpus) for index in range(size)]):
                with contextlib.suppress(Replaced):
                    self.receive(index, started)
        except BaseException:
            self.close()
            raise

    def _reserve(self) -> int:
        """The CPUs to reserve for each. Ray would wait for ever for what the cluster does not have."""
        needed, free = self._gpus * self.size + (self._taken is not None), ray.available_resources()
        if free.get("GPU", 0) < needed:
            raise GraftError(f"The {self.role}s need {needed} GPUs, and {free.get('GPU', 0):.0f} are free.")
        return int(not self._local and free.get("CPU", 0) >= self.size)

    def _launch(self, index: int, cpus: int) -> Any:
        try:
            maker = wire.pack(self._resident(index))
        except Exception as error:
            raise GraftError(f"The run's settings and classes cannot be sent to a {self.role}: {error}") from error
        self.actors[index] = _hire(num_cpus=cpus, num_gpus=self._gpus, scheduling_strategy="SPREAD")
        if self._taken and ray.get(self.actors[index].__ray_call__.remote(lambda _: _gpu_name(0))) == self._taken:
            self.actors[-1] = self.actors.pop(index)  # It stays, idle, so that no other is given that GPU.
            return self._launch(index, cpus)
        home = str(Path.home()) if self._local else None
        return self.actors[index].settle.remote([*map(os.path.abspath, sys.path)], str(Path.cwd()), home, maker)

    def send(self, index: int, method: str, *arguments: Any) -> Any:
        """Start a call. `receive` takes what this returns."""
        return self.actors[index].call.remote(method, *arguments)

    def receive(self, index: int, call: Any) -> Any:
        """The call's result. An exception in it is raised here, with the actor's traceback."""
        try:
            result, notices = ray.get(call)
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                if isinstance(error.cause, GraftError):  # It says what to mend, and is shown without a traceback.
                    raise GraftError(f"In {self.role} {index + 1}: {error.cause}") from error
                raise
            self._replace(index, error)
            raise Replaced from None
        for notice in notices:
            if notice not in self._told:  # They all have the same to say.
                self._told.add(notice)
                logging.getLogger("graftrl").warning("%s", notice)
        return result

    def _replace(self, index: int, error: Exception) -> None:
        while True:
            ray.kill(self.actors.pop(index))
            self.on_death(f"{self.role} {index + 1} of {self.size} died", error)
            # It reserves nothing, since the CPUs may have gone with their machine.
            started = self._launch(index, cpus=0)
            try:
                ray.get(started)
            except RayError as again:
                if not isinstance(again, RayTaskError):
                    error = again
                    continue
            self.receive(index, started)
            return

    def ask_all(self, method: str) -> list[Any]:
        """Each actor's answer, or None if it died."""
        answers: list[Any] = [None] * self.size
        for index, call in enumerate([self.send(index, method) for index in range(self.size)]):
            with contextlib.suppress(Replaced):
                answers[index] = self.receive(index, call)
        return answers

    @staticmethod
    def first_done(calls: Sequence[Any]) -> Any:
        return ray.wait(list(calls))[0][0]

    @staticmethod
    def for_all(message: bytes) -> Any:
        """An argument for many calls, which each machine fetches once."""
        return message if len(message) < INLINE_BYTES else ray.put(message)


def _gpu_name(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _hire(**options: Any) -> Any:
    return _Actor.options(**options).remote()


def _dismiss(actors: dict[int, Any]) -> None:
    if actors and ray.is_initialized():
        closing = [actor.call.remote("close") for actor in actors.values()]
        try:
            ray.wait(closing, num_returns=len(closing), timeout=CLOSING_SECONDS)
        finally:
            for actor in actors.values():
                ray.kill(actor)
