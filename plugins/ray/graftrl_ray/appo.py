"""Asynchronous PPO: workers go on collecting while the learner learns, and V-trace corrects for their lag.

A rollout was acted by an older policy μ. When it arrives, V-trace (Espeholt et al., 2018) gives the advantages
and returns of the present policy π, and PPO's ratio is measured from π. The loss is PPO's.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from graftrl import Batch, returns
from graftrl_ppo import PPOLearner
from graftrl_ray.asynchronous import Asynchronous
from graftrl_replay import TransitionReplay


def vtrace(
    rollout: Batch,
    value: Tensor,
    next_value: Tensor,
    ratio: Tensor,
    lam: float | Tensor = 1.0,
    ratio_cap: float = 1.0,
    trace_cap: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The policy's advantages and the critic's targets v, from `[T, N]` values and ratios π/μ.

    With ρ = min(ratio, ratio_cap), c = min(ratio, trace_cap) and δ_t = r_t + discount_t·V_{t+1} − V_t,
    within an episode:

        v_t − V_t   = ρ_t·δ_t + discount_t·λ·c_t·(v_{t+1} − V_{t+1})
        advantage_t = ρ_t·δ_t + discount_t·λ·ρ_t·(v_{t+1} − V_{t+1})
    """
    ratio = ratio.clamp(min=1e-20)
    rho, c, zero = ratio.clamp(max=ratio_cap), ratio.clamp(max=trace_cap), torch.zeros_like(value)
    error = rho * (rollout["reward"] + rollout["discount"] * next_value - value) * rollout["valid"]
    correction = returns.gae(rollout | {"reward": error}, zero, zero, lam * c)  # The same sum, of these errors.
    return error + rho / c * (correction - error), value + correction


class APPOLearner(PPOLearner):
    """PPO's loss on V-trace's advantages and returns."""

    class Config(PPOLearner.Config):
        ratio_cap: Annotated[float, Field(gt=0)] = 1.0
        """ρ̄: the greatest ratio π/μ that weights a step's own error."""
        trace_cap: Annotated[float, Field(gt=0)] = 1.0
        """c̄: the greatest ratio that carries later errors back."""

    config: Config

    def estimate(self, rollout: Batch, value: Tensor, next_value: Tensor) -> Batch:
        log_prob, _ = returns.values(lambda rows: self.module(rows)["dist"].log_prob(rows["action"]), rollout)
        config, ratio = self.config, (log_prob - rollout["log_prob"]).exp()
        caps = config.ratio_cap, config.trace_cap
        advantage, target = vtrace(rollout, value, next_value, ratio, config.gae_lambda, *caps)
        return {"advantage": advantage, "returns": target, "log_prob": log_prob}


class APPO(Asynchronous):
    """Asynchronous PPO with V-trace."""

    defaults = {
        "module": "graftrl/actor-critic",
        "learner": APPOLearner,
        "buffer": TransitionReplay,
        "workers": 2,
        "num_envs": 8,
        "rollout_steps": 64,
        "capacity": 100_000,
        "max_age": 2,
        "batch_size": 256,
        "train_every": 32,
        "lr": 1e-3,
        "normalize": "both",
    }
