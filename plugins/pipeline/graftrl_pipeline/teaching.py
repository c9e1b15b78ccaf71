"""Teacher forcing, and DAgger (Ross et al., 2011): learn an expert's actions where the policy itself goes.

loss = −log π(expert_action | obs)
"""

from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor

import graftrl
from graftrl import Batch, GraftError, tree
from graftrl.spaces import MASK

EXPERT_ACTION, FORCED = "expert_action", "forced"
FROM_INFO = "info"
_IMPOSSIBLE = -1e6
"""Only an action that the mask forbids has a lower log-probability under uniform logits."""


def _expert(written: Any) -> Any:
    if isinstance(written, str) and ":" in written:
        written = graftrl.references.resolve(written)
    if not callable(written) and written != FROM_INFO:
        raise ValueError(f"expected a function of one observation, its name as `file.py:name`, or {FROM_INFO!r}")
    return written


class TeachingCollector(graftrl.GymCollector):
    """Gymnasium's envs with an expert, who labels each step and takes some of them."""

    class Config(graftrl.GymCollector.Config):
        expert: Annotated[Any, pydantic.BeforeValidator(_expert)] | None = None
        """A function from one observation to its action, or `info` for the env's info["expert_action"]."""
        teacher_forcing: graftrl.Probability = 0.0
        """The probability that an env takes the expert's action at a step."""
        train_on_forced: bool = False
        """Leave forced rows their weight, for an off-policy loss. Otherwise it is 0."""

        @pydantic.model_validator(mode="after")
        def _columns_are_free(self) -> Self:
            if self.expert is not None and {EXPERT_ACTION, FORCED} & set(self.info_columns):
                raise ValueError(f"the expert makes the columns {EXPERT_ACTION} and {FORCED}, so info_columns cannot")
            return self

        def unused(self) -> dict[str, str]:
            idle = ("teacher_forcing", "train_on_forced") if self.expert is None else ()
            return super().unused() | dict.fromkeys(idle, "there is no expert")

    config: Config

    def observed_info(self) -> tuple[str, ...]:
        return (EXPERT_ACTION,) if self.config.expert == FROM_INFO else ()

    def make_actor(self, module: graftrl.RLModule) -> graftrl.Actor:
        if self.config.expert is None:
            return super().make_actor(module)
        expert = None if self.config.expert == FROM_INFO else self.config.expert
        return _Teacher(module, self.context, expert, self.config.teacher_forcing)

    def collect(self, module: graftrl.RLModule) -> Batch:
        rollout = super().collect(module)
        if self.config.expert is None or self.config.train_on_forced:
            return rollout
        return rollout | {"weight": rollout["weight"] * ~rollout[FORCED]}


class _Teacher(graftrl.Actor):
    def __init__(
        self, module: graftrl.RLModule, context: graftrl.Context, expert: Callable[[Any], Any] | None, forcing: Tensor
    ) -> None:
        super().__init__(module, context.accelerator)
        self._expert, self._forcing = expert, forcing
        self._space: Any = None

    def __call__(self, inputs: dict[str, Any], rows: Any) -> dict[str, Any]:
        columns = super().__call__({name: seen for name, seen in inputs.items() if name != EXPERT_ACTION}, rows)
        if self._expert is None:
            advice = inputs[EXPERT_ACTION]
        else:
            views = [tree.map(lambda leaf, i=i: leaf[i].copy(), inputs["obs"]) for i in range(rows)]
            advice = [self._expert(view) for view in views]
        label, env_action = self._checked(advice, columns["env_action"], inputs.get(MASK), rows)
        forced = (torch.rand(rows) < float(self._forcing)).numpy()

        def force(own: np.ndarray, experts: np.ndarray) -> None:
            own[forced] = experts[forced]

        tree.map(force, (columns["action"], columns["env_action"]), (label, env_action))
        if "log_prob" in columns:
            columns["log_prob"][forced] = 0  # The expert was sure to take it.
        return columns | {EXPERT_ACTION: label, FORCED: forced}

    def _checked(self, advice: Any, like: Any, mask: np.ndarray | None, rows: int) -> tuple[Any, Any]:
        """The expert's actions in the module's units and in the env's. A Box's are clipped, as the policy's are."""
        module, actions = self.module, self.module.actions
        self._space = self._space or batch_space(module.spaces.action, rows)

        def shaped(own: np.ndarray, given: Any) -> Tensor:
            array = np.array(given, np.float64).reshape(own.shape)
            if not np.isfinite(array).all() or (own.dtype.kind != "f" and (array % 1).any()):
                raise ValueError
            return torch.from_numpy(array).to(module.device)

        def arrays(nest: Any) -> Any:
            return tree.map(lambda leaf: leaf.cpu().numpy(), nest)

        try:
            joined = advice if self._expert is None else tree.map(lambda _, *each: each, like, *advice)
            for_env = actions.to_env(actions.from_env(tree.map(shaped, like, joined)))
            if not self._space.contains(arrays(for_env)):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise GraftError(f"The expert's actions are not all in {module.spaces.action}: {advice!r:.200}") from None
        label = actions.from_env(for_env)
        if mask is not None:
            uniform = torch.zeros(rows, module.dist_size, device=module.device)
            legal = actions.distribution(uniform, torch.from_numpy(mask).to(module.device))
            if (forbidden := legal.log_prob(label) < _IMPOSSIBLE).any():
                raise GraftError(f"The expert chose an action that the mask of env {forbidden.int().argmax()} forbids.")
        return arrays(label), arrays(for_env)


class DAggerLearner(graftrl.Learner):
    """The negative log-likelihood of the expert's action, whoever took the step."""

    def loss(self, batch: Batch) -> graftrl.Loss:
        log_likelihood = self.module(batch)["dist"].log_prob(batch[EXPERT_ACTION])
        # Forced rows have a weight of 0, and their labels are as good as any.
        if FORCED not in batch:
            return graftrl.Loss(-log_likelihood)
        weight = torch.where(batch[FORCED] & batch["valid"], 1.0, batch["weight"])
        return graftrl.Loss({"": graftrl.Term(-log_likelihood, weight)})
