"""`MultiLearner`: an ordinary learner for each policy, with what they share stepped once."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import graftrl
from graftrl import Batch, Update
from graftrl_multiagent.buffer import by_policy


class MultiLearner(graftrl.Learner):
    """`makers` make each trained policy's learner from its module and a context.

    A parameter that several of them hold is stepped by none. Each adds its gradient to a sum, and after their
    updates an optimiser like the first one's takes one step with it.
    """

    def __init__(
        self,
        module: graftrl.MultiRLModule,
        makers: Mapping[str, Callable[[graftrl.RLModule, graftrl.Context], graftrl.Learner]],
        context: graftrl.Context,
    ) -> None:
        super().__init__(module, context)
        holders = collections.Counter(p for name in makers for p in module[name].parameters() if p.requires_grad)
        self._sums: dict[Tensor, Tensor] = {p: torch.zeros_like(p) for p, count in holders.items() if count > 1}
        context = dataclasses.replace(context, gradient_sums=self._sums)
        self._members = {name: make(module[name], context.spawn(name)) for name, make in makers.items()}
        self.members = nn.ModuleDict(self._members)
        self._optimizer: torch.optim.Optimizer | None = None
        if self._sums:
            first = next(name for name in makers if any(p in self._sums for p in module[name].parameters()))
            self._optimizer = self._members[first].optimizer(list(self._sums))
            for group in self._optimizer.param_groups:  # A learner's `optimizer` may add parameters of its own.
                group["params"] = [parameter for parameter in group["params"] if parameter in self._sums]

    def objectives(self) -> Sequence[graftrl.Objective]:
        return []

    @property
    def steady(self) -> bool:
        return all(member.steady for member in self._members.values())

    def prepare(self, rollout: Batch) -> Batch:
        prepared = {name: self._members[name].prepare(own) for name, own in rollout.items()}
        if not all(isinstance(own, dict) for own in prepared.values()):
            raise graftrl.GraftError("Each policy's `prepare` must return the rollout with its new columns.")
        for name, own in prepared.items():
            graftrl.check_columns(own, own.keys() - rollout[name].keys())
        return prepared

    def update(self, batch: Batch) -> Update:
        """Update each policy that has rows in `batch`. The `priority` returned holds each one's `Update`."""
        self.module.training = True  # The members enter training, and acting looks only at this flag to undo that.
        updates = {name: self._members[name].update(rows) for name, rows in batch.items()}
        if self._optimizer is not None:
            sums = list(self._sums.values())
            # Adam would move a parameter that got no gradient, as when every policy's step was skipped.
            reached = torch.stack(torch._foreach_norm(sums)).tolist()
            for (parameter, total), norm in zip(self._sums.items(), reached, strict=True):
                parameter.grad = total if norm else None
            self._optimizer.step()
            for parameter in self._sums:
                parameter.grad = None
            torch._foreach_zero_(sums)
        return Update(updates)

    def advance(self, step: int, steps: int) -> None:
        for member in self._members.values():
            member.advance(step, steps)

    def metrics(self) -> dict[str, float]:
        return by_policy({name: member.metrics() | member.scheduled() for name, member in self._members.items()})

    def get_extra_state(self) -> dict[str, Any]:
        return {"shared": {} if self._optimizer is None else self._optimizer.state_dict()["state"]}

    def set_extra_state(self, state: Any) -> None:
        if self._optimizer is not None:
            graftrl.load_optimizer(self._optimizer, state["shared"])
