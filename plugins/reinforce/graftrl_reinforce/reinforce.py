"""REINFORCE (Williams, 1992) on weighted rows, played online or logged by another policy.

With A the return after the options below, and b the probability that the acting policy gave the action:

    loss = −A·log π(action),    or off-policy  −A·min(π(action) / b, cap)
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import graftrl
from graftrl import Batch, GraftError, returns


class ReinforceLearner(graftrl.Learner):
    """The policy gradient with sample weights, and with importance ratios where another policy acted."""

    class Config(graftrl.Learner.Config):
        reward_clip: Annotated[float, Field(gt=0)] | None = None
        """Rewards are kept within plus and minus this."""
        baseline: bool = False
        """Subtract a learned value from the returns."""
        centre_returns: bool = True
        """Subtract the rollout's weighted mean."""
        scale_returns: bool = True
        """Divide by the rollout's weighted deviation."""
        floor_returns: bool = False
        """Raise what is then negative to 0, so that no action is pushed down."""
        off_policy: bool | None = None
        """Use the ratio π/b in place of log π; none means whenever the data has propensities."""
        ratio_cap: Annotated[float, Field(gt=0)] | None = None
        """The greatest ratio that counts. A cap lowers the variance, and keeps the policy near the one that acted."""
        entropy: graftrl.Coefficient = 0.0
        """The weight of the entropy bonus."""
        weight_fn: graftrl.Reference | None = None
        """A function from a rollout to `[T, N]` weights, which multiply those that it has."""

        def unused(self) -> dict[str, str]:
            return {"ratio_cap": "there is no ratio with off_policy=false"} if self.off_policy is False else {}

    config: Config

    def prepare(self, rollout: Batch) -> Batch:
        config = self.config
        self._check_columns(rollout)
        rollout = rollout | {"weight": self._weight(rollout)}
        if config.reward_clip is not None:
            rollout["reward"] = rollout["reward"].clamp(-config.reward_clip, config.reward_clip)
        value, next_value = None, None
        if config.baseline:
            value, next_value = returns.values(self.module, rollout)
        rollout["returns"] = returns.discounted(rollout, self.gamma, next_value)

        advantage = rollout["returns"] if value is None else rollout["returns"] - value
        weight = rollout["weight"]
        standard = graftrl.standardize(advantage, weight)  # Exactly 0 if the returns are all equal.
        deviation = graftrl.mean(standard * advantage, weight)
        if config.centre_returns:
            advantage = standard if config.scale_returns else standard * deviation
        elif config.scale_returns and deviation > 0:
            advantage = advantage / deviation
        return rollout | {"advantage": advantage.clamp(min=0) if config.floor_returns else advantage}

    def loss(self, batch: Batch) -> graftrl.Loss:
        config, outputs = self.config, self.module(batch)
        dist = outputs["dist"]
        score = dist.log_prob(batch["action"])
        metrics = {"entropy": dist.entropy()}
        if self._off_policy(batch):
            log_ratio = score - batch["log_prob"]
            metrics["ratio"] = log_ratio.exp()
            score = metrics["ratio"]
            if config.ratio_cap is not None:
                score = log_ratio.clamp(max=math.log(config.ratio_cap)).exp()

        terms = {"policy_loss": -batch["advantage"] * score, "entropy_loss": -config.entropy * metrics["entropy"]}
        if config.baseline:
            terms["value_loss"] = 0.5 * (outputs["value"] - batch["returns"]).square()
        return graftrl.Loss(terms, metrics)

    def _off_policy(self, batch: Batch) -> bool:
        return "propensity" in batch if self.config.off_policy is None else self.config.off_policy

    def _check_columns(self, rollout: Batch) -> None:
        if "reward" not in rollout:
            raise GraftError("REINFORCE needs rewards. Name their column, as reward=COLUMN.")
        if self._off_policy(rollout) and "log_prob" not in rollout:
            raise GraftError("off_policy=true needs the logging policy's probabilities, as propensity=COLUMN.")
        if self.config.ratio_cap is not None and not self._off_policy(rollout):
            raise GraftError(
                "The setting 'learner.ratio_cap' would have no effect: give propensity or off_policy=true."
            )

    def _weight(self, rollout: Batch) -> Tensor:
        weight: Tensor = rollout["weight"]
        if self.config.weight_fn is not None:
            factor = torch.as_tensor(self.config.weight_fn(rollout), dtype=weight.dtype, device=weight.device)
            if factor.shape != weight.shape:
                raise GraftError(f"weight_fn gave shape {list(factor.shape)}, not the rollout's {list(weight.shape)}.")
            weight = torch.where(rollout["valid"], weight * factor, 0)
        if len(bad := weight[~(weight.isfinite() & (weight >= 0))]):
            raise GraftError(f"A weight must be finite and not negative, but one is {bad[0].item()}.")
        if not weight.any():
            raise GraftError("Every weight in the rollout is 0, which leaves nothing to learn from.")
        return weight


class Reinforce(graftrl.Algorithm):
    """Weighted REINFORCE, on whole episodes from an env or on a log of past decisions."""

    defaults = {
        "module": "graftrl/tempered-actor-critic",
        "learner": ReinforceLearner,
        "steps": 200_000,
        "episodes": 10,
        "num_envs": 10,
        "hidden": (64,),
        "activation": "relu",
        "lr": 3e-3,
    }
