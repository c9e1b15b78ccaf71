"""Distributions that explore. A module returns one as its `dist`; its `mode` is the action without noise."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from graftrl.distributions import Categorical, Normal


class EpsilonGreedy(Categorical):
    """The legal action with the highest of `[..., actions]` values, or with probability ε any legal one."""

    def __init__(self, values: Tensor, epsilon: float | Tensor, mask: Tensor | None = None) -> None:
        self.greedy = (values if mask is None else torch.where(mask, values, -torch.inf)).argmax(-1)
        count = values.shape[-1] if mask is None else mask.sum(-1, keepdim=True).clamp(min=1)
        best = torch.arange(values.shape[-1], device=values.device) == self.greedy.unsqueeze(-1)
        probs = epsilon / count + (1 - epsilon) * best.to(values.dtype)
        super().__init__(probs.log(), probs > 0 if mask is None else mask & (probs > 0))

    @property
    def mode(self) -> Tensor:
        return self.greedy


class ActionNoise(Normal):
    """An action in −1 to 1 with Gaussian noise, of at most `clip`. `log_prob` takes no account of clipping."""

    def __init__(self, action: Tensor, std: float | Tensor, clip: float | Tensor = math.inf, rank: int = 1) -> None:
        super().__init__(action, (action.new_zeros(()) + std).clamp(min=1e-12).log(), rank)
        self.clip = action.new_zeros(()) + clip

    def rsample(self) -> Tensor:
        noise = self.std * torch.randn_like(self.mean)
        return (self.mean + noise.clamp(-self.clip, self.clip)).clamp(-1, 1)


class Squashed:
    """The tanh of a Gaussian (Haarnoja et al., 2018), in −1 to 1. An action is the last `rank` dimensions.

    Rounding takes a saturated action to ±1, so `log_prob` of the latest sample uses its value before the tanh.
    """

    def __init__(self, mean: Tensor, log_std: Tensor, rank: int = 1) -> None:
        self.normal = Normal(mean, log_std, rank)
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def mode(self) -> Tensor:
        return self.normal.mean.tanh()

    def rsample(self) -> Tensor:
        return self.squash(self.normal.rsample())

    def sample(self) -> Tensor:
        return self.squash(self.normal.sample())

    def squash(self, unsquashed: Tensor) -> Tensor:
        """The action for a draw of the Gaussian."""
        self._latest = unsquashed.tanh(), unsquashed
        return self._latest[0]

    def log_prob(self, action: Tensor) -> Tensor:
        if self._latest is not None and action is self._latest[0]:
            x = self._latest[1]
        else:
            x = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        slope = 2 * (math.log(2) - x - functional.softplus(-2 * x))  # log(1 − tanh² x), without cancellation
        rank = self.normal.rank
        return self.normal.log_prob(x) - (slope.sum(tuple(range(-rank, 0))) if rank else slope)

    def entropy(self) -> Tensor:
        """An estimate from one sample, since there is no closed form."""
        return -self.log_prob(self.squash(self.normal.rsample()))
