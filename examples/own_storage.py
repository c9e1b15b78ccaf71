"""A storage of your own, with an auxiliary loss that trains PPO's encoder. docs/tutorial.md walks through it."""

import torch
from torch import nn

import graftrl


class Gaps(graftrl.Buffer):
    """Remembers pairs of observations from one episode, with the number of steps between them."""

    class Config(graftrl.Buffer.Config):
        capacity: graftrl.Count = 10_000
        batch_size: graftrl.Count = 256

    def setup(self):
        self.pairs = {}

    def add(self, rollout, *, version=0):
        steps, envs = rollout["valid"].shape
        start, env, gap = torch.from_numpy(self.rng.integers([steps - 8, envs, 8], size=(1000, 3))).T
        ended = (rollout["terminated"] | rollout["truncated"] | ~rollout["valid"]).long().cpu()
        episode = ended.cumsum(0) - ended
        new = {"obs": rollout["obs"][start, env], "later": rollout["obs"][start + gap, env], "gap": gap}
        for name, column in new.items():
            kept = column[episode[start, env] == episode[start + gap, env]].to(self.context.device)
            self.pairs[name] = torch.cat([self.pairs.get(name, kept[:0]), kept])[-self.config.capacity :]

    def batches(self, *, version=0):
        for index in self.rng.integers(len(self.pairs["gap"]), size=(16, self.config.batch_size)):
            batch = {name: column[index] for name, column in self.pairs.items()}
            yield batch | {"weight": torch.ones(len(index), device=self.context.device)}

    def state_dict(self):
        return super().state_dict() | {"pairs": dict(self.pairs)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.pairs = {name: column.to(self.context.device) for name, column in state["pairs"].items()}


class GuessGap(graftrl.Learner):
    def setup(self):
        self.head = nn.Sequential(nn.Linear(2 * self.module.trunk.size, 64), nn.ReLU(), nn.Linear(64, 8))

    def loss(self, batch):
        features = [self.module({"obs": batch[name]})["features"] for name in ("obs", "later")]
        logits = self.head(torch.cat(features, -1))
        error = nn.functional.cross_entropy(logits, batch["gap"], reduction="none")
        return graftrl.Loss(error, metrics={"accuracy": logits.argmax(-1) == batch["gap"]})


if __name__ == "__main__":
    components = {"rl": {"losses": "ppo"}, "aux": {"storage": "gaps", "losses": {"guess": 0.1}, "lr": 3e-3}}
    parts = {"storages": {"gaps": Gaps}, "losses": {"guess": GuessGap}, "encoder": nn.Linear(4, 32)}
    stages = {"train": {"steps": 20_000, "components": components}}
    with graftrl.make("pipeline", "CartPole-v1", stages=stages, seed=0, **parts) as run:
        print(run.train().evaluate(), f"\nGaps guessed right: {run.history[-1]['train/aux/guess/accuracy']:.0%}")
