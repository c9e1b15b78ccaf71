"""Batches: plain dicts of tensors, the same seen from the next step, and weighted statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.errors import GraftError

Batch = dict[str, Any]

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "discount", "log_prob", "valid")
"""With `weight`, the columns of every rollout."""


class Span:
    """While a loss runs on one shard of a batch, `stack` gives a scalar of each as `[shards]`, with gradients."""

    stack: Callable[[Tensor], Tensor] | None = None


span = Span()


def across_shards(total: Tensor) -> Tensor:
    """A sum over these rows, made the sum over the whole batch."""
    return total if span.stack is None else span.stack(total).sum()


def successor(batch: Batch) -> Batch:
    """The batch as seen one step on: each `next_x` column takes the place of `x`."""
    return batch | {name[5:]: column for name, column in batch.items() if name.startswith("next_")}


def mean(values: Tensor, weight: Tensor) -> Tensor:
    """`Σ weight·values / Σ weight`, and 0 if there is no weight."""
    return across_shards((values * weight).sum()) / divisor(across_shards(weight.sum()))


def std(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted standard deviation, with no correction for bias: a weight of 2 equals the row twice."""
    return mean((values - mean(values, weight)).square(), weight).sqrt()


def standardize(values: Tensor, weight: Tensor) -> Tensor:
    """`values` moved to a weighted mean of 0 and deviation of 1. Equal values become 0."""
    # Measured from a row that counts, equal values are exactly 0 and leave no rounding error to scale up.
    origin = values.flatten().index_select(0, weight.argmax().view(1))
    if span.stack is not None:
        origin = span.stack(origin[0])[span.stack(weight.max()).argmax()]
    values = values - origin
    centred = values - mean(values, weight)
    return centred / mean(centred.square(), weight).sqrt().clamp(min=1e-8)


def divisor(total: Tensor) -> Tensor:
    """A sum of weights, made safe to divide by."""
    return total.clamp(min=1e-30)


def bucket(size: int) -> int:
    """The size to pad to: the next power of two, so that sizes which vary share a few compiled graphs."""
    return 1 << max(size - 1, 0).bit_length()


class Rows(Mapping[str, Any]):
    """A batch that is not yet gathered: rows `index` (`[B]` or `[T, B]`) of `storage`.

    A buffer yields this so that gathering becomes part of the captured update. `scale` multiplies the
    rows' weights, and a row with a scale of 0 is padding. A subclass may store rows in its own way and
    override `gather`; every tensor attribute other than `storage` may change from draw to draw.
    """

    def __init__(self, storage: Any, index: Tensor, scale: Tensor | None = None) -> None:
        self.storage = storage
        self.index = index
        self.scale = scale

    def gather(self) -> Batch:
        batch: Batch = tree.map(self.take, self.storage)
        return self.scaled(batch)

    def take(self, column: Tensor) -> Tensor:
        return column.index_select(0, self.index) if self.index.dim() == 1 else column[self.index]

    def scaled(self, batch: Batch) -> Batch:
        if self.scale is None:
            return batch
        return batch | {"weight": batch["weight"] * self.scale, "valid": batch["valid"] & (self.scale > 0)}

    def __getitem__(self, name: str) -> Any:
        return self.gather()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.gather())

    def __len__(self) -> int:
        return len(self.gather())


def gathered(batch: Any) -> Batch:
    """A plain batch, from whatever a buffer yields."""
    plain: Batch = tree.map(lambda leaf: leaf.gather() if isinstance(leaf, Rows) else leaf, batch)
    if isinstance(plain, list):
        raise GraftError("The buffer gives a list, where a loss takes a dict of tensors. It needs a `collate`.")
    return plain


def check_columns(rollout: Batch, names: Iterable[str]) -> None:
    """Refuse a column that does not have a value for each row, since it would be paired with the wrong ones."""
    if isinstance(valid := rollout.get("valid"), Tensor):
        for name in names:
            for column in tree.leaves(rollout[name]):
                if not isinstance(column, Tensor) or column.shape[: valid.dim()] != valid.shape:
                    found = f"has shape {list(column.shape)}" if isinstance(column, Tensor) else "is not a tensor"
                    raise GraftError(
                        f"The column {name!r} {found}, but must begin with the rollout's {list(valid.shape)}."
                    )


def to_rows(rollout: Batch) -> Batch:
    """A `[T, N]` rollout as `[T·N]` rows."""
    rows: Batch = tree.map(lambda column: torch.flatten(column, 0, 1), rollout)
    return rows
