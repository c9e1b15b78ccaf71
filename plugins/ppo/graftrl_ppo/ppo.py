"""Proximal policy optimisation (Schulman et al., 2017).

With r = π(action) / π_old(action) and A the advantage:

    loss = −min(r·A, clip(r, 1 − ε, 1 + ε)·A) + value_weight·(V − returns)² − entropy·H(π)
"""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

import graftrl
from graftrl import Batch, returns


class PPOLearner(graftrl.Learner):
    """The clipped surrogate objective on generalised advantage estimates."""

    class Config(graftrl.Learner.Config):
        clip: graftrl.Rate = 0.2
        """ε: how far the probability ratio may move from 1 before its gradient stops."""
        gae_lambda: graftrl.Probability = 0.95
        """From one-step advantages at 0 to whole returns at 1."""
        entropy: graftrl.Coefficient = 0.0
        """The weight of the entropy bonus."""
        value_weight: graftrl.Rate = 0.5
        """The weight of the value loss."""
        value_clip: graftrl.Rate | None = None
        """Clip the value's change too. It is in the units of the returns, so too small a one halts the critic."""
        target_kl: graftrl.Rate | None = None
        """End an iteration's updates once the KL divergence from the acting policy passes 1.5 times this."""
        standardize_advantages: bool = True
        """Give each rollout's advantages a mean of 0 and a deviation of 1."""
        max_grad_norm: Annotated[float, Field(gt=0)] | None = 0.5
        """Gradients are scaled down to this norm."""

    config: Config

    def optimizer(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, lr=self.config.lr, eps=1e-5, fused=True)

    def prepare(self, rollout: Batch) -> Batch:
        value, next_value = returns.values(self.module, rollout)
        columns = {"value": value} | self.estimate(rollout, value, next_value)
        if self.config.standardize_advantages:
            # Over the rollout, not each batch, so that the loss does not depend on how the rows are split.
            columns["advantage"] = graftrl.standardize(columns["advantage"], rollout["weight"])
        return rollout | columns

    def estimate(self, rollout: Batch, value: Tensor, next_value: Tensor) -> Batch:
        """Each row's `advantage`, and the `returns` that the critic learns."""
        advantage = returns.gae(rollout, value, next_value, self.config.gae_lambda)
        return {"advantage": advantage, "returns": value + advantage}

    def loss(self, batch: Batch) -> graftrl.Loss:
        config, outputs = self.config, self.module(batch)
        dist, value, advantage = outputs["dist"], outputs["value"], batch["advantage"]

        log_ratio = dist.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()
        clipped = ratio.detach().clamp(1 - config.clip, 1 + config.clip)
        cost = -advantage
        free, held = ratio * cost, clipped * cost
        policy_loss = torch.where(free >= held, free, held)  # The maximum, with a cheaper gradient.

        value_loss = nn.functional.mse_loss(value, batch["returns"], reduction="none")
        if config.value_clip is not None:
            near = batch["value"] + (value - batch["value"]).clamp(-config.value_clip, config.value_clip)
            value_loss = torch.maximum(value_loss, (near - batch["returns"]).square())

        entropy = dist.entropy()
        kl = log_ratio.detach().expm1() - log_ratio.detach()
        return graftrl.Loss(
            policy_loss + config.value_weight * value_loss - config.entropy * entropy,
            metrics={
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": entropy,
                "kl": kl,
                "clip_fraction": ratio != clipped,
            },
            stop=None if config.target_kl is None else graftrl.mean(kl, batch["weight"]) > 1.5 * config.target_kl,
        )


class PPO(graftrl.Algorithm):
    """Proximal policy optimisation."""

    defaults = {
        "module": "graftrl/actor-critic",
        "learner": PPOLearner,
        "num_envs": 8,
        "rollout_steps": 256,
        "batch_size": 64,
        "epochs": 10,
        "normalize": "both",
    }
