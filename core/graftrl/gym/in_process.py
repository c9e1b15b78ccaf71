"""Envs in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from graftrl import spaces, tree
from graftrl.errors import GraftError
from graftrl.gym.tracked import Tracked


class InProcess(SyncVectorEnv):
    """Gymnasium's, with a leaner `step`: its own costs as much as a small env, even for one that stands still."""

    def __init__(self, makers: Sequence[Callable[[], Tracked]]) -> None:
        super().__init__(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        self._plain = not isinstance(spaces.nest(self.single_observation_space), dict | tuple)
        self._unpaid, self._nobody = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        self._nobody.flags.writeable = False  # Most steps end no episode, and share this.
        self._shape = self.single_observation_space.shape

    def step(self, actions: Any) -> Any:
        rewards, terminations, truncations = self._unpaid.copy(), self._nobody, self._nobody
        infos: dict[str, Any] = {}
        each = actions if isinstance(actions, np.ndarray) else list(iterate(self.action_space, actions))
        env: Any
        for i, env in enumerate(self.envs):
            if env.episodes_left == 0:
                info = env.standing_info
            else:
                obs, rewards[i], terminated, truncated, info = env.step(each[i])
                if terminated or truncated:
                    if terminations is self._nobody:
                        terminations, truncations = terminations.copy(), truncations.copy()
                    terminations[i], truncations[i] = terminated, truncated
                    infos = self._add_info(infos, {"final_obs": obs} | ({"final_info": info} if info else {}), i)
                    obs, info = env.reset()
                if self._plain and getattr(obs, "shape", None) == self._shape:
                    self._observations[i] = obs
                else:
                    tree.map(lambda rows, value, i=i: _put(rows, i, value), self._observations, obs)
            if info:
                infos = self._add_info(infos, info, i)
        return self._observations, rewards, terminations, truncations, infos


def _put(rows: np.ndarray, i: int, value: Any) -> None:
    if np.shape(value) != rows.shape[1:]:
        raise GraftError(f"Env {i} gave an observation of shape {np.shape(value)}, not its space's {rows.shape[1:]}.")
    rows[i] = value
