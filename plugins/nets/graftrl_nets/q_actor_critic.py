"""The networks that SAC and TD3 share: an actor, and critics of a state and an action."""

import functools
import math
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

import graftrl
from graftrl_nets.layers import mlp
from graftrl_nets.trunk import NetworkConfig, Trunk
from graftrl_nets.warm_up import WarmUp


def box_shape(module: graftrl.RLModule) -> tuple[int, ...]:
    """The shape of a module's actions, which must be real numbers between bounds."""
    space = module.spaces.action
    if not isinstance(space, Box) or not module.actions.bounded:
        advice = "Give it bounds." if isinstance(space, Box) else "PPO takes any action space, and DQN a Discrete one."
        raise graftrl.GraftError(f"{type(module).__name__} needs a bounded Box of actions, not {space}. {advice}")
    return space.shape


def split_actor(module: graftrl.RLModule) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters of a module's `actor`, and all its others."""
    if not isinstance(actor := getattr(module, "actor", None), nn.Module):
        raise graftrl.GraftError(f"{type(module).__name__} must keep its policy's layers in `self.actor`.")
    own = set(actor.parameters())
    return list(actor.parameters()), [parameter for parameter in module.parameters() if parameter not in own]


class QActorCritic(WarmUp):
    """Gives `dist`, and `q`: a function from actions to `[critics, ...]` values. A subclass writes `policy`.

    The encoder and the memory are shared, and only the critics train them.
    """

    class Config(NetworkConfig, WarmUp.Config):
        critics: graftrl.Count = 2
        """How many critics there are. Targets take the lowest."""

    config: Config
    outputs_per_action: ClassVar[int] = 1

    def setup(self) -> None:
        hidden, activation = self.config.hidden, self.config.activation
        self.action_shape = box_shape(self)
        size = math.prod(self.action_shape)
        self.trunk = Trunk(self, self.config)
        self.actor = mlp(self.trunk.size, hidden, self.outputs_per_action * size, activation)
        self.critics = nn.ModuleList(
            mlp(self.trunk.critic_size + size, hidden, 1, activation) for _ in range(self.config.critics)
        )

    def policy(self, *outputs: Tensor) -> Any:
        """The distribution for the actor's `outputs_per_action` outputs, each shaped as actions are."""
        raise NotImplementedError

    def initial_state(self) -> Any:
        return self.trunk.initial_state()

    def forward(self, batch: graftrl.Batch) -> graftrl.Outputs:
        features, state = self.trunk(batch)
        return graftrl.Outputs(
            dist=lambda: self._dist(features.detach()),
            q=functools.partial(self._q, features, batch),
            features=features,
            state=state,
        )

    def _dist(self, features: Tensor) -> Any:
        outputs = self.actor(features).chunk(self.outputs_per_action, -1)
        return self.policy(*[output.reshape(output.shape[:-1] + self.action_shape) for output in outputs])

    def _q(self, features: Tensor, batch: graftrl.Batch, action: Tensor) -> Tensor:
        inputs = torch.cat([self.trunk.for_critic(features, batch), action.reshape(*features.shape[:-1], -1)], -1)
        return torch.stack([critic(inputs).squeeze(-1) for critic in self.critics])
