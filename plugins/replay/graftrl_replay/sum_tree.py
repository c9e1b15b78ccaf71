"""Draws slots in proportion to their values."""

import numpy as np
from numpy.typing import NDArray

from graftrl_replay.ledger import Slots

Floats = NDArray[np.float64]

FAN_OUT = 16
"""Wide nodes make few levels, and in NumPy a level costs more than its arithmetic."""
WIDEST_TOP = 4096
MOST_CHANGES_HELD = 1024
_RUNNING_SUM = np.triu(np.ones((FAN_OUT, FAN_OUT)))


class SumTree:
    """Each sum is made afresh from its children, so rounding never builds up, and an empty branch is exactly 0."""

    def __init__(self, size: int) -> None:
        self._levels: list[Floats] = []
        while size > WIDEST_TOP:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros(size * FAN_OUT))
        self._levels.append(np.zeros(size))
        self._nodes = [level.reshape(-1, FAN_OUT) for level in self._levels[:-1]]
        self.values = self._levels[0]
        self._changed: list[Slots] = []

    def set(self, slots: Slots, values: Floats | float) -> None:
        self.values[slots] = values
        self._changed.append(slots)
        if len(self._changed) > MOST_CHANGES_HELD:
            self._add_up()

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Slots, Floats]:
        """Slots, drawn with replacement, and their values. Some value must be above 0."""
        self._add_up()
        running = self._levels[-1].cumsum()
        while True:
            top, *below = rng.random((len(self._levels), count))
            top.sort()  # A search is much quicker in order.
            slots = running.searchsorted(top * running[-1], "right")
            rng.shuffle(slots)
            for nodes, uniform in zip(reversed(self._nodes), below, strict=True):
                sums = nodes.take(slots, 0) @ _RUNNING_SUM
                slots = slots * FAN_OUT + (sums > (uniform * sums[:, -1])[:, None]).argmax(1)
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
