"""Steps many multi-step envs side by side, so that an error or a timeout ends one episode alone."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from graftrl_text.calls import Caller, Failure
from graftrl_text.messages import StepResult
from graftrl_text.multi_step import MultiStepEnv

Turn = tuple[StepResult, dict[str, Any]]
"""A step's result, and the env's attributes after it, since a worker process steps a copy."""


class Turns:
    def __init__(self, kind: type[MultiStepEnv], timeout: float | None, workers: int | None) -> None:
        # With the class in its function, a worker does the env's imports before the clock starts.
        step = _step_async if inspect.iscoroutinefunction(kind.respond) else functools.partial(_step, kind)
        self._caller = Caller(step, timeout, workers)

    def __call__(self, envs: Sequence[MultiStepEnv], replies: Sequence[str]) -> list[StepResult]:
        return list(map(_taken, envs, self._caller(list(zip(envs, replies, strict=True)))))

    def close(self) -> None:
        self._caller.close()


def _step(_: type[MultiStepEnv], env: MultiStepEnv, reply: str) -> Turn:
    return env.step(reply), vars(env)


async def _step_async(env: MultiStepEnv, reply: str) -> Turn:
    return await env.step_async(reply), vars(env)


def _taken(env: MultiStepEnv, turn: Turn | Failure) -> StepResult:
    if isinstance(turn, Failure):
        return StepResult(None, turn.info(), terminated=False, truncated=True)
    result, env.__dict__ = turn
    return result
