"""Decides which functions run compiled, and falls back to eager with one line that says why."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

import torch

from graftrl.errors import GraftError, notify

Mode = Literal["auto", "on", "off"]

BREAK_EVEN_UPDATES = 20_000
BREAK_EVEN_FORWARDS = 80_000
"""`auto` compiles what will be called this often. The calls then save about what compiling costs."""


class Uncapturable(Exception):
    """Says why a function must run eagerly."""


class Tail(Protocol):
    """What follows a function and is beyond Dynamo: the backward pass and the optimiser."""

    def __call__(self, result: Any, /) -> Any:
        """Run eagerly."""

    def tensors(self) -> Any:
        """A nest of every tensor that it reads or writes."""

    def constants(self) -> str:
        """All else that it depends on. A capture is stale once this changes."""

    def trace(self, result: Any, tensors: Any, /) -> Any:
        """Run on stand-ins for `tensors()`, without branching on their values."""


class Accelerator:
    """One run's choices of what to compile. They depend on counts of calls, never on the clock or the cache."""

    def __init__(self, mode: Mode = "off") -> None:
        self.mode = mode
        self.interrupted = False
        self.chosen: dict[str, bool] = {}
        self.calls: collections.Counter[str] = collections.Counter()
        self.spell: object = None
        """Stands for a stretch of time in which no Python state changes. None outside such a stretch."""
        self._break_even: dict[str, int] = {}
        self._owner = ""

    @contextlib.contextmanager
    def owned_by(self, owner: str) -> Iterator[None]:
        """Captures made in this block are counted and chosen apart from others of the same name."""
        outer, self._owner = self._owner, f" of {owner}{self._owner}"
        try:
            yield
        finally:
            self._owner = outer

    def capture(
        self, name: str, function: Callable[[Any], Any], enter: Callable[[], None], tail: Tail | None = None
    ) -> "Captured":
        """`function`, then `tail`, as one callable. `enter` sets up for Python to run: train or eval mode."""
        name += self._owner
        self._break_even[name] = BREAK_EVEN_FORWARDS if tail is None else BREAK_EVEN_UPDATES
        return Captured(self, name, function, enter, tail)

    def compiles(self, name: str) -> bool:
        return self.mode == "on" or (self.mode == "auto" and self.chosen.get(name, False))

    def review(self, iterations_left: float) -> None:
        """After an iteration, choose to compile what the rest of the run will call often enough."""
        for name, calls in self.calls.items():
            if calls * iterations_left >= self._break_even[name]:
                self.chosen.setdefault(name, True)
        self.calls.clear()

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        """Promise that only tensors change in this block, so that a capture is checked once, not at each call."""
        outer = self.spell
        self.spell = outer or object()
        try:
            yield
        finally:
            if outer is None:
                self.spell = None

    def doubt(self) -> None:
        """Code has run that may have changed anything, so check each capture again."""
        if self.spell is not None:
            self.spell = object()

    def give_up(self, name: str, error: Exception) -> None:
        if self.interrupted:  # The signal has killed the compiler, which says nothing about the function.
            raise KeyboardInterrupt from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = lines[0] if lines else type(error).__name__
        if self.mode == "on":
            raise GraftError(f"accelerate=on, but {name} cannot be captured: {reason}") from error
        notify(f"{name} runs eagerly: {reason}")
        self.chosen[name] = False


class Captured:
    """Within `Accelerator.steady`, a call with the same object as the last (refilled in place) skips all checks."""

    def __init__(
        self,
        accelerator: Accelerator,
        name: str,
        function: Callable[[Any], Any],
        enter: Callable[[], None],
        tail: Tail | None,
    ) -> None:
        self._accelerator, self._name = accelerator, name
        self._function, self._enter, self._tail = function, enter, tail
        self._tracer: Any = None
        self._last: tuple[object, Any, Callable[[], Any]] | None = None

    @property
    def compiled(self) -> bool:
        return self._accelerator.compiles(self._name)

    def __call__(self, argument: Any) -> Any:
        accelerator, last = self._accelerator, self._last
        if last is not None and last[0] is accelerator.spell and last[1] is argument:
            return last[2]()
        self._last = None
        self._enter()
        with torch.set_grad_enabled(self._tail is not None):
            if self.compiled and (run := self._bind(argument)) is not None:
                if accelerator.spell is not None:
                    self._last = accelerator.spell, argument, run
                return run()
            accelerator.calls[self._name] += 1
            result = self._function(argument)
            return result if self._tail is None else self._tail(result)

    def _bind(self, argument: Any) -> Callable[[], Any] | None:
        try:
            if self._tracer is None:
                # Imported here: it is slow, and leans on parts of torch that may have moved.
                from graftrl.capture.tracer import Tracer

                self._tracer = Tracer(self._name, self._function, self._tail)
            run: Callable[[], Any] = self._tracer.bind(argument)
        except Exception as error:
            self._accelerator.give_up(self._name, error)
            return None
        return run
