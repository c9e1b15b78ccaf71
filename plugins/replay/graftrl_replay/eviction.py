"""Which items leave a buffer."""

from typing import Any

import numpy as np

from graftrl_replay.ledger import NO_SLOTS, Slots
from graftrl_replay.rule import Rule


class Eviction(Rule):
    """Evicts what is too old or used up, and the oldest when there is no room. Subclass it for other rules."""

    def setup(self) -> None:
        self._used_up = NO_SLOTS

    def expired(self, version: int) -> Slots:
        """What to evict before a draw at this version."""
        if self.config.max_age is None:
            return self._used_up
        old = self.ledger.older_than(version - self.config.max_age)
        return np.union1d(old, self._used_up) if len(self._used_up) else old

    def surplus(self, count: int) -> Slots:
        """What to evict when `count` more slots are needed. It is asked again if that is not enough."""
        return self._used_up if len(self._used_up) else self.ledger.oldest(count)

    def drawn(self, slots: Slots) -> None:
        if self.config.max_uses is not None:
            self._used_up = np.union1d(self._used_up, slots[self.ledger.uses[slots] >= self.config.max_uses])

    def removed(self, slots: Slots) -> None:
        if len(self._used_up):
            self._used_up = self._used_up[self.ledger.serial[self._used_up] > 0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drawn(self.ledger.oldest(len(self.ledger)))
