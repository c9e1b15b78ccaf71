"""`OffPolicy`: the defaults that algorithms with replay share."""

from typing import Self

import graftrl
from graftrl_replay.transitions import TransitionReplay


class OffPolicy(graftrl.Algorithm):
    """A step, then an update from replay. A `WarmUp` module acts at random until learning starts."""

    defaults = {
        "buffer": TransitionReplay,
        "rollout_steps": 1,
        "learning_starts": 1000,
        "iteration_steps": 250,
    }

    def train(self, until: int | None = None) -> Self:
        super().train(until)
        if self.steps_left <= 0 and not self.learner.has_updated:
            graftrl.notify(
                f"the run made no update in its {self.steps:,} steps. It needs more than learning_starts, "
                "and a buffer that holds batch_size rows at once."
            )
        return self
