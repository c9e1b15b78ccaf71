"""What `Learner.loss` returns, and its reduction to one number."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import across_shards, divisor, span
from graftrl.errors import GraftError


class Term:
    """Per-row values with a weight column of their own, in place of the batch's."""

    def __init__(self, values: Tensor, weight: Tensor) -> None:
        self.values = values
        self.weight = weight


class Loss:
    """Per-row losses, with what else an update reports. It can be scaled, and added to a tensor or a `Loss`.

    `terms` is one value a row, or a dict of named terms, which are reduced apart, logged, and summed.
    `metrics` are per-row values or scalars to log. `priority` goes to the buffer, unweighted; without one,
    the first objective's per-row loss does. A true `stop` skips this step and ends the iteration's updates.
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

    def __sub__(self, other: Any) -> "Loss":
        return self.__add__(-other)

    def __mul__(self, factor: Any) -> "Loss":
        scaled = Loss({}, self.metrics, self.priority, self.stop)
        scaled.terms = [
            (name, Term(factor * term.values, term.weight) if isinstance(term, Term) else factor * term)
            for name, term in self.terms
        ]
        return scaled

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Dynamo takes any sum with a tensor for torch's own, and comes here rather than to `__add__`."""
        if keywords or len(arguments) != 2:
            return NotImplemented
        left, right = arguments[::-1] if function is Tensor.__rsub__ else arguments
        if function in (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__):
            return left.__add__(right) if isinstance(left, Loss) else right.__add__(left)
        if function in (Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__imul__, Tensor.__rmul__):
            return left.__mul__(right) if isinstance(left, Loss) else right.__mul__(left)
        if function in (Tensor.sub, Tensor.sub_, Tensor.__isub__, Tensor.__rsub__) and isinstance(left, Loss):
            return left.__sub__(right)
        return NotImplemented

    def reduce(self, weight: Any, whole: Tensor | None = None) -> dict[str, Any]:
        """`Σ weight·term / Σ weight` summed over the terms, and what is needed to log the metrics.

        `whole` is the Σ weight to divide by, if this is only a part of a batch. The metrics are keyed by
        their names: for each group that shares a weight, its weighted sums and then that weight's sum.
        """
        means, totals, wholes = [], [], []
        metrics: dict[tuple[str, ...], Tensor] = {}
        logged = [(name, term) for name, term in self.terms if name] + list(self.metrics.items())
        plain = [_checked(name, term, weight) for name, term in self.terms if not isinstance(term, Term)]
        common = weight.sum() if isinstance(weight, Tensor) else None
        row_loss = sum(plain[1:], plain[0]) if plain else None
        if row_loss is not None and common is not None:
            totals.append(common)
            wholes.append(across_shards(common) if whole is None else whole)
            means.append((row_loss * weight).sum() / divisor(wholes[-1]))
        for name, term in self.terms:
            if isinstance(term, Term):
                if whole is not None:
                    raise GraftError(f"The term {name!r} has its own weight, so it cannot be micro-batched.")
                totals.append(term.weight.sum())
                wholes.append(across_shards(totals[-1]))
                means.append((_checked(name, term.values, term.weight) * term.weight).sum() / divisor(wholes[-1]))
        loss, total = sum(means[1:], means[0]), sum(totals[1:], totals[0])

        with torch.no_grad():
            partial = whole is not None or span.stack is not None
            rows, scalars = {}, {"loss": loss * sum(wholes) / divisor(total) if partial else loss}
            for name, metric in logged:
                if isinstance(metric, Term):
                    values = _checked(name, metric.values, metric.weight)
                    metrics[(name,)] = torch.stack([(values * metric.weight).sum(), metric.weight.sum()])
                elif isinstance(metric, Tensor) and metric.dim() == 0:
                    scalars[name] = metric
                else:
                    rows[name] = _checked(name, metric, weight)
            metrics[tuple(scalars)] = torch.stack([*scalars.values(), total.new_ones(())]) * total
            if rows:
                columns = torch.stack([*rows.values(), torch.ones_like(weight)])
                metrics[tuple(rows)] = (columns * weight).flatten(1).sum(1)
        reduced = {"loss": loss, "weight": total, "metrics": metrics}
        if self.priority is not None:
            reduced["priority"] = tree.map(torch.detach, self.priority)
        elif row_loss is not None:
            reduced["row_loss"] = row_loss.detach()
        if self.stop is not None:
            reduced["stop"] = self.stop
        return reduced


def _checked(name: str, values: Any, weight: Any) -> Tensor:
    name = repr(name) if name else "The loss"
    if not isinstance(weight, Tensor):
        raise GraftError(f"{name} cannot be reduced, since the batch has no `weight` column.")
    if not isinstance(values, Tensor):
        raise GraftError(f"{name} must be a tensor with one value a row, not {type(values).__name__}.")
    if values.shape != weight.shape:
        if values.dim() == 0:
            advice = "Leave out the .mean() or .sum(): graftrl weights the rows and averages them. "
            advice += "For a penalty on the parameters, write penalty.expand_as(batch['weight'])."
        else:
            advice = "Sum over extra dimensions, and .squeeze(-1) any [B, 1] tensor before it meets a [B] one."
        raise GraftError(
            f"{name} has shape {list(values.shape)}, but must be one value a row, {list(weight.shape)}. {advice}"
        )
    return values
