"""Your own network and your own loss. Collection, batching, weights, checkpoints and compiling come with them."""

from torch import nn

import graftrl


class Policy(graftrl.RLModule):
    def setup(self):
        self.net = nn.Sequential(nn.Linear(self.obs_size, 64), nn.ReLU(), nn.Linear(64, self.dist_size))

    def forward(self, batch):
        return {"dist": self.distribution(self.net(self.flat_obs(batch)), batch)}


class StandardizedVPG(graftrl.Learner):
    class Config(graftrl.Learner.Config):
        entropy: graftrl.Rate = 0.0
        """The weight of the entropy bonus. Like any rate, it can be a schedule."""

    def prepare(self, rollout):
        returns = graftrl.returns.discounted(rollout, self.gamma)
        return rollout | {"advantage": graftrl.standardize(returns, rollout["weight"])}

    def loss(self, batch):
        dist = self.module(batch)["dist"]
        return -dist.log_prob(batch["action"]) * batch["advantage"] - self.config.entropy * dist.entropy()


if __name__ == "__main__":
    settings = {"steps": 100_000, "lr": 1e-2, "entropy": "0.01..0", "seed": 0}
    with graftrl.make("vpg", "CartPole-v1", module=Policy, learner=StandardizedVPG, **settings) as algo:
        print(algo.train().evaluate(episodes=20))
