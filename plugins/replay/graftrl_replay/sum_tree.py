"""Draws slots in proportion to their values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftrl_replay.ledger import Slots

Floats = NDArray[np.floating[Any]]

FAN_OUT = 32
"""Wide nodes make few levels, and in NumPy a level costs more than its arithmetic."""
WIDEST_TOP = 1024
MOST_CHANGES_HELD = 1024
_JUST_UNDER_1 = 1 - 1e-15
_RUNNING_SUM = np.tri(FAN_OUT, dtype=np.float32)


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
        running = self._levels[-1].cumsum(dtype=np.float64)
        while True:
            # One from each of `count` equal shares of the total. In order, they are also quicker to find.
            marks = (np.arange(count) + rng.random(count)) * (running[-1] * _JUST_UNDER_1 / count)
            slots = running.searchsorted(marks, "right")
            uniforms = rng.random((len(self._nodes), count), np.float32)  # Fresh at each level, for precision.
            for nodes, uniform in zip(reversed(self._nodes), uniforms, strict=True):
                sums = _RUNNING_SUM @ nodes.take(slots, 0).T
                passed = sums[:-1] <= uniform * sums[-1]
                slots = slots * FAN_OUT + np.add.reduce(passed.view(np.uint8), 0, np.uint8)
            values = self.values.take(slots)
            # A matrix product may round two equal sums differently, which leaves a sliver for an empty child.
            if np.count_nonzero(values) == count:
                return slots, values

    def _add_up(self) -> None:
        if self._changed:
            places = np.concatenate(self._changed)
            self._changed.clear()
            for nodes, above in zip(self._nodes, self._levels[1:], strict=True):
                places = places // FAN_OUT
                above[places] = np.einsum("ij->i", nodes.take(places, 0))
