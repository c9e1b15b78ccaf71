"""Several learners' losses, weighted and summed into one step."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import graftrl
from graftrl import Batch, Learner, Loss, Term


class Summed(Learner):
    """The first member's optimiser, rate and clipping serve for all."""

    def __init__(self, members: Mapping[str, Learner], weights: Mapping[str, graftrl.Schedule]) -> None:
        self.names = tuple(members)
        self.taking_part = self.names
        self._given, self._lines = tuple(members.values()), weights
        first = self._given[0]
        limits = {name: getattr(first.config, name) for name in ("max_grad_norm", "micro_batch_size")}
        super().__init__(first.module, first.context, **limits)

    @staticmethod
    def of(members: Mapping[str, Learner], weights: Mapping[str, graftrl.Schedule]) -> "Summed":
        """With an `after_step` only if a member has one, since it makes every update check its capture."""
        plain = all(type(member).after_step is Learner.after_step for member in members.values())
        return (Summed if plain else _SummedWithAfterStep)(members, weights)

    def setup(self) -> None:
        self.members = nn.ModuleList(self._given)
        self.weights = {
            name: torch.tensor(self._lines[name].at(0, 1), device=self.context.device) for name in self.names
        }

    def optimizer(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        first = self._given[0]
        optimizer = first.optimizer(first.parameters())
        leaders = {id(parameter) for parameter in first.parameters()}
        if others := [parameter for parameter in parameters if id(parameter) not in leaders]:
            optimizer.add_param_group({"params": others})
        return optimizer

    def loss(self, batch: Batch) -> Loss:
        total = Loss({})
        for name, member in zip(self.names, self._given, strict=True):
            if name in self.taking_part:
                total = total + _weighted(name, member.loss(dict(batch)), self.weights[name], batch["weight"])
        return total

    def advance(self, step: int, steps: int) -> None:
        for name, member in zip(self.names, self._given, strict=True):
            member.advance(step, steps)
            self.weights[name].fill_(self._lines[name].at(step, steps))

    def scheduled(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, member in zip(self.names, self._given, strict=True):
            weight = {"weight": float(self.weights[name])} if len(self._lines[name].points) > 1 else {}
            values |= {f"{name}/{key}": value for key, value in (member.scheduled() | weight).items()}
        return values

    def metrics(self) -> dict[str, float]:
        own = {
            f"{name}/{key}": value
            for name, member in zip(self.names, self._given, strict=True)
            for key, value in member.metrics().items()
        }
        return own | super().metrics()


class _SummedWithAfterStep(Summed):
    def after_step(self, batch: Any) -> None:
        for name, member in zip(self.names, self._given, strict=True):
            if name in self.taking_part:
                member.after_step(batch)


def _weighted(name: str, loss: Tensor | Loss, factor: Tensor, weight: Tensor) -> Loss:
    """`factor · loss`, which logs the loss and its terms unweighted, under `name`."""
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    terms: list[Any] = [term for _, term in loss.terms]
    plain = [term for term in terms if not isinstance(term, Term)]
    means = [graftrl.mean(term.values, term.weight) for term in terms if isinstance(term, Term)]
    whole: Any = sum(means + [graftrl.mean(term, weight) for term in plain] if means else plain)
    logged: dict[str, Any] = {"loss": whole} | {key: term for key, term in loss.terms if key} | loss.metrics
    scaled = Loss({}, {f"{name}/{key}": metric for key, metric in logged.items()}, loss.priority, loss.stop)
    scaled.terms = [
        ("", Term(factor * term.values, term.weight) if isinstance(term, Term) else factor * term) for term in terms
    ]
    return scaled
