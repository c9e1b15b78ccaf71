"""Preallocated rows of tensors. The columns of a dtype lie side by side, so a row is few cache misses."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graftrl import GraftError, tree


class Column(NamedTuple):
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    block: int
    start: int
    end: int


class Layout:
    """Where each column of a row lies. `example` is a nest whose first `rank` dimensions count rows."""

    def __init__(self, example: Any, rank: int) -> None:
        leaves = [(path, as_tensor(path, leaf)) for path, leaf in tree.items(example)]
        self.nest = tree.fill(example, range(len(leaves)))
        self.dtypes = list(dict.fromkeys(leaf.dtype for _, leaf in leaves))
        self.widths = [0] * len(self.dtypes)
        self.columns: list[Column] = []
        for path, leaf in leaves:
            block, shape = self.dtypes.index(leaf.dtype), tuple(leaf.shape[rank:])
            start = self.widths[block]
            self.widths[block] += math.prod(shape)
            self.columns.append(Column(path, shape, block, start, self.widths[block]))
        self.row_bytes = sum(width * dtype.itemsize for width, dtype in zip(self.widths, self.dtypes, strict=True))

    def split(self, blocks: Any) -> list[Any]:
        """Each column, as a view of `[..., width]` blocks, which are tensors or arrays."""
        views = []
        for _, shape, block, start, end in self.columns:
            view = blocks[block][..., start:end] if shape else blocks[block][..., start]
            views.append(view if len(shape) < 2 else view.reshape(*view.shape[:-1], *shape))
        return views

    def gather(self, blocks: tuple[Tensor, ...], index: Tensor) -> Any:
        taken = [block.index_select(0, index.flatten()).unflatten(0, index.shape) for block in blocks]
        return self.nested([column.contiguous() for column in self.split(taken)])

    def nested(self, columns: list[Any]) -> Any:
        return tree.map(columns.__getitem__, self.nest)


class Table:
    """On the CPU it is read and written through NumPy, whose calls cost a fraction of torch's."""

    def __init__(self, layout: Layout, size: int, device: torch.device) -> None:
        self.layout, self.size, self.device = layout, size, device
        self.blocks = tuple(map(self._allocate, layout.widths, layout.dtypes))
        self._by_numpy = device.type == "cpu" and torch.bfloat16 not in layout.dtypes
        self._blocks: list[Any] = [block.numpy() if self._by_numpy else block for block in self.blocks]
        self._columns = layout.split(self._blocks)
        self._expected = [
            (column.path, column.shape, view.dtype) for column, view in zip(layout.columns, self._columns, strict=True)
        ]

    def _allocate(self, width: int, dtype: torch.dtype) -> Tensor:
        shape = self.size, width
        return (
            _zeros(shape, dtype) if self.device.type == "cpu" else torch.zeros(shape, dtype=dtype, device=self.device)
        )

    def checked(self, rows: Any, leading: tuple[int, ...]) -> list[Any]:
        """The columns of `rows`, ready to `write`. Each must be shaped `leading` and then as the first was."""
        values: list[Any] = []
        if not _collect(self.layout.nest, rows, values):
            found, known = ([name_of(path) for path, _ in tree.items(nest)] for nest in (rows, self.layout.nest))
            raise GraftError(f"The buffer holds the columns {', '.join(known)}, but this item has {', '.join(found)}.")
        for i, (path, shape, dtype) in enumerate(self._expected):
            value = values[i]
            if not self._by_numpy:
                value = values[i] = as_tensor(path, value).detach().to(self.device)
            elif type(value) is not np.ndarray:
                value = values[i] = as_array(value)
            if value.shape != leading + shape:
                raise GraftError(f"{name_of(path)} has shape {list(value.shape)}, not {[*leading, *shape]}.")
            if value.dtype != dtype:
                values[i] = _cast(path, value, dtype)
        return values

    def write(self, slots: Any, values: list[Any]) -> None:
        if not self._by_numpy and isinstance(slots, np.ndarray):
            slots = torch.from_numpy(slots).to(self.device)
        for column, value in zip(self._columns, values, strict=True):
            column[slots] = value

    def holds(self, slot: int, values: list[Any]) -> bool:
        return all((column[slot] == value).all() for column, value in zip(self._columns, values, strict=True))

    def read(self, slots: np.ndarray) -> Any:
        if not self._by_numpy:
            return self.layout.gather(self.blocks, torch.from_numpy(slots).to(self.device))
        columns = self.layout.split([block.take(slots, 0) for block in self._blocks])
        return self.layout.nested([torch.from_numpy(column.copy()) for column in columns])

    def dump(self, count: int) -> Any:
        """A copy of the first `count` rows, on the CPU."""
        columns = self.layout.split([block[:count] for block in self.blocks])
        copies = [_zeros(column.shape, column.dtype) for column in columns]
        for start in range(0, count, ROWS_AT_ONCE):
            for copy, column in zip(copies, columns, strict=True):
                copy[start : start + ROWS_AT_ONCE] = column[start : start + ROWS_AT_ONCE]
        return self.layout.nested(copies)

    def load(self, rows: Any) -> None:
        count = len(tree.leaves(rows)[0])
        for start, end in itertools.pairwise([*range(0, count, ROWS_AT_ONCE), count]):
            piece = tree.map(lambda column, start=start, end=end: column[start:end], rows)
            self.write(slice(start, end), self.checked(piece, (end - start,)))


ROWS_AT_ONCE = 4096
"""Rows are saved and loaded in pieces, which stay in the cache, and which a GPU can afford to hold twice."""


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy's zeros take memory only as they are written, and in huge pages."""
    if not (size := math.prod(shape)):
        return torch.zeros(shape, dtype=dtype)
    return torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def name_of(path: tuple[Any, ...]) -> str:
    return repr(".".join(map(str, path))) if path else "the item"


def as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    try:
        return value.numpy()
    except (RuntimeError, TypeError):  # It has a gradient, or lies on a GPU. Forcing each costs twice as much.
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def as_tensor(path: tuple[Any, ...], value: Any) -> Tensor:
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError):
        raise GraftError(
            f"{name_of(path)} is a {type(value).__name__} that no tensor can hold. ReplayBuffer takes any object."
        ) from None


def _collect(nest: Any, given: Any, values: list[Any]) -> bool:
    """Append the leaves of `given` in the order of `nest`. Returns whether the two are nested alike."""
    if type(nest) is int:
        values.append(given)
        return True
    if not isinstance(given, type(nest)) or len(given) != len(nest):
        return False
    for key, inner in nest.items() if type(nest) is dict else enumerate(nest):
        try:
            value = given[key]
        except KeyError:
            return False
        if type(inner) is int:
            values.append(value)
        elif not _collect(inner, value, values):
            return False
    return True


def _cast(path: tuple[Any, ...], value: Any, dtype: Any) -> Any:
    """`value` in the column's dtype. Only a real number may be rounded on the way."""
    if isinstance(value, Tensor):
        cast = value.to(dtype)
        if dtype.is_floating_point or (cast == value).all():
            return cast
    elif value.dtype.kind in "biuf":
        cast = value.astype(dtype)
        if dtype.kind == "f" or (cast == value).all():
            return cast
    raise GraftError(
        f"{name_of(path)} is stored as {dtype}, as in the first item, which cannot hold this {value.dtype}."
    )
