"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016) and dueling (Wang et al., 2016).

With a′ the best legal action at the successor, by Q if `double` and else by the target network Q̄:

    loss = huber(Q(obs, action) − (reward + discount·Q̄(successor, a′)))
"""

from typing import Annotated, Any

import torch
from gymnasium.spaces import Discrete
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import graftrl
from graftrl import Batch
from graftrl_nets import EpsilonGreedy, NetworkConfig, Trunk, WarmUp, mlp
from graftrl_replay import OffPolicy


class DQNModule(WarmUp):
    """The value `q` of each action, and an ε-greedy `dist` over the legal ones."""

    class Config(NetworkConfig, WarmUp.Config):
        epsilon: graftrl.Probability = "1..0.05@0.1"
        """The probability of a random action."""
        dueling: bool = False
        """Learn the state's value and each action's advantage in heads of their own."""

        def unused(self) -> dict[str, str]:
            return super().unused() | {"critic_only": "DQN acts by its critic"}

    config: Config

    def setup(self) -> None:
        if not isinstance(self.spaces.action, Discrete):
            raise graftrl.GraftError(
                f"DQN needs Discrete actions, not {self.spaces.action}. PPO takes any, and SAC and TD3 a Box."
            )
        hidden, activation = self.config.hidden, self.config.activation
        self.trunk = Trunk(self, self.config)
        self.head = mlp(self.trunk.size, hidden, self.dist_size, activation)
        self.value = mlp(self.trunk.size, hidden, 1, activation) if self.config.dueling else None

    def initial_state(self) -> Any:
        return self.trunk.initial_state()

    def forward(self, batch: Batch) -> graftrl.Outputs:
        features, state = self.trunk(batch)
        q, mask = self.head(features), batch.get("action_mask")
        if self.value is not None:
            legal = torch.ones_like(q) if mask is None else mask
            mean = (q * legal).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)
            q = self.value(features) + q - mean
        return graftrl.Outputs(
            q=q, dist=lambda: EpsilonGreedy(q, self.config.epsilon, mask), features=features, state=state
        )


class DQNLearner(graftrl.Learner):
    """Moves the module's `q` towards the reward and the target network's value of the successor."""

    class Config(graftrl.Learner.Config):
        double: bool = True
        """Choose the successor's action by the network being trained, which overestimates less."""
        target_every: graftrl.Count = 100
        """Updates between moves of the target network."""
        tau: graftrl.Probability = 1.0
        """How far the target network moves each time."""
        max_grad_norm: Annotated[float, Field(gt=0)] | None = 10.0
        """Gradients are scaled down to this norm."""

    config: Config

    def setup(self) -> None:
        self.target = graftrl.Target(self.module, self.config.tau, self.config.target_every)

    def loss(self, batch: Batch) -> graftrl.Loss:
        with torch.no_grad():
            after = graftrl.successor(batch)
            values = graftrl.needed(self.target(after), "q")
            judged = self.module(after)["q"] if self.config.double else values
            if "action_mask" in after:
                judged = torch.where(after["action_mask"], judged, -torch.inf)
            target = batch["reward"] + batch["discount"] * _pick(values, judged.argmax(-1))

        q = _pick(self.module(batch)["q"], batch["action"])
        loss = functional.smooth_l1_loss(q, target, reduction="none")
        return graftrl.Loss(loss, metrics={"q": q}, priority=(q - target).abs())


def _pick(values: Tensor, action: Tensor) -> Tensor:
    return values.gather(-1, action.unsqueeze(-1)).squeeze(-1)


class DQN(OffPolicy):
    """Deep Q-learning, for Discrete actions."""

    defaults = {
        "module": DQNModule,
        "learner": DQNLearner,
        "activation": "relu",
        "lr": 1e-3,
        "capacity": 100_000,
        "batch_size": 64,
        "rollout_steps": 4,
        "train_every": 4,
        "iteration_steps": 500,
    }
