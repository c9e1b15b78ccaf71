"""The default module of the policy-gradient algorithms."""

import math
from typing import Annotated, Any

from pydantic import Field
from torch import nn

import graftrl
from graftrl_nets.layers import mlp
from graftrl_nets.trunk import NetworkConfig, Trunk


class ActorCritic(graftrl.RLModule):
    """An MLP for the policy (`dist`) and one for the `value`, on one encoder and memory."""

    class Config(NetworkConfig):
        initial_std: Annotated[float, Field(gt=0)] = 1.0
        """The deviation of continuous actions at the start, in units where bounded ones span −1 to 1."""

    config: Config

    def setup(self) -> None:
        hidden, activation = self.config.hidden, self.config.activation
        self.trunk = Trunk(self, self.config)
        # A small last layer makes the first policy nearly uniform.
        self.actor = mlp(self.trunk.size, hidden, self.dist_size, activation, gain=0.01)
        self.critic = mlp(self.trunk.critic_size, hidden, 1, activation, gain=1.0)
        log_stds = list(self.actions.parameters())
        if self.config.initial_std != 1 and not log_stds:
            raise graftrl.GraftError("The setting 'module.initial_std' would have no effect: no action is continuous.")
        for log_std in log_stds:
            nn.init.constant_(log_std, math.log(self.config.initial_std))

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
