"""`RLModule`: the networks, as a function from a batch to named outputs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from graftrl import observations, tree
from graftrl.actions import Actions
from graftrl.batch import Batch
from graftrl.config import Listed
from graftrl.errors import GraftError
from graftrl.normalize import Normalizer
from graftrl.part import Context, Part
from graftrl.spaces import MASK, Spaces


class Outputs(Mapping[str, Any]):
    """A module's outputs, where one given as a `lambda` is computed when first read.

    So acting does not pay for the value head, nor a target for the policy's.
    """

    def __init__(self, **outputs: Any) -> None:
        self._outputs = outputs
        self._grad = torch.is_grad_enabled()

    def __getitem__(self, name: str) -> Any:
        output = self._outputs[name]
        if isinstance(output, FunctionType):
            compute = output if torch.is_grad_enabled() == self._grad else functools.partial(self._as_made, output)
            output = self._outputs[name] = compute()
        return output

    def _as_made(self, compute: Callable[[], Any]) -> Any:
        with torch.set_grad_enabled(self._grad):
            return compute()

    def __setitem__(self, name: str, output: Any) -> None:
        self._outputs[name] = output

    def __contains__(self, name: object) -> bool:
        return name in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __or__(self, more: dict[str, Any]) -> "Outputs":
        return Outputs(**(self._outputs | more))


_OUTPUTS = dict, Outputs


def needed(outputs: Mapping[str, Any], name: str) -> Any:
    """`outputs[name]`, or an error that tells a module's author what the algorithm wants."""
    if name not in outputs:
        raise GraftError(f"This algorithm needs {name!r} from the module, which gives only {list(outputs)}.")
    return outputs[name]


def _normalize_choice(written: Any) -> Any:
    return {"true": "both", "false": "none"}.get(str(written).lower(), written)


class RLModule(nn.Module, Part):
    """Make layers in `setup`, and return named outputs from `forward`: `dist` to act, and any others."""

    class Config(Part.Config):
        normalize: Annotated[Literal["obs", "reward", "both", "none"], BeforeValidator(_normalize_choice)] = "none"
        """What to normalise by running statistics: obs, reward, both (or true), or none (or false)."""
        critic_only: Annotated[tuple[str, ...], Listed] = ()
        """Keys of a Dict observation that the critic sees and the actor does not."""

    config: Config

    def __init__(self, spaces: Spaces, context: Context | None = None, /, **settings: Any) -> None:
        super().__init__()
        self.device = (context or Context()).device
        self.configure(settings, self.device)
        self.spaces = spaces
        normalize = self.config.normalize
        self.observations = observations.Observations(
            spaces.observation, normalize in ("obs", "both"), self.config.critic_only
        )
        self.actions = Actions(spaces.action)
        self.reward_normalizer = Normalizer(centre=False) if normalize in ("reward", "both") else None
        self.obs_size = observations.size(self.observations.actor)
        self.critic_obs_size = self.obs_size + observations.size(self.observations.critic_only)
        self.dist_size = self.actions.size
        self.setup()
        if any(nn.parameter.is_lazy(parameter) for parameter in self.parameters()):
            raise GraftError("Lazy layers have no size yet to be trained or saved by. Give it, as `self.obs_size`.")
        self.to(self.device)

    def setup(self) -> None:
        """Make the layers."""

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        raise GraftError(f"{type(self).__name__} needs a `forward` method.")

    def initial_state(self) -> Any:
        """A recurrent module's state at the start of an episode, for one env: a tensor or a nest of them."""
        return None

    def train(self, mode: bool = True) -> Self:
        """As torch's, at a fraction of its cost: an eager off-policy run changes mode at every step."""
        _set_mode(self, mode)
        return self

    def flat_obs(self, batch: Batch, critic: bool = False) -> Tensor:
        """`[..., obs_size]` normalised floats, or `[..., critic_obs_size]` with the critic's keys."""
        seen = self.observations
        return observations.join(seen.actor + seen.critic_only if critic else seen.actor, batch["obs"])

    def distribution(self, outputs: Tensor, batch: Batch) -> Any:
        """The action distribution for `[..., dist_size]` outputs, under the batch's mask."""
        return self.actions.distribution(outputs, batch.get(MASK))

    def unroll(
        self, cell: Callable[[Tensor, Any], tuple[Tensor, Any]], inputs: Tensor, batch: Batch
    ) -> tuple[Tensor, Any]:
        """Run `cell(inputs, state) -> (outputs, state)`: once on `[B]` rows, along time on `[T, B]`.

        After an episode's end or padding, the state is the one stored with the row, so none crosses over.
        """
        if self.observations.rank(batch["obs"]) == 1:
            return cell(inputs, batch["state"])
        follows = batch["valid"] & ~(batch["terminated"] | batch["truncated"])
        outputs: list[Tensor] = []
        state = None
        for t, step_inputs in enumerate(inputs.unbind()):
            stored = tree.map(lambda column, t=t: column[t], batch["state"])
            state = tree.map(functools.partial(_choose, follows[t - 1]), state, stored) if t else stored
            output, state = cell(step_inputs, state)
            outputs.append(output)
        return torch.stack(outputs), state

    def act(self, batch: Batch, deterministic: bool = False) -> Batch:
        """The columns that acting adds to a row. An output called `columns` holds the module's own."""
        outputs = self(batch)
        if not isinstance(outputs, _OUTPUTS) or "dist" not in outputs:
            raise GraftError(f'{type(self).__name__}.forward must return a dict with a "dist" to act from.')
        dist = outputs["dist"]
        if isinstance(dist, Tensor):
            raise GraftError('"dist" must be a distribution, not a tensor. Use `self.distribution(logits, batch)`.')
        if "state" in batch and outputs.get("state") is None:
            raise GraftError(f'{type(self).__name__} has an `initial_state`, so `forward` must return a "state".')
        columns = {"action": dist.mode if deterministic else dist.sample()}
        if not deterministic:
            columns["log_prob"] = dist.log_prob(columns["action"])
        if "state" in batch:
            columns["next_state"] = outputs["state"]
        return columns | outputs["columns"] if "columns" in outputs else columns

    def with_env_action(self, columns: Batch) -> Batch:
        """What `act` gave, with the action in the env's units as `env_action`."""
        return columns | {"env_action": self.actions.to_env(columns["action"])}


def _set_mode(module: nn.Module, training: bool) -> None:
    vars(module)["training"] = training
    for layer in module._modules.values():
        if layer is None:
            continue
        # A scripted layer keeps its mode elsewhere, and a layer's own `train` may do more.
        if "training" in vars(layer) and getattr(layer.train, "__func__", None) is nn.Module.train:
            _set_mode(layer, training)
        else:
            layer.train(training)


def _choose(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)
