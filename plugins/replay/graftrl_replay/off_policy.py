"""`OffPolicy`: the defaults that algorithms with replay share."""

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
