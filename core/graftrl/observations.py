"""From observations in the env's units to float features."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor, nn

from graftrl import spaces, tree
from graftrl.actions import constant
from graftrl.errors import GraftError, suggest
from graftrl.normalize import Normalizer

SMALLEST_IMAGE = 36
"""The least height and width that the default CNN can take. A smaller uint8 Box is a table of numbers."""


class Feature(nn.Module):
    """One leaf of an observation. `encode` gives floats of shape `[..., *shape]`."""

    shape: tuple[int, ...]
    image = False

    def __init__(self, space: Space[Any], path: tree.Path) -> None:
        super().__init__()
        self.path = path
        self.rank = len(space.shape or ())

    def encode(self, obs: Any) -> Tensor:
        raise NotImplementedError

    def pixels(self, obs: Any) -> Tensor:
        """An image's bytes, as `[..., C, H, W]`."""
        raise NotImplementedError

    def flat(self, obs: Any) -> Tensor:
        encoded = self.encode(obs)
        return encoded if len(self.shape) == 1 else encoded.flatten(-len(self.shape))


class _Numbers(Feature):
    def __init__(self, space: Space[Any], path: tree.Path, normalize: bool) -> None:
        super().__init__(space, path)
        self.shape = space.shape or (1,)
        self.bytes = _is_bytes(space)
        measured = normalize and isinstance(space, Box) and not self.bytes
        self.normalizer = Normalizer(space.shape or ()) if measured else None

    def encode(self, obs: Any) -> Tensor:
        values: Tensor = tree.get(obs, self.path)
        if values.dtype != torch.float32:
            values = values.float()
        if self.bytes:
            values = values / 255
        elif self.normalizer is not None:
            values = self.normalizer(values)
        return values if self.rank else values.unsqueeze(-1)


class _Image(Feature):
    """Bytes of shape `[H, W]`, `[C, H, W]`, `[H, W, C]` or a stack of the last two, encoded as `[C, H, W]`."""

    image = True

    def __init__(self, space: Space[Any], path: tree.Path) -> None:
        super().__init__(space, path)
        given = space.shape or ()
        self.channels_last = self.rank > 2 and given[-1] < given[-3] and given[-1] < given[-2]
        height, width = given[-3:-1] if self.channels_last else given[-2:]
        self.shape = (math.prod(given) // (height * width), height, width)

    def pixels(self, obs: Any) -> Tensor:
        pixels: Tensor = tree.get(obs, self.path)
        leading = pixels.shape[: -self.rank]
        return (pixels.movedim(-1, -3) if self.channels_last else pixels).reshape(leading + self.shape)

    def encode(self, obs: Any) -> Tensor:
        return self.pixels(obs).contiguous() / 255


class _OneHot(Feature):
    def __init__(self, space: Any, path: tree.Path) -> None:
        super().__init__(space, path)
        counts, starts = spaces.choices(space).ravel(), np.ravel(space.start).astype(np.int64)
        self.shape = (int(counts.sum()),)
        self.entries = constant(np.repeat(np.arange(len(counts)), counts))
        self.values = constant(np.concatenate([s + np.arange(n) for s, n in zip(starts, counts, strict=True)]))

    def encode(self, obs: Any) -> Tensor:
        given = tree.get(obs, self.path)
        spread = given.flatten(-self.rank)[..., self.entries] if self.rank else given.unsqueeze(-1)
        hot: Tensor = spread == self.values
        return hot.float()


def _is_bytes(space: Space[Any]) -> bool:
    return isinstance(space, Box) and space.dtype == np.uint8 and bool((space.high == 255).all())


def _feature(space: Space[Any], path: tree.Path, normalize: bool) -> Feature:
    if hasattr(space, "start"):
        return _OneHot(space, path)
    if _is_bytes(space) and 2 <= len(space.shape or ()) <= 4:
        image = _Image(space, path)
        if min(image.shape[1:]) >= SMALLEST_IMAGE:
            return image
    return _Numbers(space, path, normalize)


class Observations(nn.Module):
    """An observation space, as a module sees it. The `action_mask` key is not a feature."""

    def __init__(self, space: Space[Any], normalize: bool = False, critic_only: Collection[str] = ()) -> None:
        super().__init__()
        nest = spaces.nest(space)
        keys = list(nest) if isinstance(space, Dict) else []
        for key in critic_only:
            if key not in keys:
                raise GraftError(f"critic_only: the observation has no key {key!r}. {suggest(key, map(str, keys))}")
        features = tree.fill(nest, [_feature(leaf, path, normalize) for path, leaf in tree.items(nest)])
        hidden = {spaces.MASK, *critic_only}
        self.nest = {key: features[key] for key in keys if key not in hidden} if keys else features
        self.actor: list[Feature] = tree.leaves(self.nest)
        self.critic_only: list[Feature] = tree.leaves({key: features[key] for key in keys if key in critic_only})
        if not self.actor:
            raise GraftError("The observation has nothing left for the actor to see.")
        self.features = nn.ModuleList(self.actor + self.critic_only)
        self.normalizers = [
            (feature.path, feature.normalizer)
            for feature in self.features
            if isinstance(feature, _Numbers) and feature.normalizer is not None
        ]

    def rank(self, obs: Any) -> int:
        """How many dimensions of `obs` count rows: 1 for `[B]`, 2 for `[T, B]`."""
        return int(tree.get(obs, self.actor[0].path).dim()) - self.actor[0].rank

    def encode(self, obs: Any) -> Any:
        """What the actor sees, nested as the space is."""
        return tree.map(lambda feature: feature.encode(obs), self.nest)


def join(features: list[Feature], obs: Any) -> Tensor:
    flat = [feature.flat(obs) for feature in features]
    return flat[0] if len(flat) == 1 else torch.cat(flat, -1)


def size(features: list[Feature]) -> int:
    return sum(math.prod(feature.shape) for feature in features)
