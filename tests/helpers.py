"""Small envs, hand-made batches and comparisons that several test files use."""

import subprocess
import sys

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import graftrl

SMALL_PPO = {
    "steps": 256,
    "num_envs": 2,
    "rollout_steps": 16,
    "batch_size": 16,
    "epochs": 2,
    "hidden": 8,
    "seed": 0,
    "quiet": True,
}
VECTOR = spaces.Box(-np.inf, np.inf, (1,), np.float32)


def small_ppo(env="CartPole-v1", **settings):
    """Settings given as `...` are left out."""
    return graftrl.make("ppo", env, **{k: v for k, v in (SMALL_PPO | settings).items() if v is not ...})


def rollout_of(reward, terminated=None, truncated=None, valid=None, gamma=1.0):
    """A `[T, 1]` rollout."""

    def flags(values, default):
        return torch.tensor([default] * len(reward) if values is None else values).bool()[:, None]

    terminated, valid = flags(terminated, False), flags(valid, True)
    return {
        "reward": torch.tensor(reward).float()[:, None],
        "terminated": terminated,
        "truncated": flags(truncated, False),
        "valid": valid,
        "weight": valid.float(),
        "discount": gamma * ~terminated,
    }


def assert_same_state(first, second, path=""):
    """Bit for bit, through any nest of tensors, arrays and plain data."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), path
        for key in first.keys() - {"seconds"}:
            assert_same_state(first[key], second[key], f"{path}/{key}")
    elif isinstance(first, list | tuple):
        for i, pair in enumerate(zip(first, second, strict=True)):
            assert_same_state(*pair, f"{path}/{i}")
    else:
        assert np.array_equal(first, second), path


def cli(*arguments, cwd=None, **options):
    command = [sys.executable, "-m", "graftrl", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


class Counting(gymnasium.Env):
    """Counts from 0 to `length` with a reward of 1 a step, reusing one array, and keeps its actions."""

    observation_space = VECTOR

    def __init__(self, length=3, truncate=False, action_space=None):
        self.length, self.truncate = length, truncate
        self.action_space = action_space or spaces.Discrete(2)
        self.count = np.zeros(1, np.float32)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        over = bool(self.count[0] >= self.length)
        cost = 0 if self.count[0] == 1 else float(self.count[0]) / 4
        return self.count, 1.0, over and not self.truncate, over and self.truncate, {"cost": cost}


class Sampling(gymnasium.Env):
    """Shows samples of any space, and fails on an action outside its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observe(), self.np_random.normal(), self.np_random.random() < 0.3, False, {}


class Logits(graftrl.RLModule):
    """A policy whose logits are its observation."""

    def setup(self):
        self.bias = torch.nn.Parameter(torch.zeros(self.dist_size))

    def forward(self, batch):
        return {"dist": self.distribution(self.flat_obs(batch) + self.bias, batch)}


class Line(graftrl.RLModule):
    """`value = slope · obs`, with the slope at 0."""

    def __init__(self):
        super().__init__(graftrl.Spaces(VECTOR, spaces.Discrete(2)))

    def setup(self):
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"value": self.slope * batch["obs"][:, 0]}
