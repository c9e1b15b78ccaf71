"""Returns and advantages, as pure functions of a `[T, N]` rollout. Invalid rows are skipped, and get 0."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import Batch, successor, to_rows
from graftrl.errors import GraftError
from graftrl.module import needed

ROWS_AT_ONCE, NUMBERS_AT_ONCE = 2048, 2_000_000
"""`values` evaluates a rollout in pieces no larger than these, which keeps images within the processor's cache."""


def discounted(rollout: Batch, gamma: float, next_value: Tensor | None = None) -> Tensor:
    """`G_t = Σ γ^k r_{t+k}` to the end of the episode, `[T, N]`.

    Where a time limit or the rollout's end cuts an episode short, `next_value` (`[T, N]`, the value of
    each row's successor) stands for the rest. Without it the rest counts as 0.
    """
    reward, valid = rollout["reward"], rollout["valid"]
    if next_value is not None:
        _check_shape(reward, next_value=next_value)
        last = valid.flip(0).cumsum(0).flip(0) == 1
        cut = (rollout["truncated"] | last) & ~rollout["terminated"]
        reward = reward + torch.where(cut, gamma * next_value, 0)
    return _sum_backwards(reward, gamma * ~_done(rollout), valid)


def gae(rollout: Batch, value: Tensor, next_value: Tensor, lam: float | Tensor) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), from values of shape `[T, N]`.

    `A_t = δ_t + γλ·A_{t+1}` within an episode, where `δ_t = r_t + discount_t·next_value_t − value_t`.
    """
    _check_shape(rollout["reward"], value=value, next_value=next_value)
    error = rollout["reward"] + rollout["discount"] * next_value - value
    return _sum_backwards(error, lam * rollout["discount"] * ~_done(rollout), rollout["valid"])


def values(critic: Callable[[Batch], Any], rollout: Batch) -> tuple[Tensor, Tensor]:
    """`critic` of each row and of its successor, both `[T, N]`. A terminal successor has the value 0.

    `critic` is a module with a `value` output, or a function of a batch.
    Most successors are the next row, so only the others are evaluated again.
    """
    rows, valid = to_rows(rollout), rollout["valid"]
    value = _in_pieces(critic, rows).view(valid.shape)
    follows = valid.roll(-1, 0) & ~_done(rollout)
    follows[-1] = False
    next_value = torch.where(follows, value.roll(-1, 0), 0)
    missing = valid & ~follows & ~rollout["terminated"]
    if missing.any():
        next_value[missing] = _in_pieces(critic, successor(tree.map(lambda c: c[missing.flatten()], rows)))
    return value, next_value


def _in_pieces(critic: Callable[[Batch], Any], rows: Batch) -> Tensor:
    pieces = []
    row_size = sum(leaf[0].numel() for leaf in tree.leaves(rows["obs"]))
    size = min(ROWS_AT_ONCE, 1 + NUMBERS_AT_ONCE // max(row_size, 1))
    for start in range(0, len(rows["valid"]), size):
        piece = tree.map(lambda column, start=start: column[start : start + size], rows)
        outputs = critic(piece)
        pieces.append(needed(outputs, "value") if isinstance(outputs, Mapping) else outputs)
        _check_shape(piece["valid"], value=pieces[-1])
    return torch.cat(pieces)


def _done(rollout: Batch) -> Tensor:
    done: Tensor = rollout["terminated"] | rollout["truncated"]
    return done


def _check_shape(like: Tensor, **columns: Tensor) -> None:
    for name, column in columns.items():
        if column.shape != like.shape:
            raise GraftError(
                f"`{name}` has shape {list(column.shape)}, but must be one number a row, {list(like.shape)}. "
                "If its last dimension is 1, drop that with .squeeze(-1)."
            )


def _sum_backwards(term: Tensor, carry: Tensor, valid: Tensor) -> Tensor:
    """Solve `x_t = term_t + carry_t·x_{t+1}` in log T passes, each doubling the span that a row has summed."""
    total, carry = torch.where(valid, term, 0).double(), torch.where(valid, carry, 1).double()
    span = 1
    while span < len(total):
        total[:-span] += carry[:-span] * total[span:]
        carry[:-span] = carry[:-span] * carry[span:]
        span *= 2
    return torch.where(valid, total, 0).to(term.dtype if term.is_floating_point() else torch.float32)
