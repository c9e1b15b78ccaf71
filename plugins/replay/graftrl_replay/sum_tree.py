"""Draws slots in proportion to their values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftrl_replay.ledger import Slots

Floats = NDArray[np.floating[Any]]

_BITS = 5
FAN_OUT = 1 << _BITS
"""Wide nodes make few levels, and in NumPy a level costs more than its arithmetic."""
WIDEST_TOP = 1024
MOST_CHANGES_HELD = 1024
_JUST_UNDER_1 = 1 - 1e-15
_RUNNING_SUM = np.tri(FAN_OUT, dtype=np.float32)


def lowest(values: Floats) -> float:
    """`values.min()`, at a third of its cost on a batch."""
    return float(values.item(values.argmin()))


def highest(values: Floats) -> float:
    return float(values.item(values.argmax()))


class SumTree:
    """Each sum is made afresh from its children, so rounding never builds up, and an empty branch is exactly 0."""

    def __init__(self, size: int) -> None:
        self._levels: list[Floats] = []
        while size > WIDEST_TOP:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros(size * FAN_OUT, np.float32))
        self._levels.append(np.zeros(size, np.float32))
        self._nodes = [level.reshape(-1, FAN_OUT) for level in self._levels[:-1]]
        self.values = self._levels[0]
        self._changed: list[Slots] = []

    def set(self, slots: Slots, values: Floats | float) -> None:
        self.values[slots] = values
        self._changed.append(slots)
        if len(self._changed) > MOST_CHANGES_HELD:
            self._add_up()

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Slots, Floats]:
        """Slots, drawn with replacement and roughly in order, and their values. Some value must be above 0."""
        self._add_up()
        running = self._levels[-1].astype(np.float64).cumsum()
        while True:
            # One from each of `count` equal shares of the total. In order, they are also quicker to find.
            marks = (np.arange(count, dtype=float) + rng.random(count)) * (running.item(-1) * _JUST_UNDER_1 / count)
            slots = running.searchsorted(marks, "right")
            for nodes in reversed(self._nodes):
                sums = _RUNNING_SUM.dot(nodes.take(slots, 0).T)
                passed = sums[:-1] <= rng.random(count, np.float32) * sums[-1]  # Fresh at each level, for precision.
                slots = (slots << _BITS) + np.add.reduce(passed.view(np.uint8), 0, np.uint8).astype(np.int64)
            values = self.values.take(slots)
            # A matrix product may round two equal sums differently, which leaves a sliver for an empty child.
            if lowest(values) > 0:
                return slots, values

    def _add_up(self) -> None:
        if self._changed:
            places = np.concatenate(self._changed) if len(self._changed) > 1 else self._changed[0]
            self._changed.clear()
            for nodes, above in zip(self._nodes, self._levels[1:], strict=True):
                places = places >> _BITS
                # Not by BLAS, whose rounding depends on a row's place, so that a loaded tree has the same sums.
                above[places] = np.einsum("ij->i", nodes.take(places, 0))
