"""The wrapper around each env that graftrl makes. Workers import this, so it imports no torch."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from graftrl import spaces, tree
from graftrl.errors import GraftError
from graftrl.spaces import MASK

MAX_EPISODE_STEPS = 100_000
"""The longest episode that is replayed on resuming, evaluated, or collected whole."""


class Tracked(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records how to get back to the present step, and passes on only the `info` that is wanted.

    With `episodes_left` at 0 it stands still, so that an env which has done its share costs nothing.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], info_columns: Sequence[str] = (), observed_info: Sequence[str] = ()
    ) -> None:
        super().__init__(env)
        self.episodes_left = -1
        self.history_to_replay: dict[str, Any] | None = None
        self._info_columns, self._observed_info = info_columns, observed_info
        self._layout = spaces.MaskLayout(env.action_space)
        self._masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        self._start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._standing_obs: Any = None
        self.standing_info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        generator = None if seed is not None else self.np_random.bit_generator.state
        self._start, self._actions = {"seed": seed, "generator": generator}, []
        outcome: Any = self.env.reset(seed=seed, options=options)
        if not isinstance(outcome, tuple) or len(outcome) != 2 or not isinstance(outcome[1], dict):
            raise GraftError("The env's `reset` must return (observation, info), where info is a dict.")
        obs, info = outcome
        if seed is not None:
            self._check_shapes(obs)
        self._standing_obs, self.standing_info = obs, self._wanted(info)
        return obs, self.standing_info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.episodes_left == 0:
            return self._standing_obs, 0.0, False, False, self.standing_info
        if len(self._actions) <= MAX_EPISODE_STEPS:
            self._actions.append(action if isinstance(action, np.generic) else tree.map(_copy, action))
        outcome: Any = self.env.step(action)
        if len(outcome) != 5 or not isinstance(outcome[4], dict):
            raise GraftError("The env's `step` must return (observation, reward, terminated, truncated, info dict).")
        obs, reward, terminated, truncated, info = outcome
        if not isinstance(reward, float):
            reward = _number(reward)
        if terminated or truncated:
            self.episodes_left -= 1
            obs = copy.deepcopy(obs)  # The reset that follows may write into the same array.
        wanted = self._wanted(info) if info or self._masks is not None else info
        return obs, reward, terminated, truncated, wanted

    def _check_shapes(self, obs: Any) -> None:
        for path, leaf in tree.items(spaces.nest(self.observation_space)):
            try:
                given = np.asarray(tree.get(obs, path))
            except (LookupError, TypeError, ValueError):
                raise GraftError(
                    f"The env's observation is not laid out as its space, {self.observation_space}."
                ) from None
            if given.shape != leaf.shape or not np.can_cast(given.dtype, leaf.dtype, "same_kind"):
                raise GraftError(
                    f"The env gave an observation of shape {given.shape} and type {given.dtype} for {leaf}."
                )

    def _wanted(self, info: dict[str, Any]) -> dict[str, Any]:
        # A vector env merges each key of each env's info at each step, which can cost more than the env.
        wanted = {name: tree.map(np.array, info[name]) for name in self._observed_info if name in info}
        for name in self._info_columns:
            if name in info:
                wanted[name] = np.asarray(info[name], np.float32)
        if (mask := info.get(MASK) if MASK in info or self._masks is None else self._masks()) is not None:
            wanted[MASK] = self._layout.flatten(mask)
        return wanted

    def history(self) -> dict[str, Any] | None:
        """The random state before the last reset, and the actions since. None if they are too many."""
        if len(self._actions) > MAX_EPISODE_STEPS:
            return None
        actions = tree.gather(np.array, self._actions) if self._actions else None
        return self._start | {"steps": len(self._actions), "actions": actions}

    def replay(self) -> Any:
        """Follow `history_to_replay`. Returns the observation and the return that it leads to, or None."""
        history, self.history_to_replay, self.episodes_left = self.history_to_replay, None, -1
        if history is None:
            return None
        if history["generator"] is not None:
            self.np_random.bit_generator.state = history["generator"]
        obs, _ = self.reset(seed=history["seed"])
        score = 0.0
        for t in range(history["steps"]):
            obs, reward, terminated, truncated, _ = self.step(tree.map(lambda a, t=t: a[t], history["actions"]))
            if terminated or truncated:
                return None
            score += reward
        return obs, score


def _number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise GraftError(f"The env's reward must be one number, not {reward!r:.80}.") from None


def _copy(action: Any) -> Any:
    return action.copy()  # The env may write into its action.
