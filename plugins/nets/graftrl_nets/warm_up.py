"""Uniformly random actions at the start of a run."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

import graftrl
from graftrl import Batch, tree
from graftrl.distributions import Joint, Normal


class WarmUp(graftrl.RLModule):
    """Subclass this in place of `RLModule`. Masks are obeyed, and deterministic actions are the module's own."""

    class Config(graftrl.RLModule.Config):
        random_steps: Annotated[int, Field(ge=0)] | None = None
        """Act at random in each iteration that begins before this step; none means `learning_starts`."""

    config: Config
    learning_starts = 0
    """A replay buffer sets this to its own when the run is made."""

    def __init__(self, spaces: graftrl.Spaces, context: graftrl.Context | None = None, /, **settings: Any) -> None:
        super().__init__(spaces, context, **settings)
        # A tensor, so that the end of the warm-up needs no new compilation.
        self.warming_up = nn.Buffer(torch.tensor(False, device=self.device), persistent=False)

    def advance(self, step: int, steps: int) -> None:
        super().advance(step, steps)
        end = self.learning_starts if self.config.random_steps is None else self.config.random_steps
        self.warming_up.fill_(step < end)

    def act(self, batch: Batch, deterministic: bool = False) -> Batch:
        columns = super().act(batch, deterministic)
        if deterministic:
            return columns
        log_prob = columns["log_prob"]
        even = self.distribution(log_prob.new_zeros(*log_prob.shape, self.dist_size), batch)
        parts = even.parts if isinstance(even, Joint) else even
        drawn = [_uniform(part) for part in tree.leaves(parts)]
        random = {"action": tree.fill(parts, [action for action, _ in drawn]), "log_prob": sum(p for _, p in drawn)}
        chosen: Batch = tree.map(lambda ours, theirs: torch.where(self.warming_up, ours, theirs), random, columns)
        return columns | chosen


def _uniform(even: Any) -> tuple[Tensor, Tensor | float]:
    """An action and its log-probability, for one part of a distribution whose outputs were all 0."""
    if isinstance(even, Normal):
        return 2 * torch.rand_like(even.mean) - 1, -math.log(2) * even.log_std.numel()
    action = even.sample()
    return action, even.log_prob(action)
