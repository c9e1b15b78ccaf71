"""Small pipelines, envs and parts for the pipeline's tests."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import graftrl
from helpers import SMALL_PPO, Counting

SMALL = {name: SMALL_PPO[name] for name in ("num_envs", "rollout_steps", "hidden", "seed", "quiet")}


def pipeline(stages, env="CartPole-v1", **settings):
    return graftrl.make("pipeline", env, stages=stages, **SMALL | settings)


def one_stage(env="CartPole-v1", *, run=None, **stage):
    return pipeline({"only": {"steps": 32} | stage}, env, **run or {})


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def lean(observation):
    return int(observation[2] + observation[3] > 0)


class Bandit(gymnasium.Env):
    """Pays for action 1, and writes each action into `log`."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, log=None):
        self.log = log or (lambda action: None)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.log(int(action))
        return np.ones(1, np.float32), float(action), True, False, {}


class Advised(Counting):
    """Its expert's action is the count that it shows. At the end there is none."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(3))

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"expert_action": 0}

    def step(self, action):
        obs, _, over, _, _ = super().step(action)
        return obs.copy(), float(action), over, False, {} if over else {"expert_action": int(obs[0])}


class Recording(graftrl.RolloutBuffer):
    """Keeps the rollouts that it is given, and the size of each batch."""

    def setup(self):
        super().setup()
        self.rollouts, self.sizes = [], []

    def add(self, item, *, version=0):
        self.rollouts.append(item)
        super().add(item, version=version)

    def batches(self, *, version=0):
        for batch in super().batches(version=version):
            self.sizes.append(len(batch["weight"]))
            yield batch


class Dial(graftrl.RLModule):
    """Acts at random. Its one parameter is there to be turned."""

    def setup(self):
        self.dial = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"dist": self.distribution(self.flat_obs(batch).new_zeros(len(batch["obs"]), self.dist_size), batch)}


class Push(graftrl.Learner):
    """A gradient of `slope` on the dial, descended by plain SGD."""

    class Config(graftrl.Learner.Config):
        slope: float = 1.0

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.config.lr)

    def loss(self, batch):
        return self.config.slope * self.module.dial * torch.ones_like(batch["weight"])


class Reward(graftrl.Learner):
    """An auxiliary loss with a layer and a column of its own."""

    def setup(self):
        self.head = nn.Linear(self.module.trunk.size, 1)

    def prepare(self, rollout):
        return rollout | {"doubled": 2 * rollout["reward"]}

    def loss(self, batch):
        return (self.head(self.module(batch)["features"]).squeeze(-1) - batch["doubled"]).square()


def on_dial(stages, **settings):
    given = {"seed": 0, "quiet": True, "num_envs": 1, "rollout_steps": 4, "module": Dial}
    return graftrl.make("pipeline", Bandit, stages=stages, **given | settings)
