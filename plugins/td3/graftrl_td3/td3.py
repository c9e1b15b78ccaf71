"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018).

With π̄ and Q̄ the target networks, and a′ = π̄(successor) plus clipped noise:

    critic loss = Σᵢ (Qᵢ(obs, action) − (reward + discount·min Q̄(successor, a′)))²
    actor loss  = −Q₁(obs, π(obs)),  at every `actor_every`th update
"""

import torch
from torch import Tensor

import graftrl
from graftrl import Batch
from graftrl_nets import ActionNoise, QActorCritic, box_shape, split_actor
from graftrl_replay import OffPolicy


class TD3Module(QActorCritic):
    """A deterministic policy that explores by Gaussian noise, and its critics."""

    class Config(QActorCritic.Config):
        action_noise: graftrl.Rate = 0.1
        """The deviation of the noise when acting, in units where actions span −1 to 1."""

    config: Config

    def policy(self, *outputs: Tensor) -> ActionNoise:
        return ActionNoise(outputs[0].tanh(), self.config.action_noise, rank=len(self.action_shape))


class TD3Learner(graftrl.Learner):
    """Trains the module's `actor` by one objective, and the rest of it by another."""

    class Config(graftrl.Learner.Config):
        actor_every: graftrl.Count = 2
        """Updates between steps of the actor, and of the target networks."""
        tau: graftrl.Probability = 0.005
        """How far the target networks move each time."""
        target_noise: graftrl.Rate = 0.2
        """The deviation of the noise that smooths the successor's action."""
        target_noise_clip: graftrl.Rate = 0.5
        """The most that this noise can be."""

    config: Config

    def setup(self) -> None:
        box_shape(self.module)
        self.target = graftrl.Target(self.module, self.config.tau, self.config.actor_every)

    def objectives(self) -> list[graftrl.Objective]:
        actor, critics = split_actor(self.module)
        return [
            graftrl.Objective(self.loss, self.optimizer(critics), "critic"),
            graftrl.Objective(self.actor_loss, self.optimizer(actor), "actor", self.config.actor_every),
        ]

    def loss(self, batch: Batch) -> graftrl.Loss:
        with torch.no_grad():
            after = self.target(graftrl.successor(batch))
            action = ActionNoise(after["dist"].mode, self.config.target_noise, self.config.target_noise_clip).sample()
            target = batch["reward"] + batch["discount"] * graftrl.needed(after, "q")(action).amin(0)
        q = self.module(batch)["q"](batch["action"])
        error = q - target
        return graftrl.Loss(error.square().sum(0), metrics={"q": q.mean(0)}, priority=error.abs().mean(0))

    def actor_loss(self, batch: Batch) -> Tensor:
        outputs = self.module(batch)
        value: Tensor = outputs["q"](outputs["dist"].mode)[0]
        return -value


class TD3(OffPolicy):
    """Twin delayed deep deterministic policy gradients, for a bounded Box of actions."""

    defaults = {"module": TD3Module, "learner": TD3Learner, "hidden": (256, 256), "activation": "relu", "lr": 1e-3}
