"""What `load_policy` gives for one policy of several."""

from typing import Any

import graftrl
from graftrl_multiagent.lineup import OWN


class AgentPolicy(graftrl.Policy):
    """Takes an agent's own observation, also where its critic was trained on the env's state."""

    def act(self, obs: Any, mask: Any = None, state: Any = None, deterministic: bool = True) -> Any:
        return super().act({OWN: obs} if self.module.spaces.extra["wrapped"] else obs, mask, state, deterministic)
