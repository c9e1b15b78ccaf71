"""Where a log's rows wait to be trained on. A store deals them out in a new order at each pass."""

import abc
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from graftrl import GraftError, tree

Columns = dict[str, Any]
"""Rows as a nest of arrays, under a batch's column names."""
MOST_ROWS = 999_999_999
"""NumPy's hypergeometric sampler takes no more."""
BYTES_IN_A_ROLLOUT = 50_000_000


def select(rows: Columns, index: Any) -> Columns:
    chosen: Columns = tree.map(lambda column: column[index], rows)
    return chosen


class Store(abc.ABC):
    size: int
    """The number of rows."""

    @abc.abstractmethod
    def plan(self, rng: np.random.Generator, size: int) -> Iterator[Any]:
        """One pass, as what `read` needs for each rollout. The rollouts are of about `size` rows, and even."""

    @abc.abstractmethod
    def read(self, part: Any) -> Columns:
        """The rows of one part of a plan."""

    def close(self) -> None:  # noqa: B027
        """Free what is outside memory."""


class EpisodeStore(Store):
    """Whole episodes, end to end in memory. Each ends on a row that is `terminated` or `truncated`."""

    def __init__(self, rows: Columns) -> None:
        self._rows = rows
        self._ends = np.flatnonzero(rows["terminated"] | rows["truncated"]) + 1
        self._lengths = np.diff(self._ends, prepend=0)
        self.size = len(rows["terminated"])

    def plan(self, rng: np.random.Generator, size: int) -> Iterator[np.ndarray]:
        order = rng.permutation(len(self._ends))
        before = self._lengths[order].cumsum() - self._lengths[order]
        rollout = before * -(-self.size // size) // self.size
        return iter(np.split(order, np.flatnonzero(np.diff(rollout)) + 1))

    def read(self, part: np.ndarray) -> Columns:
        lengths = self._lengths[part]
        return select(self._rows, np.repeat(self._ends[part] - lengths.cumsum(), lengths) + np.arange(lengths.sum()))


class RowStore(Store):
    """Independent rows in a temporary file, so that memory does not grow with the log.

    Each block is shuffled as it is written. A rollout takes a run of rows from every block, in hypergeometric
    numbers, which makes it a uniform sample of the whole log for one sequential read a block.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._counts: list[int] = []
        self.size = 0

    def add(self, rows: Columns) -> None:
        columns = tree.leaves(rows)
        if not (count := len(columns[0])):
            return
        if self.size + count > MOST_ROWS:
            raise GraftError(f"The log has more than {MOST_ROWS:,} rows to use, the limit. Try keep_negatives.")
        self._layout = tree.map(lambda _: None, rows)
        self._record = np.dtype([(str(i), column.dtype, column.shape[1:]) for i, column in enumerate(columns)])
        records = np.empty(count, self._record)
        for i, column in enumerate(columns):
            records[str(i)] = column
        try:
            self._file.write(records.view(np.uint8).reshape(count, -1).take(self._rng.permutation(count), 0).data)
            self._file.flush()
        except OSError as error:
            raise GraftError(
                f"Cannot keep the log's rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another place."
            ) from None
        self._counts.append(count)
        self.size += count

    def plan(self, rng: np.random.Generator, size: int) -> Iterator[list[tuple[int, int]]]:
        counts, size = np.array(self._counts), min(size, max(BYTES_IN_A_ROLLOUT // self._record.itemsize, 1))
        firsts, left, cursors = counts.cumsum() - counts, counts.copy(), rng.integers(counts)
        for rollouts_left in range(-(-self.size // size), 0, -1):
            taken = rng.multivariate_hypergeometric(left, -(-int(left.sum()) // rollouts_left))
            straight = np.minimum(taken, counts - cursors)  # The rest wraps round to the block's first rows.
            runs = [*zip(firsts + cursors, straight, strict=True), *zip(firsts, taken - straight, strict=True)]
            yield [(int(start), int(count)) for start, count in runs if count]
            left, cursors = left - taken, (cursors + taken) % counts

    def read(self, part: list[tuple[int, int]]) -> Columns:
        pieces = []
        for start, count in part:
            self._file.seek(start * self._record.itemsize)
            pieces.append(self._file.read(count * self._record.itemsize))
        records = np.frombuffer(b"".join(pieces), self._record)
        rows: Columns = tree.fill(self._layout, [records[name].copy() for name in self._record.names or ()])
        return rows

    def close(self) -> None:
        self._file.close()
