"""What every bundled network has before its heads: an encoder, then memory if it is asked for."""

import inspect
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

import graftrl
from graftrl_nets.layers import FeatureEncoder


class NetworkConfig(graftrl.RLModule.Config):
    """The settings of a module that is a `Trunk` with MLP heads."""

    hidden: graftrl.Sizes = (64, 64)
    """The widths of each head's hidden layers."""
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "tanh"
    """The hidden layers' activation."""
    encoder: graftrl.Reference | None = None
    """Your nn.Module from observations to `[B, features]`, or a function of the observation space that makes one."""
    memory: Literal["lstm", "gru"] | None = None
    """A recurrent layer after the encoder."""
    memory_size: graftrl.Count = 64
    """Its width."""

    def unused(self) -> dict[str, str]:
        return {} if self.memory else {"memory_size": "there is no memory unless memory=lstm or memory=gru"}


class Trunk(nn.Module):
    """From a batch to `[..., size]` features and the next state. The critic's keys bypass it."""

    def __init__(self, module: graftrl.RLModule, config: NetworkConfig) -> None:
        super().__init__()
        # Bound methods, since holding the module itself would make it a layer of its own layer.
        self._unroll, self._encode = module.unroll, module.observations.encode
        self._rank = module.observations.rank
        self._own_encoder = config.encoder is not None
        if config.encoder is None:
            self.encoder: nn.Module = FeatureEncoder(module.observations.actor)
            self.size: int = self.encoder.size
        else:
            self.encoder = make_encoder(config.encoder, module.spaces.observation)
            self.size = _output_size(self.encoder, module)
        self.memory: nn.RNNCellBase | None = None
        if config.memory is not None:
            self.memory = _memory(config.memory, self.size, config.memory_size)
            self.size = config.memory_size
        self.critic_encoder = FeatureEncoder(module.observations.critic_only)
        self.critic_size = self.size + self.critic_encoder.size

    def initial_state(self) -> Tensor | None:
        """Zeros. An LSTM's output and cell lie side by side in one tensor."""
        if self.memory is None:
            return None
        return self.memory.weight_hh.new_zeros(self.size * (2 if isinstance(self.memory, nn.LSTMCell) else 1))

    def forward(self, batch: graftrl.Batch) -> tuple[Tensor, Any]:
        features = self._by_own_encoder(batch["obs"]) if self._own_encoder else self.encoder(batch["obs"])
        return (features, None) if self.memory is None else self._unroll(self._remember, features, batch)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        hold_if_frozen(self.encoder)
        return self

    def for_critic(self, features: Tensor, batch: graftrl.Batch) -> Tensor:
        """`[..., critic_size]`: the features, with those of the keys that only the critic sees."""
        if self.critic_size == self.size:
            return features
        return torch.cat([features, self.critic_encoder(batch["obs"])], -1)

    def _by_own_encoder(self, obs: Any) -> Tensor:
        encoded = self._encode(obs)
        if self._rank(obs) == 1:
            return self.encoder(encoded)  # type: ignore[no-any-return]
        features: Tensor = self.encoder(graftrl.tree.map(lambda leaf: leaf.flatten(0, 1), encoded))
        return features.reshape(*graftrl.tree.leaves(encoded)[0].shape[:2], -1)

    def _remember(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        assert self.memory is not None
        if isinstance(self.memory, nn.GRUCell):
            state = self.memory(features, state)
            return state, state
        output, cell = self.memory(features, state.chunk(2, -1))
        return output, torch.cat([output, cell], -1)


def hold_if_frozen(encoder: nn.Module) -> None:
    """Put a frozen encoder back in eval mode, so that its BatchNorm statistics are frozen too."""
    if (weights := list(encoder.parameters())) and not any(weight.requires_grad for weight in weights):
        encoder.eval()


def make_encoder(encoder: Any, space: Any) -> Any:
    """What the `encoder` setting stands for: itself, or what it makes for the observation `space`."""
    if isinstance(encoder, nn.Module):
        return encoder
    return encoder(space) if inspect.signature(encoder).parameters else encoder()


def _memory(kind: str, inputs: int, size: int) -> nn.RNNCellBase:
    """A cell that remembers from the start. With torch's own weights, a cue fades before it can be rewarded."""
    cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, size)
    with torch.no_grad():
        cell.weight_ih.normal_(std=inputs**-0.5)
        nn.init.orthogonal_(cell.weight_hh)
        cell.bias_hh.zero_()
        cell.bias_ih.zero_()[size : 2 * size] = 1  # The gate that keeps the old state, in either kind.
    return cell


def _output_size(encoder: Any, module: graftrl.RLModule) -> int:
    if not isinstance(encoder, nn.Module):
        raise graftrl.GraftError(f"The encoder must be an nn.Module, not {type(encoder).__name__}.")
    example = graftrl.tree.map(lambda feature: torch.zeros(2, *feature.shape), module.observations.nest)
    with torch.no_grad():
        features = encoder.cpu().eval()(example)
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise graftrl.GraftError(f"The encoder must give [B, features], but for B = 2 it gave {found}.")
    return features.shape[1]
