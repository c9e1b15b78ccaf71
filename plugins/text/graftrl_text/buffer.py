"""`GroupReplay`: the generic replay buffer, with a prompt's group of replies as its item."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import graftrl
from graftrl import Batch
from graftrl_replay import Draw, ReplayBuffer


class GroupReplay(ReplayBuffer[dict[str, Any]]):
    """Holds groups of replies, each with the version that sampled it. A draw is one update's rows."""

    class Config(ReplayBuffer.Config):
        max_uses: graftrl.Count | None = 1
        """Updates that a group may take part in."""

        def unused(self) -> dict[str, str]:
            sizes = dict.fromkeys(("batch_size", "capacity"), "prompts_per_step and steps_per_rollout set the sizes")
            pace = ("shards", "learning_starts", "train_every", "gradient_steps")
            storing = dict.fromkeys(("collate", "encode", "decode"), "groups are stored and joined as tensors")
            return super().unused() | sizes | dict.fromkeys(pace, "a step is one update") | storing

    config: Config

    def add(self, item: Batch, *, version: int = 0) -> None:
        """Store each column of a `[group_size, prompts]` rollout."""
        for prompt in range(item["weight"].shape[1]):
            super().add(graftrl.tree.map(lambda column, at=prompt: column[:, at], item), version=version)

    def ready(self, *, version: int = 0) -> bool:
        """Whether enough groups for an update are still of use."""
        self.evict(version=version)
        return len(self) >= self.config.batch_size

    def batches(self, *, version: int = 0) -> Iterator[Batch]:
        for draw in self.draw(version=version) or ():
            self._drawn = draw
            yield self.for_learner(draw)

    def read(self, draw: Draw) -> Batch:
        batch: Batch = graftrl.tree.gather(self._joined, self.items(draw))
        return batch

    def for_learner(self, draw: Draw) -> Batch:
        batch = self.read(draw)
        if draw.weight is None:
            return batch
        weight = batch["weight"]
        return batch | {"weight": weight * weight.new_tensor(draw.weight.repeat(self._sizes(draw)))}

    def feedback(self, batch: Any, update: graftrl.Update) -> None:
        if self.sampler.uses_priorities:
            groups = update.priority.abs().split(self._sizes(self._drawn))
            self.prioritize(self._drawn, torch.stack([group.mean() for group in groups]))

    def _sizes(self, draw: Draw) -> list[int]:
        return [len(group["weight"]) for group in self.items(draw)]

    def _joined(self, columns: list[Tensor]) -> Tensor:
        if columns[0].dim() > 1:  # Rollouts differ in their numbers of tokens.
            width = max(column.shape[-1] for column in columns)
            columns = [torch.nn.functional.pad(column, (0, width - column.shape[-1])) for column in columns]
        return torch.cat(columns).to(self.context.device)
