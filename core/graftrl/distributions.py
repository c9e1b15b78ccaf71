"""Action distributions. They follow `torch.distributions`, without its checks and its cost per call.

`log_prob` and `entropy` give one number a row, whatever the shape of an action.
"""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from graftrl import tree

ILLEGAL = -1e9
"""The logit of a masked action. Being finite, it keeps entropy and gradients finite under any mask."""


class Distribution(Protocol):
    """What acting needs of a module's `dist`."""

    def sample(self) -> Any: ...

    def log_prob(self, action: Any, /) -> Tensor: ...

    def entropy(self) -> Tensor: ...

    @property
    def mode(self) -> Any: ...


class Categorical:
    """Choices along the last dimension of `logits`. An action is the last `rank` dimensions before that."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None, rank: int = 0) -> None:
        self.logits = (logits if mask is None else torch.where(mask, logits, ILLEGAL)).log_softmax(-1)
        self.rank = rank

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self) -> Tensor:
        # The Gumbel-max trick. A draw of exactly 0 would sink a legal action below the illegal ones.
        uniform = torch.rand(self.logits.shape, device=self.logits.device).clamp(min=1e-20)
        return (self.logits - (-uniform.log()).log()).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return _per_row(self.logits.gather(-1, action.unsqueeze(-1)).squeeze(-1), self.rank)

    def entropy(self) -> Tensor:
        return -_per_row(self.probs * self.logits, self.rank + 1)

    def kl(self, other: "Categorical") -> Tensor:
        return _per_row(self.probs * (self.logits - other.logits), self.rank + 1)


class Normal:
    """Independent Gaussians. An action is the last `rank` dimensions of `mean`."""

    def __init__(self, mean: Tensor, log_std: Tensor, rank: int = 1) -> None:
        self.mean = mean
        self.log_std = log_std
        self.std = log_std.exp()
        self.rank = rank

    @property
    def mode(self) -> Tensor:
        return self.mean

    def rsample(self) -> Tensor:
        return self.mean + self.std * torch.randn(self.mean.shape, device=self.mean.device)

    def sample(self) -> Tensor:
        return self.rsample().detach()

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.std
        return _per_row(-0.5 * z.square() - (self.log_std + 0.5 * math.log(2 * math.pi)), self.rank)

    def entropy(self) -> Tensor:
        return _per_row((self.log_std + 0.5 * math.log(2 * math.pi * math.e)).expand_as(self.mean), self.rank)

    def kl(self, other: "Normal") -> Tensor:
        spread = (self.std.square() + (self.mean - other.mean).square()) / other.std.square()
        return _per_row(other.log_std - self.log_std + 0.5 * (spread - 1), self.rank)


class Joint:
    """Independent distributions for the leaves of a Dict or Tuple action. `parts` is nested as it is."""

    def __init__(self, parts: Any) -> None:
        self.parts = parts

    @property
    def mode(self) -> Any:
        return tree.map(lambda part: part.mode, self.parts)

    def sample(self) -> Any:
        return tree.map(lambda part: part.sample(), self.parts)

    def log_prob(self, action: Any) -> Tensor:
        return _total(tree.map(lambda part, leaf: part.log_prob(leaf), self.parts, action))

    def entropy(self) -> Tensor:
        return _total(tree.map(lambda part: part.entropy(), self.parts))

    def kl(self, other: "Joint") -> Tensor:
        return _total(tree.map(lambda mine, theirs: mine.kl(theirs), self.parts, other.parts))


def _per_row(values: Tensor, rank: int) -> Tensor:
    return values.sum(tuple(range(-rank, 0))) if rank else values


def _total(parts: Any) -> Tensor:
    return torch.stack(tree.leaves(parts)).sum(0)
