"""A curiosity bonus for PPO, by random network distillation (Burda et al., 2019).

One network learns to predict another, which is random and fixed. Its error is large where the agent has seldom been,
and is added to the reward. The lake pays only at the end of a narrow path, which PPO alone never finds.
"""

import graftrl
from graftrl_nets import mlp
from graftrl_ppo import PPOLearner

LAKE = {"desc": ["SFFFFF", "HHHHHF", "FFFFFF", "FHHHHH", "FFFFFG"], "is_slippery": False}  # H is a hole.


class CuriousLearner(PPOLearner):
    class Config(PPOLearner.Config):
        curiosity: graftrl.Rate = 0.03
        """The mean size of the bonus, beside the normalised reward."""

    def setup(self):  # Layers made here are trained and saved with the rest.
        self.random = mlp(self.module.obs_size, [64], 32, gain=1.0).requires_grad_(False)
        self.predictor = mlp(self.module.obs_size, [64, 64], 32)

    def surprise(self, batch):
        seen = self.module.flat_obs(graftrl.successor(batch))
        return (self.predictor(seen) - self.random(seen)).square().mean(-1)

    def prepare(self, rollout):
        surprise = self.surprise(rollout)
        bonus = surprise / (graftrl.mean(surprise, rollout["weight"]) + 1e-8)
        return super().prepare(rollout | {"reward": rollout["reward"] + self.config.curiosity * bonus})

    def loss(self, batch):
        surprise = self.surprise(batch)
        return super().loss(batch) + graftrl.Loss({"surprise": surprise})


def train(steps=60_000, **settings):
    settings = {"num_envs": 16, "rollout_steps": 32, "batch_size": 128, "epochs": 4, "lr": 1e-3, "seed": 0} | settings
    with graftrl.make("ppo", "FrozenLake-v1", env_kwargs=LAKE, learner=CuriousLearner, steps=steps, **settings) as algo:
        return algo.train().evaluate(episodes=100, deterministic=False)


if __name__ == "__main__":
    print(f"Without the bonus: {train(curiosity=0)}")
    print(f"With it: {train()}")
