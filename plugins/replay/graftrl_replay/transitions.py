"""`TransitionReplay`: the buffer of off-policy algorithms."""

from typing import Any

import numpy as np
import torch

import graftrl
from graftrl import Batch, GraftError, tree
from graftrl_replay.frames import SMALLEST_SHARED, Frames
from graftrl_replay.ledger import Slots
from graftrl_replay.replay import Draw
from graftrl_replay.streams import Streams
from graftrl_replay.sum_tree import Floats
from graftrl_replay.table import Layout, as_array
from graftrl_replay.tensors import TensorReplay
from graftrl_replay.windows import Windows

NEEDED = ("obs", "next_obs", "reward", "discount", "terminated", "truncated", "valid", "weight")
RECURRENT_LENGTH = 16
SHARE_OF_HIGHEST = 0.9
"""A sequence's priority is this share of its rows' highest, and the rest of their mean (Kapturowski et al., 2019)."""


class TransitionReplay(TensorReplay):
    """Takes `[T, N]` rollouts, and holds each valid row as an item. Gives rows or sequences, of one step or n."""

    class Config(TensorReplay.Config):
        n_step: graftrl.Count = 1
        """Steps of reward in a row, before its successor's value stands for the rest."""
        sequence_length: graftrl.Count | None = None
        """Draw `[T, B]` sequences of this length; none means 16 for a recurrent module, else single rows."""

    config: Config

    def setup(self) -> None:
        super().setup()
        self._length = self.config.sequence_length
        self._streams: Streams | None = None
        self._frames: Frames | None = None
        self._storage: dict[str, Any] = {}
        if self.config.n_step > self.config.capacity or (self._length or 1) > self.config.batch_size:
            raise GraftError(
                "n_step can be at most capacity, and sequence_length at most batch_size, which counts rows."
            )

    def add(self, item: Batch, *, version: int = 0) -> None:
        if self.table is None:
            self._begin(item)
        assert self.table is not None
        valid = as_array(item["valid"])
        count, capacity = np.count_nonzero(valid), self.config.capacity
        if count == valid.size <= capacity and self._streams is None and self._frames is None:
            values = self.table.checked(item, valid.shape)
            self.table.write(self.claim(valid.size, version).reshape(valid.shape), values)
            return
        times, streams = valid.nonzero()
        for start in range(0, count, capacity):
            piece = slice(start, start + capacity)
            self._add_rows(item, times[piece], streams[piece], version)

    def _add_rows(self, rollout: Batch, times: Slots, streams: Slots, version: int) -> None:
        assert self.table is not None
        count, size = len(times), rollout["valid"].shape
        rows = tree.map(lambda column: column.flatten(0, 1), rollout)
        if count < size.numel():
            index = torch.from_numpy(times * size[1] + streams)
            rows = tree.map(lambda column: column[index], rows)
        if self._frames is None:
            values = self.table.checked(rows, (count,))
            slots = self.claim(count, version)
        else:
            frames = self._frames.checked(rows, count)
            self.table.checked(_numbered(rows, np.zeros((count, 2), np.int64)), (count,))
            slots = self.claim(count, version)
            values = self.table.checked(_numbered(rows, self._frames.write(slots, streams, frames)), (count,))
        self.table.write(slots, values)
        if self._streams is not None:
            self._streams.link(slots, streams, rows)

    def extend(self, rows: Batch, *, version: int = 0) -> None:
        """Add `[B, ...]` rows, as one stream in order of time."""
        self.add(tree.map(lambda column: column.unsqueeze(1), rows), version=version)

    def _begin(self, rollout: Batch) -> None:
        if missing := [name for name in NEEDED if not isinstance(rollout, dict) or name not in rollout]:
            raise GraftError(f"A rollout needs the column {missing[0]!r}. TensorReplay takes any columns.")
        if not isinstance(rollout["valid"], torch.Tensor) or rollout["valid"].dim() != 2:
            raise GraftError("A rollout's columns must be tensors of shape [T, N, ...].")
        frame = Layout(rollout["obs"], 2)
        if frame.row_bytes < SMALLEST_SHARED:
            self._allocate(rollout, 2, None)
        else:
            self._allocate(_numbered(rollout, np.zeros((1, 1, 2), np.int64)), 2, frame)

    def _allocate(self, example: Batch, rank: int, frame: Layout | None) -> None:
        config = self.config
        self.allocate(example, rank, 0 if frame is None else frame.row_bytes)
        if frame is not None:
            self._frames = Frames(frame, config.capacity, self.context.device)
        if self._length is None and "state" in example:
            self._length = min(RECURRENT_LENGTH, config.batch_size)
        if config.n_step > 1 or self._length is not None:
            self._streams = Streams(self.ledger)

    def cut(self) -> None:
        if self._streams is not None:
            self._streams.cut()

    def release(self, slots: Slots) -> None:
        if self._frames is not None:
            self._frames.release(slots)

    def draw_size(self) -> int:
        return self.config.batch_size // (self._length or 1)

    def read(self, draw: Draw) -> Batch:
        return self.for_learner(draw).gather()

    def for_learner(self, draw: Draw) -> Windows:
        assert self.table is not None
        index, scale, frames = draw.slots, draw.weight, self._frames
        if self._streams is None:
            index = index[None]
        else:
            if self._length is not None:
                index = self._streams.walk(index, self._length, within_episode=False)
                real = np.diff(index, axis=0, prepend=-1) != 0
                scale = real * (1.0 if scale is None else scale)
            index = self._streams.walk(index, self.config.n_step, within_episode=True)
        # The same object for as long as the tensors are, which lets a capture run again unchecked.
        if not self._storage or (frames is not None and self._storage["frames"][1] is not frames.blocks[1]):
            self._storage = {"rows": self.table.blocks, "frames": () if frames is None else frames.blocks}
        return Windows(
            self._storage,
            self.on_device(index),
            None if scale is None else self.on_device(scale.astype(np.float32)),
            self.table.layout,
            None if frames is None else frames.layout,
        )

    def item_priorities(self, batch: Any, priorities: Floats) -> Floats:
        if self._length is None or priorities.shape != batch.scale.shape:
            return priorities
        real = as_array(batch.scale) > 0
        highest, mean = priorities.max(0, where=real, initial=0), priorities.mean(0, where=real)
        return np.asarray(SHARE_OF_HIGHEST * highest + (1 - SHARE_OF_HIGHEST) * mean)

    def dump_contents(self) -> Any:
        contents = super().dump_contents()
        if contents is not None:
            contents["gamma"] = self.context.gamma
        if self._frames is not None:
            contents["frames"] = self._frames.state_dict(self.ledger.extent)
        if self._streams is not None:
            contents["streams"] = self._streams.state_dict()
        return contents

    def load_contents(self, contents: Any) -> None:
        frames = contents.get("frames")
        self._allocate(contents["rows"], 1, None if frames is None else Layout(frames["main"], 1))
        assert self.table is not None
        rows, before, gamma = contents["rows"], contents.get("gamma", self.context.gamma), self.context.gamma
        if self.in_run and before != gamma:
            rows = rows | {"discount": rows["discount"] * (gamma / before) if before else gamma * ~rows["terminated"]}
        self.table.load(rows)
        if self._frames is not None:
            self._frames.load_state_dict(contents["frames"])
        if self._streams is not None and "streams" in contents:
            self._streams.load_state_dict(contents["streams"])
        elif self._streams is not None:
            graftrl.notify("the saved rows were stored as single steps, so only new ones form windows and sequences.")


def _numbered(rows: Batch, numbers: np.ndarray) -> Batch:
    """`rows` with the numbers of their frames in place of the observations."""
    return rows | {"obs": numbers[..., 0], "next_obs": numbers[..., 1]}
