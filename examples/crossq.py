"""CrossQ (Bhatt et al., 2024): SAC without target networks, made stable by batch normalisation in the critics.

The critics see the rows and their successors in one batch, so both are normalised by the same statistics.
"""

import torch
from torch import nn

import graftrl
from graftrl_nets import Squashed, WarmUp, box_shape, mlp, split_actor
from graftrl_replay import OffPolicy


class Norm(nn.BatchNorm1d):
    """By the batch's statistics if `joint`, and else by their running means."""

    def forward(self, x, joint):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, joint, 0.01)


class Critic(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.norms = nn.ModuleList([Norm(inputs), Norm(width), Norm(width)])
        self.layers = nn.ModuleList([nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, 1)])

    def forward(self, x, joint):
        for depth, (norm, layer) in enumerate(zip(self.norms, self.layers, strict=True)):
            x = layer(norm(x.relu() if depth else x, joint))
        return x.squeeze(-1)


class CrossQModule(WarmUp):
    class Config(WarmUp.Config):
        width: graftrl.Count = 64
        """The width of the hidden layers."""

    def setup(self):
        [actions], width = box_shape(self), self.config.width
        self.actor = mlp(self.obs_size, (width, width), 2 * actions)
        self.critics = nn.ModuleList(Critic(self.obs_size + actions, width) for _ in range(2))

    def forward(self, batch):
        mean, log_std = self.actor(self.flat_obs(batch)).chunk(2, -1)
        return {"dist": Squashed(mean, log_std.clamp(-20, 2))}

    def q(self, obs, action, joint=False):
        return torch.stack([critic(torch.cat([obs, action], -1), joint) for critic in self.critics])


class CrossQLearner(graftrl.Learner):
    def setup(self):
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=self.config.lr, betas=(0.5, 0.999), fused=True)

    def objectives(self):
        actor, critics = split_actor(self.module)
        return [
            graftrl.Objective(self.loss, self.optimizer(critics), "critic"),
            graftrl.Objective(self.actor_loss, self.optimizer([*actor, self.log_temperature]), "actor", every=3),
        ]

    def q_and_target(self, batch):
        module, after = self.module, graftrl.successor(batch)
        with torch.no_grad():
            dist = module(after)["dist"]
            action = dist.sample()
            bonus = -self.log_temperature.exp() * dist.log_prob(action)
        obs = torch.cat([module.flat_obs(batch), module.flat_obs(after)])
        q, next_q = module.q(obs, torch.cat([batch["action"], action]), joint=True).chunk(2, 1)
        return q, batch["reward"] + batch["discount"] * (next_q.detach().amin(0) + bonus)

    def loss(self, batch):
        q, target = self.q_and_target(batch)
        return 0.5 * (q - target).square().sum(0)

    def actor_loss(self, batch):
        dist = self.module(batch)["dist"]
        action = dist.rsample()
        log_prob, q = dist.log_prob(action), self.module.q(self.module.flat_obs(batch), action).amin(0)
        temperature_loss = -self.log_temperature * (log_prob.detach() - action.shape[-1])
        return self.log_temperature.detach().exp() * log_prob - q + temperature_loss


class CrossQ(OffPolicy):
    defaults = {
        "module": CrossQModule,
        "learner": CrossQLearner,
        "lr": 3e-3,
        "gamma": 0.98,
        "capacity": 50_000,
        "batch_size": 128,
        "n_step": 3,
    }


if __name__ == "__main__":
    with graftrl.make(CrossQ, "Pendulum-v1", steps=8000, accelerate="on", seed=0) as algo:
        print(algo.train().evaluate(episodes=20))
