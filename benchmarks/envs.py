"""Cheap envs that put the load on the library: Atari-sized images, a board game's masks, hidden velocities."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Frames(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)

    def __init__(self):
        self.frames = np.random.default_rng(0).integers(256, size=(64, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        return self.frames[self.t % 64], float(action == self.t % 6), self.t == 200, False, {}


class Board(gymnasium.Env):
    """Fill 32 of 64 squares, each once. A square pays its own random worth."""

    observation_space, action_space = spaces.Box(0, 1, (64,)), spaces.Discrete(64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.worth, self.free, self.t = self.np_random.random(64, np.float32), np.ones(64, bool), 0
        return self.worth * self.free, {}

    def action_masks(self):
        return self.free

    def step(self, action):
        self.free[action] = False
        self.t += 1
        return self.worth * self.free, float(self.worth[action]), self.t == 32, False, {}


def cartpole_without_velocities():
    positions = spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], positions)


class Sensors(gymnasium.Env):
    """A Dict observation of `keys` vectors of four numbers."""

    action_space = spaces.Discrete(4)

    def __init__(self, keys):
        self.observation_space = spaces.Dict({f"sensor_{i}": spaces.Box(-1, 1, (4,)) for i in range(keys)})
        self.readings = [self.observation_space.sample() for _ in range(16)]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.readings[0], {}

    def step(self, action):
        self.t += 1
        return self.readings[self.t % 16], float(action == self.t % 4), self.t == 200, False, {}
