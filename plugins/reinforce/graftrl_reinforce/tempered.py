"""A softmax temperature. It belongs to the module, so that acting, training and a saved policy agree on it."""

from typing import Annotated, Any

from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor

import graftrl
from graftrl_nets import ActorCritic


class Tempered(graftrl.RLModule):
    """A base class for modules whose logits are divided by a temperature."""

    class Config(graftrl.RLModule.Config):
        temperature: Annotated[float, Field(gt=0)] = 1.0
        """Divides the logits: above 1 the policy explores more, below 1 less."""

    config: Config

    def __init__(self, spaces: graftrl.Spaces, context: graftrl.Context | None = None, /, **settings: Any) -> None:
        super().__init__(spaces, context, **settings)
        leaves = graftrl.tree.leaves(graftrl.spaces.nest(spaces.action))
        if self.config.temperature != 1 and any(isinstance(leaf, Box) for leaf in leaves):
            raise graftrl.GraftError("A temperature divides logits, and continuous actions have none.")

    def distribution(self, outputs: Tensor, batch: graftrl.Batch) -> Any:
        temperature = self.config.temperature
        return super().distribution(outputs if temperature == 1 else outputs / temperature, batch)


class TemperedActorCritic(Tempered, ActorCritic):
    """The default actor and critic, with a temperature."""

    class Config(Tempered.Config, ActorCritic.Config):
        pass

    config: Config
