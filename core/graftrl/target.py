"""Target networks."""

import copy
import functools
import itertools
from typing import Any, Self

import torch
from torch import Tensor, nn

from graftrl.module import RLModule
from graftrl.normalize import Normalizer

Pairs = list[tuple[Tensor, Tensor]]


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
        self._source = (source,)  # In a tuple, so that it is no layer of this one.
        self.eval()

    @functools.cached_property
    def _pairs(self) -> tuple[Pairs, Pairs]:
        """The real tensors and the counts. Found at first use, since a move to a GPU replaces buffers."""
        mine, theirs = self.network.state_dict(keep_vars=True), self._source[0].state_dict(keep_vars=True)
        # Keyed by identity, so that a layer which has two names moves once.
        pairs = {id(mine[name]): (mine[name], theirs[name]) for name in mine if mine[name] is not theirs[name]}
        reals = [pair for pair in pairs.values() if pair[0].is_floating_point()]
        return reals, [pair for pair in pairs.values() if not pair[0].is_floating_point()]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.network(*arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        return super().train(False) if self.training else self

    @torch.no_grad()
    def sync(self) -> None:
        reals, counts = self._pairs
        tau = self.tau
        if isinstance(tau, Tensor) and not tau.is_cpu:  # Reading it from a GPU would wait for the update.
            for mine, theirs in reals:
                mine.lerp_(theirs, tau)
        elif reals:
            torch._foreach_lerp_([mine for mine, _ in reals], [theirs for _, theirs in reals], float(tau))
        for mine, theirs in counts:
            mine.copy_(theirs)

    @torch.no_grad()
    def reset(self) -> None:
        """Become equal to the source."""
        for mine, theirs in itertools.chain(*self._pairs):
            mine.copy_(theirs)
