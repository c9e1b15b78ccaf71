"""`MultiStepEnv`: a conversation, with a reward for each reply."""

import abc
import asyncio
import copy
import inspect
import random
from collections.abc import Awaitable
from typing import Any

from graftrl import GraftError
from graftrl_text import rewards
from graftrl_text.dataset import Problem
from graftrl_text.messages import Messages, Observation, StepResult, as_messages


class MultiStepEnv(abc.ABC):
    """One episode at a time. A subclass writes `begin` and `respond`, and keeps its state in its own attributes.

    Draw from `self.rng`, so that a seed gives one episode: a group's episodes are compared from the same start.
    """

    max_steps = 10
    """Replies in an episode, after which it is truncated."""
    system_prompt: str | None = None

    rng: random.Random
    history: Messages
    problem: Problem | None = None
    """The dataset's problem for this episode, if there is a dataset."""
    steps = 0
    _running = False

    def __init__(self, max_steps: int | None = None, system_prompt: str | None = None) -> None:
        if max_steps is not None:
            self.max_steps = max_steps
        if system_prompt is not None:
            self.system_prompt = system_prompt

    def begin(self) -> Any:
        """Set up an episode, and return its first text or messages: by default the problem's."""
        if self.problem is None:
            raise GraftError(f"{type(self).__name__} needs data, or a `begin` method that gives its first message.")
        return self.problem.messages

    @abc.abstractmethod
    def respond(self, reply: str) -> tuple[Any, Any, bool] | Awaitable[tuple[Any, Any, bool]]:
        """The env's next text or messages, the reward (a number, named parts, or None), and whether it is over.

        It may be async.
        """

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> Observation:
        if not (isinstance(self.max_steps, int) and self.max_steps >= 1):
            raise GraftError(f"max_steps must be a whole number of at least 1, not {self.max_steps!r}.")
        if seed is not None or not hasattr(self, "rng"):
            self.rng = random.Random(seed)
        self.problem, self.steps = problem, 0
        self.history = as_messages(self.begin(), self.system_prompt)
        self._running = True
        return Observation(copy.deepcopy(self.history))

    def step(self, reply: str) -> StepResult:
        response = self._response(reply)
        return self._result(asyncio.run(response) if inspect.iscoroutine(response) else response)

    async def step_async(self, reply: str) -> StepResult:
        """`step`, for an async `respond` where an event loop is running already."""
        response = self._response(reply)
        return self._result(await response if inspect.isawaitable(response) else response)

    def _response(self, reply: str) -> Any:
        if not self._running:
            raise GraftError("No episode is running. Call `reset` first.")
        if not isinstance(reply, str):
            raise GraftError(f"A reply must be text, not {reply!r:.80}.")
        self.history.append({"role": "assistant", "content": reply})
        self.steps += 1
        return self.respond(reply)

    def _result(self, response: Any) -> StepResult:
        if not (isinstance(response, tuple) and len(response) == 3):
            raise GraftError(f"`respond` must return (message, reward, over), not {response!r:.80}.")
        message, reward, terminated = response
        parts = rewards.parts_of(reward)
        if message is not None or not terminated:
            self.history += as_messages(message)
        truncated = not terminated and self.steps >= self.max_steps
        self._running = not (terminated or truncated)
        observation = Observation(copy.deepcopy(self.history))
        return StepResult(rewards.total(parts), {"rewards": parts}, bool(terminated), truncated, observation)

    def close(self) -> None:  # noqa: B027
        """Free what an episode has held."""
