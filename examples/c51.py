"""C51 (Bellemare et al., 2017): learn the distribution of each action's return, over fixed atoms.

It is a module and a loss. Replay, n-step returns, priorities, warm-up and compiling come with them.
"""

import torch
from torch import nn

import graftrl
from graftrl_nets import EpsilonGreedy, WarmUp, mlp
from graftrl_replay import OffPolicy


class C51Module(WarmUp):
    class Config(WarmUp.Config):
        atoms: graftrl.Count = 51
        """How many returns are told apart."""
        lowest: float = 0.0
        """The lowest of them."""
        highest: float = 100.0
        """The highest of them."""
        epsilon: graftrl.Probability = "1..0.02@0.2"
        """The probability of a random action."""

    def setup(self):
        config = self.config
        self.returns = nn.Buffer(torch.linspace(config.lowest, config.highest, config.atoms))
        self.net = mlp(self.obs_size, (64, 64), self.dist_size * config.atoms)

    def forward(self, batch):
        log_probs = self.net(self.flat_obs(batch)).unflatten(-1, (self.dist_size, -1)).log_softmax(-1)
        q = (log_probs.exp() * self.returns).sum(-1)
        return {"log_probs": log_probs, "dist": EpsilonGreedy(q, self.config.epsilon, batch.get("action_mask"))}


def of_action(log_probs, action):
    return log_probs.take_along_dim(action[:, None, None], 1).squeeze(1)


class C51Learner(graftrl.Learner):
    def setup(self):
        self.target = graftrl.Target(self.module, every=50)

    def target_probs(self, batch):
        """The successor's distribution, moved by reward and discount, each atom shared between its neighbours."""
        returns, after = self.module.returns, self.target(graftrl.successor(batch))
        probs = of_action(after["log_probs"], after["dist"].mode).exp()
        moved = (batch["reward"][:, None] + batch["discount"][:, None] * returns).clamp(returns[0], returns[-1])
        share = (1 - (moved[:, :, None] - returns).abs() / (returns[1] - returns[0])).clamp(min=0)
        return (probs[:, :, None] * share).sum(1)

    def loss(self, batch):
        log_probs = of_action(self.module(batch)["log_probs"], batch["action"])
        return -(self.target_probs(batch) * log_probs).sum(-1)


class C51(OffPolicy):
    defaults = {
        "module": C51Module,
        "learner": C51Learner,
        "lr": "3e-3..0",
        "capacity": 50_000,
        "batch_size": 64,
        "n_step": 3,
        "rollout_steps": 4,
        "train_every": 4,
    }


if __name__ == "__main__":
    with graftrl.make(C51, "CartPole-v1", steps=30_000, accelerate="on", seed=0) as algo:
        print(algo.train().evaluate(episodes=20))
