"""The default module of the policy-gradient algorithms."""

from typing import Any

import graftrl
from graftrl_nets.layers import mlp
from graftrl_nets.trunk import NetworkConfig, Trunk


class ActorCritic(graftrl.RLModule):
    """An MLP for the policy (`dist`) and one for the `value`, on one encoder and memory."""

    class Config(NetworkConfig):
        pass

    config: Config

    def setup(self) -> None:
        hidden, activation = self.config.hidden, self.config.activation
        self.trunk = Trunk(self, self.config)
        # A small last layer makes the first policy nearly uniform.
        self.actor = mlp(self.trunk.size, hidden, self.dist_size, activation, gain=0.01)
        self.critic = mlp(self.trunk.critic_size, hidden, 1, activation, gain=1.0)

    def initial_state(self) -> Any:
        return self.trunk.initial_state()

    def forward(self, batch: graftrl.Batch) -> graftrl.Outputs:
        features, state = self.trunk(batch)
        return graftrl.Outputs(
            dist=lambda: self.distribution(self.actor(features), batch),
            value=lambda: self.critic(self.trunk.for_critic(features, batch)).squeeze(-1),
            features=features,
            state=state,
        )
