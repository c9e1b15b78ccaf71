"""Which items a buffer gives."""

from typing import Any

import numpy as np

from graftrl_replay.ledger import Slots
from graftrl_replay.rule import Rule
from graftrl_replay.sum_tree import Floats, SumTree, highest, lowest

LEAST_PRIORITY = 1e-6
"""Added to every priority, so that each item can still be drawn."""
MOST_PRIORITY = 1e25
"""Higher ones count as this, so that their sum fits a float32."""


class Sampler(Rule):
    """Draws uniformly, without replacement. Subclass it for other rules."""

    uses_priorities = False
    """Whether to call `prioritize` after each update."""

    def draw(self, count: int) -> tuple[Slots, Floats | None]:
        """`count` slots, of at least that many, and any weights that make up for how they were chosen."""
        return self.ledger.random(count, self.rng), None

    def prioritize(self, slots: Slots, priorities: Floats) -> None:
        """Hear the new priorities of items that were drawn."""


class Newest(Sampler):
    """Draws the items that came last, newest first."""

    def draw(self, count: int) -> tuple[Slots, None]:
        return self.ledger.newest(count), None


class Prioritized(Sampler):
    """Draws with replacement, with probability P ∝ priority^α and weight ∝ P^−β (Schaul et al., 2016).

    A new item has the highest priority so far.
    """

    uses_priorities = True

    def setup(self) -> None:
        self._tree = SumTree(self.ledger.capacity)
        self._highest = 1.0
        self._correction = self.config.priority_correction.numpy()  # A view, which follows the schedule.

    def draw(self, count: int) -> tuple[Slots, Floats]:
        slots, values = self._tree.draw(count, self.rng)
        if self.config.shards > 1:  # Each shard must come from the whole buffer.
            order = self.rng.permutation(count)
            slots, values = slots[order], values[order]
        return slots, (lowest(values) / values) ** self._correction.item()

    def prioritize(self, slots: Slots, priorities: Floats) -> None:
        values = np.minimum(priorities + LEAST_PRIORITY, MOST_PRIORITY) ** self.config.priority_exponent
        self._highest = max(self._highest, highest(values))
        self._tree.set(slots, values)

    def added(self, slots: Slots) -> None:
        self._tree.set(slots, self._highest)

    def removed(self, slots: Slots) -> None:
        self._tree.set(slots, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"priorities": self._tree.values[: self.ledger.extent].copy(), "highest": self._highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        slots = self.ledger.oldest(len(self.ledger))
        self._highest = state.get("highest", 1.0)
        self._tree.set(slots, state["priorities"][slots] if "priorities" in state else self._highest)


SAMPLERS = {"uniform": Sampler, "prioritized": Prioritized, "newest": Newest}
