"""`TensorReplay`: replay of rows of tensors, in preallocated storage."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftrl import Batch, GraftError, tree
from graftrl_replay.replay import Draw, Replay
from graftrl_replay.table import Layout, Table, as_tensor


class TensorReplay(Replay[Batch]):
    """An item is a dict of tensors, arrays or numbers, shaped as the first was. A batch is a dict of `[B, ...]`."""

    def setup(self) -> None:
        super().setup()
        self.table: Table | None = None
        self._on_cpu = self.context.device.type == "cpu"

    def add(self, item: Batch, *, version: int = 0) -> None:
        table = self.table or self.allocate(item, 0)
        values = table.checked(item, ())
        table.write(self.claim(1, version).item(), values)

    def extend(self, rows: Batch, *, version: int = 0) -> None:
        """Add each row of a dict of `[B, ...]` columns."""
        table = self.table or self.allocate(rows, 1)
        path, first = tree.items(rows)[0]
        leading = tuple((first if hasattr(first, "shape") else as_tensor(path, first)).shape[:1])
        if not leading:
            raise GraftError("`extend` takes columns of rows. For one row, use `add`.")
        values, capacity = table.checked(rows, leading), self.config.capacity
        for start in range(0, leading[0], capacity):
            piece = [value[start : start + capacity] for value in values]
            table.write(self.claim(len(piece[0]), version), piece)

    def allocate(self, example: Batch, rank: int, other_bytes: int = 0) -> Table:
        if not isinstance(example, dict) or not tree.leaves(example):
            raise GraftError(f"{type(self).__name__} takes dicts of tensors. ReplayBuffer takes any object.")
        layout = Layout(example, rank)
        self.check_fits(layout.row_bytes + other_bytes)
        self.table = Table(layout, self.config.capacity, self.context.device)
        return self.table

    def read(self, draw: Draw) -> Batch:
        """The sampler's weights multiply the column `weight`, or become it."""
        assert self.table is not None
        batch: Batch = self.table.read(draw.slots)
        if draw.weight is not None:
            weight = self.on_device(np.asarray(draw.weight, np.float32))
            if "weight" in batch:
                weight = batch["weight"] * weight.view(-1, *[1] * (batch["weight"].dim() - 1))
            batch["weight"] = weight
        return batch

    def on_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._on_cpu else tensor.to(self.context.device, non_blocking=True)

    def dump_contents(self) -> Any:
        return None if self.table is None else {"rows": self.table.dump(self.ledger.extent)}

    def load_contents(self, contents: Any) -> None:
        self.allocate(contents["rows"], 1).load(contents["rows"])
