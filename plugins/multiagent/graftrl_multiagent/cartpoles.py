"""Independent CartPoles as one PettingZoo env, registered as `graftrl/cartpoles-v0`."""

from typing import Any

import numpy as np
import pettingzoo
from gymnasium import Env
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Space


class CartPoles(pettingzoo.ParallelEnv):  # type: ignore[misc]
    """Each agent balances a pole of its own, and leaves when it falls or after `max_cycles` steps."""

    metadata = {"name": "cartpoles_v0", "render_modes": []}
    render_mode = None

    def __init__(self, agents: int = 2, max_cycles: int = 500) -> None:
        self._poles: dict[str, Env[Any, Any]] = {f"pole_{i}": CartPoleEnv() for i in range(agents)}
        self._max_cycles, self._cycles = max_cycles, 0
        self.possible_agents = list(self._poles)
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space[Any]:
        return self._poles[agent].observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self._poles[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            generator = np.random.default_rng(seed)
            for pole in self._poles.values():
                pole.np_random = generator
        self.agents, self._cycles = list(self._poles), 0
        return {agent: pole.reset()[0] for agent, pole in self._poles.items()}, {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        self._cycles += 1
        over = self._cycles >= self._max_cycles
        obs, rewards, terminations, truncations, infos = {}, {}, {}, dict.fromkeys(self.agents, over), {}
        for agent in self.agents:
            obs[agent], rewards[agent], terminations[agent], _, infos[agent] = self._poles[agent].step(actions[agent])
        self.agents = [] if over else [agent for agent in self.agents if not terminations[agent]]
        return obs, rewards, terminations, truncations, infos


pettingzoo.register("parallel", "graftrl/cartpoles-v0", CartPoles)
