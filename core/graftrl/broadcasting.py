"""Catches the classic silent mistake in a loss: `[B]` against `[B, 1]`, which gives `[B, B]`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from graftrl import tree
from graftrl.batch import Batch
from graftrl.errors import GraftError

_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


class BroadcastCheck(TorchFunctionMode):
    """Raises where two tensors that come from the batch's rows broadcast against each other's rows.

    Only such tensors count, so a constant that happens to have B entries is free to broadcast.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._from_rows = WeakTensorKeyDictionary()
        self._shapes = {column.shape for path, column in tree.items(batch) if path[-1] == "weight"}
        self._mark(tree.leaves(batch))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        shapes = [item.shape for item in given if isinstance(item, Tensor) and item in self._from_rows]
        for rows in self._shapes.intersection(shapes):
            crossed = isinstance(result, Tensor) and result.dim() > len(rows) and result.shape[-1] == rows[-1]
            if rows[-1] > 1 and (*rows, 1) in shapes and (crossed or getattr(func, "__name__", "") in _LOSSES):
                raise GraftError(
                    f"In the loss, a tensor of shape {list(rows)} meets one of shape {[*rows, 1]}, which pairs "
                    "every row with every other. Drop the last dimension with .squeeze(-1); or, if you mean "
                    "all pairs, say so with [None, :]."
                )
        if shapes:
            self._mark(tree.leaves(result))
        return result

    def _mark(self, values: list[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._from_rows[value] = True
