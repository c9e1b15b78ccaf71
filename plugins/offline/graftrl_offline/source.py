"""`Source`: a table in any format, read a block of rows at a time."""

import abc
import contextlib
import csv
import fnmatch
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import graftrl
from graftrl import GraftError
from graftrl_offline import cells
from graftrl_offline.block import Block, is_text

CELLS_IN_A_BLOCK = 2_000_000
_ROW = "\0row"
SAVE_AS_UTF8 = 'Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").'


def fold(name: str) -> str:
    """Names of columns are compared without regard to letter case or to spaces around them."""
    return cells.tidy(name).casefold()


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise GraftError(f"{name} is not UTF-8 text. {SAVE_AS_UTF8}") from None
        raise GraftError(f"Cannot read {name}: {str(error).splitlines()[0]:.300}") from None


class Source(abc.ABC):
    header: list[str]
    points_in_doubt = False

    def __init__(self, name: str, header: Sequence[str], decimal: str | None) -> None:
        self.name, self.header, self._decimal = name, list(header), decimal
        if not any(map(fold, self.header)):
            raise GraftError(f"{name} is empty.")
        self._places: dict[str, list[int]] = {}
        for place, column in enumerate(self.header):
            self._places.setdefault(fold(column), []).append(place)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._places

    def place(self, name: str) -> int:
        places = self._places.get(fold(name), [])
        exact = [place for place in places if self.header[place] == name]
        if len(places) > 1 and len(exact) != 1:
            raise GraftError(f"{self.name} has {len(places)} columns called {name!r}.")
        if not places:
            raise GraftError(f"{self.name} has no column {name!r}. {graftrl.suggest(name, self.header):.600}")
        return (exact or places)[0]

    def matching(self, pattern: str) -> list[str]:
        """The columns that a name stands for, in which * is any text."""
        if "*" not in pattern:
            return [cells.tidy(self.header[self.place(pattern)])]
        wanted = fold(pattern).replace("[", "[[]").replace("?", "[?]")
        found = [cells.tidy(name) for name in self.header if fold(name) and fnmatch.fnmatchcase(fold(name), wanted)]
        if not found:
            raise GraftError(
                f"{self.name} has no column like {pattern!r}. {graftrl.suggest(pattern, self.header):.600}"
            )
        return found

    def blocks(self, names: Sequence[str], spread: int = 0, whole: bool = False) -> Iterator[Block]:
        """The columns `names`, in blocks whose sizes do not depend on the file's format; or as one, if `whole`.

        `spread` is how many more numbers each row will become, which makes the blocks shorter.
        """
        places = {name: self.place(name) for name in names}
        decimal, count = self._decimal, 0
        with explained(self.name):
            tables = self._read(sorted(set(places.values())))
            for table in _regrouped(
                tables, 1 << 62 if whole else max(CELLS_IN_A_BLOCK // (len(places) + spread), 1000)
            ):
                columns = {name: _plain(table[str(place)]) for name, place in places.items()}
                if decimal is None and not count:
                    texts = (column[:1000].drop_null().to_pylist() for column in columns.values() if is_text(column))
                    decimal = cells.decimal_mark(set(itertools.chain(*texts)))
                count += len(table)
                yield Block(self.name, columns, table[_ROW].to_numpy(), decimal, self.points_in_doubt)
        if not count:
            raise GraftError(f"{self.name} has no rows.")

    @abc.abstractmethod
    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        """Tables of any size, as `numbered` makes them."""


def numbered(columns: Sequence[Any], places: list[int], rows: np.ndarray) -> pa.Table:
    return pa.table([*columns, rows], names=[*map(str, places), _ROW])


def _regrouped(tables: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    count = 0
    for table in tables:
        held.append(table)
        count += len(table)
        while count >= size:
            joined = _joined(held)
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield _joined(held)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """The tables end to end, with one type for each column."""
    columns = {}
    for name in tables[0].column_names:
        chunks = [chunk for table in tables for chunk in table[name].chunks]
        alike = all(chunk.type == chunks[0].type for chunk in chunks)
        columns[name] = pa.chunked_array(chunks) if alike else json_column([v for c in chunks for v in c.to_pylist()])
    return pa.table(columns)


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """One array, without string views, which most of Arrow's functions do not take."""
    return column.cast(_viewless(column.type)).combine_chunks()


def _viewless(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _viewless(kind.value_type), kind.ordered)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_viewless(kind.value_type))
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def json_column(values: list[Any]) -> pa.Array:
    """Values from JSON as a column: of their own type if they are all numbers, truths or texts, and else as text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):  # A whole number may be too long.
            return pa.array(values)
    return pa.array(list(map(_as_text, values)), pa.string())


def _as_text(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
