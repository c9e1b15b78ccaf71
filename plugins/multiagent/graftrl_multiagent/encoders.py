"""One encoder for several policies, with an input layer for each where their observations differ."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from torch import Tensor, nn

import graftrl
from graftrl import tree
from graftrl_multiagent.lineup import OWN, STATE
from graftrl_nets import NatureCNN, hold_if_frozen, make_encoder


class Joined(nn.Module):
    """From `[B, ...]` encoded observations to `[B, size]`, with a CNN for each image."""

    def __init__(self, features: Sequence[graftrl.Feature]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(NatureCNN(feature.shape) if feature.image else nn.Flatten() for feature in features)
        self.size = sum(NatureCNN.size if feature.image else math.prod(feature.shape) for feature in features)

    def forward(self, encoded: Any) -> Tensor:
        parts = [part(leaf) for part, leaf in zip(self.parts, tree.leaves(encoded), strict=True)]
        joined: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return joined


class Own(nn.Module):
    """Gives an encoder the agent's observation as the env has it, whether or not there is a central critic."""

    def __init__(self, member: graftrl.Spaces) -> None:
        super().__init__()
        self._wrapped = member.extra["wrapped"]

    def forward(self, encoded: Any) -> Any:
        return encoded[OWN] if self._wrapped else encoded


def own_space(member: graftrl.Spaces) -> Space[Any]:
    space = member.observation
    if not (member.extra["central"] and isinstance(space, Dict)):
        return space
    return space[OWN] if member.extra["wrapped"] else Dict([item for item in space.items() if item[0] != STATE])


def critic_keys(member: graftrl.Spaces, given: Sequence[str]) -> tuple[str, ...]:
    return (*given, STATE) if member.extra["central"] else tuple(given)


class Stacked(nn.Sequential):
    """A policy's input layer, then the shared encoder."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        hold_if_frozen(self[-1])
        return self


def built(encoder: Any, space: Space[Any]) -> nn.Module:
    """The `encoder` setting as a module."""
    made = make_encoder(encoder, space)
    if not isinstance(made, nn.Module):
        raise graftrl.GraftError(f"The encoder must be an nn.Module, not {type(made).__name__}.")
    return made


def split_encoder(
    members: Mapping[str, graftrl.Spaces],
    size: int,
    encoder: Any = None,
    critic_only: Sequence[str] = (),
    activation: type[nn.Module] = nn.Identity,
) -> tuple[dict[str, nn.Module], nn.Module]:
    """What each member runs by itself on its encoded observations, and the encoder that all run after that.

    Where the observations differ, the first is a layer of `size` features, and those are the encoder's input.
    Without an `encoder` of the user's, it is one layer of that size, with this `activation`.
    """
    features = {
        name: graftrl.RLModule(member, critic_only=critic_keys(member, critic_only)).observations.actor
        for name, member in members.items()
    }
    first, *others = map(own_space, members.values())
    if all(space == first for space in others):
        made = _layer(next(iter(features.values())), size, activation) if encoder is None else built(encoder, first)
        return {name: Own(member) for name, member in members.items()}, made
    inlets = {name: _layer(own, size, nn.Tanh) for name, own in features.items()}
    if encoder is None:
        return inlets, nn.Sequential(nn.Linear(size, size), activation())
    return inlets, built(encoder, Box(-1, 1, (size,), np.float32))


def _layer(features: Sequence[graftrl.Feature], size: int, activation: type[nn.Module]) -> nn.Module:
    joined = Joined(features)
    return nn.Sequential(joined, nn.Linear(joined.size, size), activation())
