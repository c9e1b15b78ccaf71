"""Running normalisation. Its statistics are buffers of the module, so they travel with the policy."""

import torch
from torch import Tensor, nn

CLIP = 10.0
"""Normalised values are kept within this many deviations."""


class Normalizer(nn.Module):
    """Subtracts a running mean and divides by a running deviation.

    What `record` learns takes effect at `commit`, so a rollout is trained on as it was seen when acting.
    """

    def __init__(self, shape: tuple[int, ...] = (), centre: bool = True) -> None:
        super().__init__()
        self.centre = centre
        self.frozen = False
        """While true, the statistics stay as they are."""
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.shift = nn.Buffer(torch.zeros(shape))
        self.scale = nn.Buffer(torch.ones(shape))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.shift) * self.scale).clamp(-CLIP, CLIP)

    def record(self, rows: Tensor) -> None:
        """Learn from `[B, *shape]` rows."""
        if len(rows) and not self.frozen:
            self.merge(len(rows), *torch.var_mean(rows.double(), 0, correction=0))

    def merge(self, count: int, variance: Tensor, mean: Tensor) -> None:
        """Merge the moments of `count` rows into the running ones (Chan et al., 1979)."""
        if not self.frozen:
            self.count.add_(count)
            share, gap = count / self.count, mean - self.mean
            self.mean.add_(share * gap)
            self.variance.add_(share * (variance - self.variance + (1 - share) * gap.square()))

    def commit(self) -> None:
        if self.frozen:
            return
        if self.centre:
            self.shift.copy_(self.mean)
        # What has never varied has no scale to divide by.
        self.scale.copy_(torch.where(self.variance > 1e-16, self.variance.rsqrt(), 1))
