"""Plain layers: the MLP, the CNN, and the default encoder of any observation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import graftrl

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}
Layers = TypeVar("Layers", bound=nn.Module)


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str = "relu", gain: float | None = None
) -> nn.Sequential:
    """With `gain`, the weights start orthogonal and the last layer's are scaled by it; else as torch has them."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *hidden]):
        layers += [nn.Linear(before, after), ACTIVATIONS[activation]()]
    last = nn.Linear([inputs, *hidden][-1], outputs)
    if gain is None:
        return nn.Sequential(*layers, last)
    return nn.Sequential(*map(orthogonal, layers), orthogonal(last, gain))


def orthogonal(layers: Layers, gain: float = math.sqrt(2)) -> Layers:
    for layer in layers.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return layers


class NatureCNN(nn.Module):
    """The network of Mnih et al. (2015), from `[B, C, H, W]` images (bytes, or floats up to 1) to 512 features."""

    size = 512

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(shape[0], 32, 8, stride=4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(inplace=True)),
        )
        with torch.no_grad():
            self.linear = nn.Linear(self.convolutions(torch.zeros(1, *shape)).numel(), self.size)
        orthogonal(self)

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions are fastest with the channels last in memory, so they stay there until the end.
        images = images.contiguous(memory_format=torch.channels_last)
        if not images.is_floating_point():  # Converted last and in place, since each copy as floats is costly.
            images = images.float().mul_(1 / 255)
        maps = self.convolutions(images)
        return torch.relu(self.linear(maps.permute(0, 2, 3, 1).flatten(1)))


class FeatureEncoder(nn.Module):
    """From a batch's `obs` to `[..., size]`: a CNN for each image, joined with everything else as it is."""

    def __init__(self, features: Sequence[graftrl.Feature]) -> None:
        super().__init__()
        self._images = [feature for feature in features if feature.image]
        self._others = [feature for feature in features if not feature.image]
        self.cnns = nn.ModuleList(NatureCNN(image.shape) for image in self._images)
        self.size = len(self.cnns) * NatureCNN.size + sum(math.prod(other.shape) for other in self._others)

    def forward(self, obs: Any) -> Tensor:
        parts = [other.flat(obs) for other in self._others]
        for i, image in enumerate(self._images):
            pixels = image.pixels(obs)
            parts.append(self.cnns[i](pixels.flatten(0, -4)).unflatten(0, pixels.shape[:-3]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
