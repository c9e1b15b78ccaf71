"""GRPO and its relatives, as pure functions.

A loss takes the `ratio` `[B, L]` and the `advantage` `[B, 1]`, and gives a value for each token.
With r = π/π_old and A the advantage, the clipped surrogate is P = max(−r·A, −clip(r, 1 − low, 1 + high)·A).
"""

import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0
"""Log-ratios are held within this, so that their exponentials stay finite."""


def group_advantages(reward: Tensor, weight: Tensor, scale: bool = True) -> Tensor:
    """`(R − mean) / (std + 1e-4)` down each column of `[group_size, prompts]`. Rows of weight 0 take no part."""
    counts = weight > 0
    # Measured from a reward that counts, equal rewards are exactly 0 and leave no rounding error to scale up.
    reward = torch.where(counts, reward - reward.gather(0, weight.argmax(0, keepdim=True)), 0)
    size = counts.sum(0)
    centred = (reward - reward.sum(0) / size.clamp(min=1)) * counts
    deviation = (centred.square().sum(0) / (size - 1).clamp(min=1)).sqrt()
    return centred / (deviation + 1e-4) if scale else centred


def ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    return (log_prob - old_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def token_mean(values: Tensor, sampled: Tensor) -> Tensor:
    """`[B]` means of `[B, L]` values over the sampled tokens."""
    return torch.where(sampled, values, 0).sum(-1) / sampled.sum(-1).clamp(min=1)


def k3(log_prob: Tensor, reference_log_prob: Tensor) -> Tensor:
    """An estimate of KL(π ‖ π_ref) that is never negative (Schulman, 2020): e^d − d − 1, for d = log π_ref − log π."""
    difference = (reference_log_prob - log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return difference.expm1() - difference


def clipped(ratio: Tensor, advantage: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """P, as in GRPO (Shao et al., 2024). On a sequence's geometric-mean ratio it is GSPO (Zheng et al., 2025)."""
    return torch.maximum(-ratio * advantage, -ratio.clamp(min=1 - low).clamp(max=1 + high) * advantage)


def dual_clipped(ratio: Tensor, advantage: Tensor, low: Tensor | float, high: Tensor | float, cap: float) -> Tensor:
    """P, and at most −cap·A where A < 0, as in DAPO (Yu et al., 2025)."""
    loss = clipped(ratio, advantage, low, high)
    return torch.where(advantage < 0, torch.minimum(loss, -cap * advantage), loss)


def cispo(ratio: Tensor, advantage: Tensor, log_prob: Tensor, cap: float) -> Tensor:
    """−stopgrad(min(r, cap))·A·log π (MiniMax, 2025)."""
    return -ratio.detach().clamp(max=cap) * advantage * log_prob


def sapo(ratio: Tensor, advantage: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """−(4/τ)·sigmoid(τ·(r − 1))·A (Gao et al., 2025)."""
    tau = torch.where(advantage > 0, tau_positive, tau_negative)
    return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage
