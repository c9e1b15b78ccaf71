"""What the rules for eviction and for sampling have in common."""

from typing import Any

import numpy as np

from graftrl_replay.ledger import Ledger, Slots


class Rule:
    """Reads the `ledger` and the buffer's `config`, draws with `rng`, and hears what happens to the slots."""

    def __init__(self, ledger: Ledger, config: Any, rng: np.random.Generator) -> None:
        self.ledger, self.config, self.rng = ledger, config, rng
        self.setup()

    def setup(self) -> None:
        """Make whatever the rule keeps."""

    def added(self, slots: Slots) -> None:
        """These slots have new items."""

    def drawn(self, slots: Slots) -> None:
        """These slots' items have been used once more."""

    def removed(self, slots: Slots) -> None:
        """These slots' items are gone."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Runs once the ledger is loaded. The state is another rule's if the setting was changed on resuming."""
