"""Soft actor-critic with a learned temperature α (Haarnoja et al., 2018).

With a′ drawn from π at the successor, a drawn from π at the row, and Q̄ the target networks:

    critic loss      = ½·Σᵢ (Qᵢ(obs, action) − (reward + discount·(min Q̄(successor, a′) − α·log π(a′))))²
    actor loss       = α·log π(a) − min Q(obs, a)
    temperature loss = −log α·(log π(a) + target_entropy)
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import graftrl
from graftrl import Batch
from graftrl_nets import QActorCritic, Squashed, box_shape, split_actor
from graftrl_replay import OffPolicy

LOG_STD_RANGE = -20, 2


class SACModule(QActorCritic):
    """A squashed Gaussian policy whose deviation depends on the state, and its critics."""

    outputs_per_action = 2

    def policy(self, *outputs: Tensor) -> Squashed:
        mean, log_std = outputs
        return Squashed(mean, log_std.clamp(*LOG_STD_RANGE), len(self.action_shape))


class SACLearner(graftrl.Learner):
    """Trains the module's `actor` and the temperature by one objective, and the rest of it by another."""

    class Config(graftrl.Learner.Config):
        temperature: Annotated[float, Field(gt=0)] = 1.0
        """α at the start: the weight of entropy against reward."""
        learn_temperature: bool = True
        """Move α so that the policy's entropy meets target_entropy."""
        target_entropy: float | None = None
        """In units where actions span −1 to 1; none means minus the number of action dimensions."""
        tau: graftrl.Probability = 0.005
        """How far the target networks move after each update."""

        def unused(self) -> dict[str, str]:
            return {} if self.learn_temperature else {"target_entropy": "the temperature is not learned"}

    config: Config

    def setup(self) -> None:
        config, dimensions = self.config, math.prod(box_shape(self.module))
        self.target_entropy = -dimensions if config.target_entropy is None else config.target_entropy
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.temperature)), config.learn_temperature)
        self.target = graftrl.Target(self.module, config.tau)

    def objectives(self) -> list[graftrl.Objective]:
        actor, critics = split_actor(self.module)
        return [
            graftrl.Objective(self.loss, self.optimizer(critics), "critic"),
            graftrl.Objective(self.actor_loss, self.optimizer([*actor, self.log_temperature]), "actor"),
        ]

    def next_value(self, after: Batch) -> Tensor:
        """The soft value of the successors."""
        dist = self.module(after)["dist"]
        action = dist.sample()
        q = graftrl.needed(self.target(after), "q")(action).amin(0)
        value: Tensor = q - self.log_temperature.exp() * dist.log_prob(action)
        return value

    def loss(self, batch: Batch) -> graftrl.Loss:
        with torch.no_grad():
            target = batch["reward"] + batch["discount"] * self.next_value(graftrl.successor(batch))
        q = self.module(batch)["q"](batch["action"])
        error = q - target
        return graftrl.Loss(0.5 * error.square().sum(0), metrics={"q": q.mean(0)}, priority=error.abs().mean(0))

    def actor_loss(self, batch: Batch) -> graftrl.Loss:
        outputs = self.module(batch)
        action = outputs["dist"].rsample()
        log_prob = outputs["dist"].log_prob(action)
        temperature = self.log_temperature.detach().exp()
        terms = {"policy_loss": temperature * log_prob - outputs["q"](action).amin(0)}
        if self.config.learn_temperature:
            terms["temperature_loss"] = -self.log_temperature * (log_prob.detach() + self.target_entropy)
        return graftrl.Loss(terms, metrics={"entropy": -log_prob, "temperature": temperature})


class SAC(OffPolicy):
    """Soft actor-critic, for a bounded Box of actions."""

    defaults = {"module": SACModule, "learner": SACLearner, "hidden": (256, 256), "activation": "relu"}
