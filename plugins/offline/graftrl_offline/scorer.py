"""The default module for tables."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

import graftrl
from graftrl_nets import mlp
from graftrl_reinforce import Tempered

CONTEXT_SIZE, SHARED_SIZE = 8, 16
"""The shared scorer runs once for each action of each row, so it is narrow."""


class _RowNetwork(nn.Module):
    """An MLP on a row's numbers and one-hot categories. Its first layer looks the categories up."""

    def __init__(self, space: Any, hidden: tuple[int, ...], outputs: int, activation: str, gain: float) -> None:
        super().__init__()
        self.numbers = space["numbers"].shape[0] if "numbers" in space.spaces else 0
        layers = list(mlp(max(self.numbers, 1), hidden, outputs, activation, gain))
        self.first, self.rest = layers[0], nn.Sequential(*layers[1:])
        if "categories" in space.spaces:
            sizes = space["categories"].nvec
            self.starts = nn.Buffer(torch.from_numpy(np.cumsum(sizes) - sizes), persistent=False)
            self.table = nn.Embedding(int(sizes.sum()), (*hidden, outputs)[0])
            nn.init.normal_(self.table.weight, std=0.1 if hidden else 0.1 * gain)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        summed = self.first(obs["numbers"]) if self.numbers else self.first.bias
        if "categories" in obs:
            summed = summed + self.table(obs["categories"] + self.starts).sum(-2)
        outputs: Tensor = self.rest(summed)
        return outputs


class Scorer(Tempered):
    """Scores a table's actions: an MLP on the row, plus one small network, shared by all, on each action's features."""

    class Config(Tempered.Config):
        hidden: graftrl.Sizes = (64,)
        """The widths of the hidden layers."""
        activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "relu"
        """The hidden layers' activation."""

        def unused(self) -> dict[str, str]:
            return {"normalize": "a table's numbers are always scaled", "critic_only": "the critic sees the row"}

    config: Config

    def setup(self) -> None:
        space: Any = self.spaces.observation
        if "encoding" not in self.spaces.extra:
            raise graftrl.GraftError("The module 'scorer' is for tables. Give one, as data=FILE.")
        hidden, activation = self.config.hidden, self.config.activation
        self.actor = _RowNetwork(space, hidden, self.dist_size, activation, gain=0.01)
        self.critic = _RowNetwork(space, hidden, 1, activation, gain=0.01)
        if "per_action" in space.spaces:
            features = space["per_action"].shape[1]
            self.context = _RowNetwork(space, (), CONTEXT_SIZE, activation, gain=1.0)
            self.shared = mlp(features + CONTEXT_SIZE, (SHARED_SIZE,), 1, activation, gain=0.01)
            self.direct = nn.Parameter(torch.zeros(features))

    def forward(self, batch: graftrl.Batch) -> graftrl.Outputs:
        obs = batch["obs"]
        return graftrl.Outputs(
            dist=lambda: self.distribution(self.scores(obs), batch), value=lambda: self.critic(obs).squeeze(-1)
        )

    def scores(self, obs: dict[str, Tensor]) -> Tensor:
        """`[..., actions]` logits."""
        scores: Tensor = self.actor(obs)
        if "per_action" in obs:
            own = obs["per_action"]
            context = self.context(obs).unsqueeze(-2).expand(*own.shape[:-1], -1)
            scores = scores + (own * self.direct).sum(-1) + self.shared(torch.cat([own, context], -1)).squeeze(-1)
        return scores
