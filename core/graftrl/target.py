"""Target networks."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from graftrl.module import RLModule
from graftrl.normalize import Normalizer


class Target(nn.Module):
    """A slow copy of `source`, always in eval mode and never trained.

    Made an attribute of a `Learner`, it is saved, and after every `every`th update moves `tau` of the way
    to its source. Buffers such as BatchNorm's move with the weights. Normalisers are shared, not copied.
    """

    def __init__(self, source: nn.Module, tau: float | Tensor = 1.0, every: int = 1) -> None:
        super().__init__()
        shared: list[Any] = [layer for layer in source.modules() if isinstance(layer, Normalizer)]
        shared += [layer.config for layer in source.modules() if isinstance(layer, RLModule)]
        self.network = copy.deepcopy(source, {id(item): item for item in shared}).requires_grad_(False)
        self.tau, self.every = tau, every
        mine, theirs = self.network.state_dict(keep_vars=True), source.state_dict(keep_vars=True)
        # Keyed by identity, so that a layer which has two names moves once.
        pairs = {id(mine[name]): (mine[name], theirs[name]) for name in mine if mine[name] is not theirs[name]}
        self._reals = [pair for pair in pairs.values() if pair[0].is_floating_point()]
        self._counts = [pair for pair in pairs.values() if not pair[0].is_floating_point()]
        self.eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.network(*arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        return super().train(False) if self.training else self

    @torch.no_grad()
    def sync(self) -> None:
        if self._reals:
            mine, theirs = zip(*self._reals, strict=True)
            tau: Any = self.tau
            # A number is quicker, but reading it from a GPU would wait for the update.
            weight = [tau] * len(mine) if isinstance(tau, Tensor) and not tau.is_cpu else float(tau)
            torch._foreach_lerp_(mine, theirs, weight)  # type: ignore[call-overload]
        for count, source in self._counts:
            count.copy_(source)

    @torch.no_grad()
    def reset(self) -> None:
        """Become equal to the source."""
        for mine, theirs in self._reals + self._counts:
            mine.copy_(theirs)
