"""From a network's outputs to a distribution, and from its actions to the env's.

A batch holds actions in the module's units: discrete ones count from 0, and a bounded Box spans −1 to 1.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from graftrl import spaces, tree
from graftrl.distributions import Categorical, Joint, Normal
from graftrl.errors import GraftError

LARGEST_BOUND = 1e30
"""A larger bound, such as float32's greatest number, stands for no bound."""


def constant(array: Any) -> Any:
    """A tensor that moves with its module but is not saved, since the space gives it."""
    return nn.Buffer(torch.from_numpy(np.array(array)), persistent=False)


class _Continuous(nn.Module):
    def __init__(self, space: Box) -> None:
        super().__init__()
        self.shape = space.shape
        self.size, self.mask_size = int(np.prod(space.shape)), 0
        self.dtype = torch.from_numpy(np.zeros((), space.dtype)).dtype
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -LARGEST_BOUND) & (high < LARGEST_BOUND)
        self.bounded = bool(bounded.all())
        ends = np.where(bounded, low, -1), np.where(bounded, high, 1)
        exact = np.float32 if space.dtype == np.float32 else np.float64
        self.centre = constant(((ends[0] + ends[1]) / 2).astype(exact))
        self.reach = constant(((ends[1] - ends[0]) / 2).astype(exact))
        self.low, self.high = constant(low.astype(exact)), constant(high.astype(exact))
        self.log_std = nn.Parameter(torch.zeros(space.shape))

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Normal:
        rank = len(self.shape)
        return Normal(outputs if rank == 1 else outputs.reshape(outputs.shape[:-1] + self.shape), self.log_std, rank)

    def to_env(self, action: Tensor) -> Tensor:
        scaled = torch.clamp(self.centre + self.reach * action.to(self.reach.dtype), self.low, self.high)
        return (scaled if self.dtype.is_floating_point else scaled.round()).to(self.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        centred: Tensor = (action - self.centre) / torch.where(self.reach > 0, self.reach, 1)
        return centred.float()


class _Choices(nn.Module):
    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        counts = spaces.choices(space)
        self.rank = counts.ndim
        self.size = self.mask_size = int(counts.sum())
        self.dtype = torch.from_numpy(np.zeros((), space.dtype)).dtype
        start = np.asarray(getattr(space, "start", 0), np.int64)
        self.start, self.shifts = constant(start), bool(start.any())
        # Entries with fewer values than the widest are padded with illegal ones.
        values = np.arange(counts.max())
        exists = values < counts[..., None]
        firsts = (counts.cumsum() - counts.ravel()).reshape(counts.shape)
        self.exists, self.places = constant(exists), constant(firsts[..., None] + values * exists)

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Categorical:
        if self.rank == 0:
            return Categorical(outputs, mask)
        legal = self.exists if mask is None else mask[..., self.places] & self.exists
        return Categorical(outputs[..., self.places], legal, self.rank)

    def to_env(self, action: Tensor) -> Tensor:
        shifted: Tensor = action + self.start if self.shifts else action
        return shifted if shifted.dtype == self.dtype else shifted.to(self.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        shifted: Tensor = action.long() - self.start
        return shifted


class Actions(nn.Module):
    """An action space, as a module sees it."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self._nest = tree.map(
            lambda leaf: _Continuous(leaf) if isinstance(leaf, Box) else _Choices(leaf), spaces.nest(space)
        )
        self.leaves = nn.ModuleList(tree.leaves(self._nest))
        self._tree: tuple[Any] = (self._nest,)  # Torch is slow to find an attribute that is a layer.
        self._nested = isinstance(self._nest, dict | tuple)
        self.size: int = sum(leaf.size for leaf in tree.leaves(self._nest))
        self.bounded = all(leaf.bounded for leaf in self.leaves if isinstance(leaf, _Continuous))

    def distribution(self, outputs: Tensor, mask: Tensor | None = None) -> Any:
        if outputs.shape[-1] != self.size:
            raise GraftError(f"The distribution needs {self.size} outputs (`dist_size`), not {outputs.shape[-1]}.")
        if not self._nested:
            return self._tree[0].distribution(outputs, mask)
        parts, used, masked = [], 0, 0
        for leaf in tree.leaves(self._nest):
            flags = None if mask is None else mask[..., masked : masked + leaf.mask_size]
            parts.append(leaf.distribution(outputs[..., used : used + leaf.size], flags))
            used, masked = used + leaf.size, masked + leaf.mask_size
        return Joint(tree.fill(self._nest, parts))

    def to_env(self, action: Any) -> Any:
        """Actions in the env's units and types, inside its space."""
        return tree.map(lambda leaf, value: leaf.to_env(value), self._tree[0], action)

    def from_env(self, action: Any) -> Any:
        """Actions in the module's units, from an expert's or a log's."""
        return tree.map(lambda leaf, value: leaf.from_env(value), self._nest, action)
