"""Small PettingZoo envs, and small runs on them."""

import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

from helpers import VECTOR, small_ppo

TWO = spaces.Discrete(2)


def run(env, **settings):
    return small_ppo(env, **{"collector": "pettingzoo", "normalize": False} | settings)


def rows_of(rollout, *names):
    """The valid rows as tuples of plain values, lane after lane."""
    valid = rollout["valid"].T
    columns = [rollout[name].transpose(0, 1)[valid] for name in names]
    return list(zip(*[column.reshape(len(column), -1)[:, 0].tolist() for column in columns], strict=True))


def collected(algo, rollouts, *names):
    rows = {}
    for _ in range(rollouts):
        for policy, rollout in algo.collector.collect(algo.module).items():
            rows.setdefault(policy, []).extend(rows_of(rollout, *names))
    return rows


class Plain:
    metadata = {}

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return TWO


class Stays(Plain, pettingzoo.ParallelEnv):
    """Each agent acts from its first step to its last, and is truncated there if `truncate` names it.

    After t steps the ith agent sees and earns 100·i + t, always in the same array.
    """

    def __init__(self, stays, truncate=()):
        self.stays, self.truncate = stays, truncate
        self.possible_agents = list(stays)
        self.arrays = {agent: np.zeros(1, np.float32) for agent in stays}

    def look(self, agents):
        for agent in agents:
            self.arrays[agent][0] = 100 * self.possible_agents.index(agent) + self.t
        return {agent: self.arrays[agent] for agent in agents}

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = [agent for agent, (first, _) in self.stays.items() if first == 1]
        return self.look(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        self.agents = [agent for agent, (first, last) in self.stays.items() if first <= self.t + 1 <= last]
        obs = self.look([*actions, *self.agents])
        over = {agent: agent not in self.agents for agent in obs}
        return (
            obs,
            {agent: float(obs[agent][0]) if agent in actions else 0.0 for agent in obs},
            {agent: over[agent] and agent not in self.truncate for agent in obs},
            {agent: over[agent] and agent in self.truncate for agent in obs},
            {agent: {"cost": self.t / 2} for agent in obs},
        )


class Turns(Plain, pettingzoo.AECEnv):
    """Follows `moves`: who acts, what they see, and the rewards after it. At the end all see -1."""

    def __init__(self, moves):
        self.moves = moves
        self.possible_agents = sorted({agent for agent, _, _ in moves})

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.moves[0][0]

    def observe(self, agent):
        return np.array([self.moves[self.t][1] if self.t < len(self.moves) else -1], np.float32)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | self.moves[self.t][2]
        self._accumulate_rewards()
        self.t += 1
        if self.t < len(self.moves):
            self.agent_selection = self.moves[self.t][0]
        else:
            self.terminations = dict.fromkeys(self.agents, True)


class Strangers(Plain, pettingzoo.ParallelEnv):
    """Episodes of one step, with two agents whose names never come again."""

    count = 0

    def reset(self, seed=None, options=None):
        self.count += 2
        self.agents = [f"guest_{self.count}", f"guest_{self.count + 1}"]
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.agents = []
        return dict.fromkeys(actions, np.zeros(1, np.float32)), actions, dict.fromkeys(actions, True), {}, {}


class Cues(pettingzoo.ParallelEnv):
    """Each agent earns 1 for naming the cue that it sees, or if it is a `contrary`, the next one.

    A `wide` agent sees two more numbers. The third of the three actions of a `masked` one is never legal.
    """

    metadata = {}

    def __init__(self, agents=("same_0", "contrary_0"), length=5):
        self.possible_agents, self.length = list(agents), length
        self.state_space = spaces.Box(0, 1, (len(agents),), np.float32)

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (4 if "wide" in agent else 2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3 if "masked" in agent else 2)

    def state(self):
        return np.array(list(self.cues.values()), np.float32)

    def deal(self):
        self.cues = {agent: self.rng.integers(2) for agent in self.possible_agents}
        obs = {a: np.eye(4 if "wide" in a else 2, dtype=np.float32)[cue] for a, cue in self.cues.items()}
        return obs, {a: {"action_mask": np.array([1, 1, 0], np.int8)} if "masked" in a else {} for a in obs}

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.deal()

    def step(self, actions):
        assert set(actions.values()) <= {0, 1}
        self.t += 1
        rewards = {a: float(action == (self.cues[a] + ("contrary" in a)) % 2) for a, action in actions.items()}
        obs, infos = self.deal()
        over = self.t == self.length
        self.agents = [] if over else self.agents
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, over), infos


def always_one(turn):
    return 1


def by_name(agent):
    return agent


def flatten(space):
    return torch.nn.Flatten()
