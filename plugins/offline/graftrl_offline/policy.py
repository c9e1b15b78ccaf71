"""A module that was trained on a table, as a function from raw rows to the actions' own labels."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

import graftrl
from graftrl import GraftError, tree
from graftrl.spaces import MASK
from graftrl_offline import cells
from graftrl_offline.block import Block, column_of
from graftrl_offline.encoding import Encoding
from graftrl_offline.formats import open_source, table_of
from graftrl_offline.source import fold
from graftrl_offline.store import Columns, select

POLICY = "graftrl-offline/table"
SCORES_AT_ONCE = 500_000
"""Rows are scored in pieces of this many actions in all, to bound memory."""


def encoding_of(spaces: graftrl.Spaces) -> Encoding:
    if spaces.policy != POLICY:
        raise GraftError("This run was not trained on a table, so it does not know how to read one's columns.")
    return Encoding(**spaces.extra["encoding"])


def probabilities_of(module: graftrl.RLModule, seen: Columns, deterministic: bool) -> np.ndarray:
    """`[rows, actions]` for `obs` and any `action_mask`. A deterministic policy gives one action all of it."""
    pieces, size = [], max(SCORES_AT_ONCE // module.dist_size, 1)
    for start in range(0, len(tree.leaves(seen)[0]), size):
        arrays = select(seen, slice(start, start + size))
        batch = tree.map(lambda a: torch.from_numpy(a.astype(np.int64) if a.dtype == np.int32 else a), arrays)
        batch = tree.map(lambda column: column.to(module.device), batch)
        with torch.inference_mode():
            if deterministic:
                chances = torch.nn.functional.one_hot(module.act(batch, True)["action"], module.dist_size)
            elif "dist" in (outputs := module(batch)):
                chances = outputs["dist"].probs
            else:
                raise GraftError(f"{type(module).__name__} gives no distribution, so it has no probabilities.")
        pieces.append(chances.double().cpu().numpy())
    joined = np.concatenate(pieces)
    normalized: np.ndarray = joined / joined.sum(1, keepdims=True)
    return normalized


class TablePolicy:
    """Holds no state of its own, so threads can share it.

    Each method takes one row as a dict and gives one answer, or a list of rows or a table and gives a list.
    `mask` lists the labels that are allowed, in place of the mask columns that the log had.
    """

    def __init__(self, module: graftrl.RLModule) -> None:
        self.module = module.eval()
        self.encoding = encoding_of(module.spaces)
        self.actions = self.encoding.labels
        self._mask: str | None = module.spaces.extra["columns"]["mask"]

    def act(self, rows: Any, mask: Sequence[Any] | None = None, deterministic: bool = True) -> Any:
        """The likeliest action, or one that is drawn."""
        chances = (torch.from_numpy(part) for part, _ in self._chances(rows, mask, deterministic))
        drawn = (part.argmax(1) if deterministic else part.multinomial(1)[:, 0] for part in chances)
        return self._shaped(rows, [self.actions[place] for part in drawn for place in part.tolist()])

    def probabilities(self, rows: Any, mask: Sequence[Any] | None = None) -> Any:
        """Each action's probability, by label. That of a drawn action is the propensity to log with it."""
        parts = self._chances(rows, mask)
        return self._shaped(
            rows, [dict(zip(self.actions, row, strict=True)) for part, _ in parts for row in part.tolist()]
        )

    def top_k(self, rows: Any, k: int, mask: Sequence[Any] | None = None) -> Any:
        """The `k` likeliest of the allowed actions, best first, as (label, probability)."""
        if k < 1:
            raise GraftError(f"k must be at least 1, not {k}.")
        answers = []
        for part, allowed in self._chances(rows, mask):
            best = np.argsort(np.where(allowed, -part, 1), 1, kind="stable")[:, :k]
            answers += [
                [(self.actions[place], float(part[row, place])) for place in places if allowed[row, place]]
                for row, places in enumerate(best)
            ]
        return self._shaped(rows, answers)

    def _chances(self, rows: Any, mask: Any, deterministic: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        column = self._mask if mask is None else None
        for block in _blocks(
            [dict(rows)] if self._is_one(rows) else rows,
            self.encoding.columns(column),
            len(self.actions),
            self.module.spaces.extra.get("decimal"),
        ):
            if column is not None:
                allowed = self.encoding.allowed(block, column)
            else:
                allowed = np.tile(self._listed(self.actions if mask is None else mask), (len(block), 1))
            seen = {"obs": self.encoding.observe(block), MASK: allowed}
            yield probabilities_of(self.module, seen, deterministic), allowed

    def _is_one(self, rows: Any) -> bool:
        """A dict is one row, unless it holds columns. So is a pandas Series."""
        if not isinstance(rows, Mapping):
            return hasattr(rows, "keys") and getattr(rows, "ndim", None) == 1
        values = [value for name, value in rows.items() if name != self._mask]
        return not values or any(isinstance(v, str) or not isinstance(v, Sized) for v in values)

    def _shaped(self, rows: Any, answers: list[Any]) -> Any:
        return answers[0] if self._is_one(rows) else answers

    def _listed(self, mask: Any) -> np.ndarray:
        places, flags = self.encoding.action_places, np.zeros(len(self.actions), bool)
        if mask is self.actions:
            return ~flags
        # Flags would pass for the labels 0 and 1.
        if isinstance(mask, str) or not len(mask) or len(set(map(str, mask))) < len(mask):
            raise GraftError("The mask must list the labels of the allowed actions, each once.")
        for label in mask:
            try:
                flags[places[cells.label(label)]] = True
            except (KeyError, ValueError):
                raise GraftError(f"The mask lists {label!r}, which is not one of the policy's actions.") from None
        return flags


def _blocks(rows: Any, names: list[str], actions: int, decimal: str | None) -> Iterator[Block]:
    if not isinstance(rows, list | tuple):
        try:
            source = open_source(table_of(rows), names[0] if names else "")
        except ValueError as error:
            raise GraftError(f"Cannot read the rows: {error}.") from None
        yield from source.blocks(names or source.header[:1], actions)
    elif not all(isinstance(row, Mapping) for row in rows):
        raise GraftError("A row must be a dict from the names of columns to their raw values.")
    elif rows:
        values = zip(*(_cells(row, names, number) for number, row in enumerate(rows, 1)), strict=True)
        columns = dict(zip(names, map(column_of, values), strict=True))
        yield Block("The policy's input", columns, np.arange(len(rows)) + 1, decimal)


def _cells(row: Mapping[str, Any], names: list[str], number: int) -> list[Any]:
    folded = {} if all(name in row for name in names) else {fold(str(key)): row[key] for key in reversed([*row])}
    try:
        return [row[name] if name in row else folded[fold(name)] for name in names]
    except KeyError:
        missing = next(name for name in names if name not in row and fold(name) not in folded)
        raise GraftError(f"The policy's input, row {number}, has no column {missing!r}.") from None
