"""A draw of transitions that is not yet gathered, so that gathering is part of the captured update."""

from typing import Any

import torch
from torch import Tensor

import graftrl
from graftrl import Batch, tree
from graftrl_replay import frames
from graftrl_replay.table import Layout


class Windows(graftrl.Rows):
    """`index` is `[n, B]` or `[n, T, B]`: each row and the n − 1 after it. A short window repeats its last."""

    def __init__(
        self, storage: Any, index: Tensor, scale: Tensor | None, layout: Layout, frame_layout: Layout | None
    ) -> None:
        super().__init__(storage, index, scale)
        self.layout, self.frame_layout = layout, frame_layout

    def gather(self) -> Batch:
        if len(self.index) == 1:
            batch = self.layout.gather(self.storage["rows"], self.index[0])
        else:
            batch = self._folded(self.layout.gather(self.storage["rows"], self.index))
        if self.frame_layout is not None:
            for name in ("obs", "next_obs"):
                batch[name] = frames.look_up(self.frame_layout, self.storage["frames"], batch[name])
        return self.scaled(batch)

    def _folded(self, steps: Batch) -> Batch:
        """One row for each window: from its first step to its last step's successor."""
        batch: Batch = tree.map(lambda column: column[0], steps)
        last = tree.map(lambda column: column[-1], steps)
        reward, discount = batch["reward"], batch["discount"]
        for k in range(1, len(self.index)):
            new = self.index[k] != self.index[k - 1]
            reward = torch.where(new, reward + discount * steps["reward"][k], reward)
            discount = torch.where(new, discount * steps["discount"][k], discount)
        batch = batch | {name: column for name, column in last.items() if name.startswith("next_")}
        batch = batch | {"reward": reward, "discount": discount}
        if self.index.dim() == 2:
            return batch | {"terminated": last["terminated"], "truncated": last["truncated"]}
        # Memory runs along a sequence until a row's own episode ends. Along the successors it must also stop
        # where two windows end in the same row.
        return batch | {"next_truncated": last["truncated"] | (self.index[-1] == self.index[-1].roll(-1, 0))}
