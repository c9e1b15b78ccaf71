"""What `Learner.loss` returns, and its reduction to one number."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import divisor
from graftrl.errors import GraftError


class Term:
    """Per-row values with a weight column of their own, in place of the batch's."""

    def __init__(self, values: Tensor, weight: Tensor) -> None:
        self.values = values
        self.weight = weight


class Loss:
    """Per-row losses, with what else an update reports. Adding a tensor or another `Loss` adds a term.

    `terms` is one value a row, or a dict of named terms, which are reduced apart, logged, and summed.
    `metrics` are per-row values or scalars to log. `priority` goes to the buffer, unweighted.
    A true `stop` skips this step and ends the iteration's updates.
    """

    def __init__(
        self,
        terms: Tensor | Mapping[str, Tensor | Term],
        metrics: Mapping[str, Tensor | Term] | None = None,
        priority: Tensor | None = None,
        stop: Tensor | None = None,
    ) -> None:
        self.terms = list(terms.items()) if isinstance(terms, dict) else [("", terms)]
        self.metrics = dict(metrics or {})
        self.priority = priority
        self.stop = stop

    def __add__(self, other: Any) -> "Loss":
        other = other if isinstance(other, Loss) else Loss(other)
        both = Loss({}, self.metrics | other.metrics, other.priority if self.priority is None else self.priority)
        both.terms = self.terms + other.terms
        stops = [stop for stop in (self.stop, other.stop) if stop is not None]
        both.stop = torch.stack(stops).any() if stops else None
        return both

    __radd__ = __add__

    def __sub__(self, other: Tensor) -> "Loss":
        return self + -other

    def reduce(self, weight: Any, whole: Tensor | None = None) -> dict[str, Any]:
        """`Σ weight·term / Σ weight` summed over the terms, with each metric as its two sums.

        `whole` is the Σ weight to divide by, if this is only a part of a batch.
        """
        shared, metrics = None, {}
        means: list[Tensor] = []
        totals: list[Tensor] = []
        common = weight.sum() if isinstance(weight, Tensor) else None
        for name, term in self.terms:
            if isinstance(term, Term):
                if whole is not None:
                    raise GraftError(f"The term {name!r} has its own weight, so it cannot be micro-batched.")
                sums = _sums(name or "loss", term.values, term.weight, term.weight.sum())
                means.append(sums[0] / divisor(sums[1]))
                totals.append(sums[1])
            else:
                sums = _sums(name or "loss", term, weight, common)
                shared = sums[0] if shared is None else shared + sums[0]
            if name:
                metrics[name] = sums[0].detach(), sums[1]
        if shared is not None and common is not None:
            means.append(shared / divisor(common if whole is None else whole))
            totals.append(common)
        loss, total = sum(means[1:], means[0]), sum(totals[1:], totals[0])
        with torch.no_grad():
            metrics["loss"] = loss * (total if whole is None else whole), total
            for name, metric in self.metrics.items():
                if isinstance(metric, Term):
                    metrics[name] = _sums(name, metric.values, metric.weight, metric.weight.sum())
                elif isinstance(metric, Tensor) and metric.dim() > 0:
                    metrics[name] = _sums(name, metric, weight, common)
                else:
                    metrics[name] = metric * total, total
        reduced = {"loss": loss, "weight": total, "metrics": metrics}
        if self.priority is not None:
            reduced["priority"] = tree.map(torch.detach, self.priority)
        if self.stop is not None:
            reduced["stop"] = self.stop
        return reduced


def _sums(name: str, values: Any, weight: Any, total: Tensor | None) -> tuple[Tensor, Tensor]:
    if total is None:
        raise GraftError(f"The batch has no `weight` column to reduce {name!r} by.")
    if not isinstance(values, Tensor):
        raise GraftError(f"{name!r} must be a tensor with one value a row, not {type(values).__name__}.")
    if values.shape != weight.shape:
        if values.dim() == 0:
            advice = "Leave out the .mean() or .sum(): graftrl weights the rows and averages them."
        else:
            advice = "Sum over extra dimensions, and .squeeze(-1) any [B, 1] tensor before it meets a [B] one."
        raise GraftError(
            f"{name!r} has shape {list(values.shape)}, but must be one value a row, {list(weight.shape)}. {advice}"
        )
    return (values * weight).sum(), total
