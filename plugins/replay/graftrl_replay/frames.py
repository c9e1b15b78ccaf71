"""Large observations, each stored once though it is one row's `next_obs` and the following row's `obs`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftrl import tree
from graftrl_replay.table import Layout, Table

SMALLEST_SHARED = 1024
"""An observation of fewer bytes is kept twice, in its rows, where it is quicker to read."""


class Frames:
    """Numbered observations, each kept while a row refers to it.

    An episode has one observation more than it has rows. Those beyond `capacity` go to a second table, which
    grows as needed without the first ever being copied.
    """

    def __init__(self, layout: Layout, capacity: int, device: torch.device) -> None:
        self.layout = layout
        self._main, self._spare = Table(layout, capacity, device), Table(layout, capacity // 64 + 64, device)
        self._users = np.zeros(2 * capacity, np.int32)
        self._free: list[int] = []
        self._extent = 0
        self._of_slot = np.zeros((capacity, 2), np.int64)
        self._latest: dict[int, int] = {}
        """Each stream's last `next_obs`, which its next `obs` most likely equals."""

    @property
    def blocks(self) -> tuple[tuple[Tensor, ...], ...]:
        return self._main.blocks, self._spare.blocks

    def checked(self, rows: dict[str, Any], count: int) -> list[list[Any]]:
        return [self._main.checked(rows[name], (count,)) for name in ("obs", "next_obs")]

    def write(self, slots: np.ndarray, streams: np.ndarray, checked: list[list[Any]]) -> np.ndarray:
        """Store the observations of these rows, in order of time. Returns their numbers, `[rows, 2]`."""
        for row, (slot, stream) in enumerate(zip(slots.tolist(), streams.tolist(), strict=True)):
            obs, next_obs = ([column[row] for column in columns] for columns in checked)
            first = self._latest.get(stream)
            if first is not None and self._users[first] and self._holds(first, obs):
                self._users[first] += 1
            else:
                first = self._store(obs)
            self._latest[stream] = self._store(next_obs)
            self._of_slot[slot] = first, self._latest[stream]
        return np.asarray(self._of_slot[slots])

    def release(self, slots: np.ndarray) -> None:
        for number in self._of_slot[slots].ravel().tolist():
            self._users[number] -= 1
            if not self._users[number]:
                self._free.append(number)

    def _store(self, values: list[Any]) -> int:
        if not self._free:
            self._free.append(self._extent)
            self._extend(self._extent + 1)
        number = self._free.pop()
        table, place = self._locate(number)
        table.write(place, values)
        self._users[number] = 1
        return number

    def _holds(self, number: int, values: list[Any]) -> bool:
        table, place = self._locate(number)
        return table.holds(place, values)

    def _locate(self, number: int) -> tuple[Table, int]:
        return (self._main, number) if number < self._main.size else (self._spare, number - self._main.size)

    def _extend(self, extent: int) -> None:
        self._extent = extent
        while extent > self._main.size + (old := self._spare).size:
            self._spare = Table(self.layout, min(4 * old.size, self._main.size), old.device)
            for block, kept in zip(self._spare.blocks, old.blocks, strict=True):
                block[: old.size] = kept

    def state_dict(self, slots: int) -> dict[str, Any]:
        return {
            "main": self._main.dump(self._extent),
            "spare": self._spare.dump(max(self._extent - self._main.size, 0)),
            "users": self._users[: self._extent].copy(),
            "free": np.array(self._free, np.int64),
            "of_slot": self._of_slot[:slots].copy(),
            "latest": dict(self._latest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._extend(len(state["users"]))
        self._main.load(state["main"])
        self._spare.load(state["spare"])
        self._users[: self._extent] = state["users"]
        self._of_slot[: len(state["of_slot"])] = state["of_slot"]
        self._free, self._latest = state["free"].tolist(), dict(state["latest"])


def look_up(layout: Layout, blocks: tuple[tuple[Tensor, ...], ...], numbers: Tensor) -> Any:
    """The observations with these numbers, from `Frames.blocks`."""
    main, spare = blocks
    size = len(main[0])

    def choose(first: Tensor, second: Tensor) -> Tensor:
        return torch.where((numbers < size).view(*numbers.shape, *[1] * (first.dim() - numbers.dim())), first, second)

    in_main, in_spare = numbers.clamp(max=size - 1), (numbers - size).clamp(min=0)
    return tree.map(choose, layout.gather(main, in_main), layout.gather(spare, in_spare))
