"""PettingZoo's two kinds of env behind one interface, which can also replay an episode in progress."""

import abc
import collections
import zlib
from typing import Any

import numpy as np

import graftrl
from graftrl import GraftError, tree

Event = tuple[Any, Any, dict[str, Any], float, bool, bool]
"""What an agent learns when its turn comes or its episode ends: the agent, its observation and info, the reward
since it last acted, terminated and truncated. At an end the observation is a copy, or None if there was none."""

NO_INFO: dict[str, Any] = {}


class Game(abc.ABC):
    """Each agent whose event is not an end acts in the next step. When there is none, the episode is over."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.length = 0
        self.events: list[Event] = []
        self._seed = 0
        self._moves: list[dict[Any, Any]] = []

    @abc.abstractmethod
    def _reset(self, seed: int) -> list[Event]: ...

    @abc.abstractmethod
    def _step(self, actions: dict[Any, Any]) -> list[Event]: ...

    def reset(self, seed: int) -> None:
        self.length, self._seed, self._moves = 0, seed, []
        self.events = self._reset(seed)
        if not self.due():
            raise GraftError("The env has no agent to act after a reset.")

    def step(self, actions: dict[Any, Any]) -> None:
        self.length += 1
        if self.length <= graftrl.MAX_EPISODE_STEPS:
            self._moves.append(actions)
        self.events = self._step(actions)

    def due(self) -> list[Event]:
        return [event for event in self.events if not (event[4] or event[5])]

    def history(self) -> dict[str, Any] | None:
        """The episode's seed and each agent's actions. None if they are too many."""
        if self.length > graftrl.MAX_EPISODE_STEPS:
            return None
        moves = collections.defaultdict(list)
        for actions in self._moves:
            for agent, action in actions.items():
                moves[str(agent)].append(action)
        actions = {agent: tree.gather(np.array, own) for agent, own in moves.items()}
        return {"seed": self._seed, "length": self.length, "actions": actions, "reached": self._digest()}

    def replay(self, history: dict[str, Any] | None) -> bool:
        """Follow a history. Returns whether it led to the same observations as before."""
        if history is None:
            return False
        self.reset(history["seed"])
        taken: collections.Counter[str] = collections.Counter()
        for _ in range(history["length"]):
            actions = {}
            for agent, *_ in self.due():
                own, turn = history["actions"].get(str(agent)), taken[str(agent)]
                if own is None or turn == len(tree.leaves(own)[0]):
                    return False
                actions[agent] = tree.map(lambda column, turn=turn: column[turn], own)
                taken[str(agent)] += 1
            if not actions:
                return False
            self.step(actions)
        return bool(self._digest() == history["reached"])

    def _digest(self) -> int:
        seen = [np.asarray(leaf) for agent, obs, *_ in self.due() for leaf in (str(agent), *tree.leaves(obs))]
        return zlib.crc32(b"".join(array.tobytes() for array in seen))


class ParallelGame(Game):
    def _reset(self, seed: int) -> list[Event]:
        obs, infos = self.env.reset(seed=seed)
        return [(agent, obs.get(agent), infos.get(agent, NO_INFO), 0.0, False, False) for agent in self.env.agents]

    def _step(self, actions: dict[Any, Any]) -> list[Event]:
        # In the env's order of agents, and as a copy, since an env may rely on the one and change the other.
        actions = {agent: actions[agent] for agent in self.env.agents if agent in actions}
        observations, rewards, terminations, truncations, infos = self.env.step(dict(actions))
        present = dict.fromkeys(self.env.agents)
        events = []
        for agent in actions | present:
            obs, truncated = observations.get(agent), truncations.get(agent, False)
            terminated = terminations.get(agent, False) or not (truncated or agent in present)
            if terminated or truncated:
                if agent not in actions:
                    continue
                obs = _copy(obs)
            events.append((agent, obs, infos.get(agent, NO_INFO), rewards.get(agent, 0.0), terminated, truncated))
        return events


class TurnGame(Game):
    """A step is one live agent's move. The empty moves that retire finished agents are not counted."""

    def _reset(self, seed: int) -> list[Event]:
        self.env.reset(seed=seed)
        self._playing: dict[Any, None] = {}
        return self._until_turn()

    def _step(self, actions: dict[Any, Any]) -> list[Event]:
        [(agent, action)] = actions.items()
        self._playing[agent] = None
        self.env.step(action)
        return self._until_turn()

    def _until_turn(self) -> list[Event]:
        env = self.env
        events: list[Event] = []
        while env.agents:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                return [*events, (agent, obs, info, reward, False, False)]
            if any(agent == event[0] for event in events):
                raise GraftError(f"The env did not remove {agent!r} at its last step, as `_was_dead_step` does.")
            events.append((agent, _copy(obs), info, reward, terminated, truncated))
            self._playing.pop(agent, None)
            env.step(None)
        return events + [(agent, None, NO_INFO, 0.0, True, False) for agent in self._playing]


def _copy(obs: Any) -> Any:
    """The reset that follows an end may write into the same arrays."""
    return None if obs is None else tree.map(np.array, obs)
