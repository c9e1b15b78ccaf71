"""Tables in files and data frames, read a block of rows at a time."""

import abc
import contextlib
import csv
import fnmatch
import io
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

import graftrl
from graftrl import GraftError
from graftrl_offline import cells
from graftrl_offline.block import Block, column_of, is_text

CELLS_IN_A_BLOCK = 2_000_000
HEADER_WITHIN = 30
"""The header of a CSV file must be among this many first rows, below any title."""
_ROW = "\0row"
_SAVE_AS_UTF8 = 'Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").'


def table_of(written: Any) -> Any:
    """A `data` setting as a path, or as an Arrow table."""
    if isinstance(written, str | os.PathLike):
        return Path(written).expanduser()
    if isinstance(written, list) and all(isinstance(row, Mapping) for row in written):
        names = dict.fromkeys(name for row in written for name in row)
        written = {name: column_of([row.get(name) for row in written]) for name in names}
    elif type(written).__name__ == "LazyFrame":
        written = written.collect()
    try:
        try:
            return pa.table(written)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            # A column mixes kinds of value. Reading it will name the cell, if it is used at all.
            return pa.table({name: column_of(list(column)) for name, column in written.items()})
    except (pa.ArrowException, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"expected a file, a data frame, a dict of columns or a list of rows ({error})") from None


def open_source(data: Any, landmark: str, decimal: str | None = None) -> "Source":
    """`landmark` is a column that the table must have, by which a CSV file's header is known."""
    if not isinstance(data, Path):
        return _Frame(data, decimal)
    kinds = {".parquet": _Parquet, ".pq": _Parquet, ".jsonl": _JsonLines, ".ndjson": _JsonLines, ".json": _JsonLines}
    suffix = Path(data.name.lower().removesuffix(".gz")).suffix
    if not data.is_file():
        raise GraftError(f"{data} is not a file." if data.exists() else f"There is no file {data}.")
    with _explained(str(data)):
        if suffix in kinds:
            return kinds[suffix](data, decimal)  # type: ignore[abstract]
        if suffix in (".csv", ".tsv", ".txt"):
            return _Csv(data, decimal, landmark)
    raise GraftError(f"Cannot read {data}: a table must be .csv, .tsv, .parquet or .jsonl. Save it as one of those.")


def fold(name: str) -> str:
    """Names of columns are compared without regard to letter case or to spaces around them."""
    return cells.tidy(name).casefold()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise GraftError(f"{name} is not UTF-8 text. {_SAVE_AS_UTF8}") from None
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
        with _explained(self.name):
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
        """Tables of any size, as `_numbered` makes them."""


def _numbered(columns: Sequence[Any], places: list[int], rows: np.ndarray) -> pa.Table:
    return pa.table([*columns, rows], names=[*map(str, places), _ROW])


def _regrouped(tables: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    count = 0
    for table in tables:
        held.append(table)
        count += len(table)
        while count >= size:
            joined = pa.concat_tables(held)
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield pa.concat_tables(held)


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """One array, without string views, which most of Arrow's functions do not take."""
    array = column.combine_chunks()
    if pa.types.is_dictionary(array.type) and pa.types.is_string_view(array.type.value_type):
        return pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(pa.large_string()))
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        return array.cast(pa.large_list(pa.large_string())) if pa.types.is_string_view(array.type.value_type) else array
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


class _Frame(Source):
    def __init__(self, table: pa.Table, decimal: str | None) -> None:
        super().__init__("The data frame", table.column_names, decimal)
        self._table = table

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        yield _numbered(self._table.select(places).columns, places, np.arange(len(self._table)) + 1)


class _Parquet(Source):
    def __init__(self, path: Path, decimal: str | None) -> None:
        super().__init__(str(path), pyarrow.parquet.read_schema(path).names, decimal)

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        names, row = [self.header[place] for place in places], 1
        # Buffered, so that a row group of any size is read in pieces.
        with pyarrow.parquet.ParquetFile(self.name, buffer_size=1 << 18, pre_buffer=False) as file:
            for batch in file.iter_batches(32_768, columns=names, use_threads=False):
                yield _numbered([batch[name] for name in names], places, np.arange(row, row + len(batch)))
                row += len(batch)


def _text(path: Path | str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="")


class _JsonLines(Source):
    """Cells are kept as text, as a CSV file's are, since nothing makes a key hold one type from line to line."""

    def __init__(self, path: Path, decimal: str | None) -> None:
        self.name = str(path)
        keys = [key for _, row in itertools.islice(self._rows(), 1000) for key in row]
        super().__init__(str(path), list(dict.fromkeys(keys)), decimal)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with _text(self.name) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        if not isinstance(row := json.loads(line), dict):
                            raise ValueError("it is something else")
                    except (ValueError, RecursionError) as error:
                        problem = getattr(error, "msg", error)
                        raise GraftError(
                            f"{self.name}, row {number}: a line must be a JSON object ({problem})."
                        ) from None
                    yield number, row

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        rows = self._rows()
        while some := list(itertools.islice(rows, 10_000)):
            columns = [[_as_text(row.get(self.header[place])) for _, row in some] for place in places]
            yield _numbered([pa.array(c, pa.string()) for c in columns], places, np.array([n for n, _ in some]))


def _as_text(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)


class _Csv(Source):
    """Rows are numbered as a spreadsheet shows them. Those with nothing in any cell are not rows of the table."""

    def __init__(self, path: Path, decimal: str | None, landmark: str) -> None:
        with _text(path) as file:
            head = list(itertools.islice(file, HEADER_WITHIN))
        if any("\0" in line for line in head):
            raise GraftError(f"{path} holds NUL characters, as UTF-16 does. {_SAVE_AS_UTF8}")
        readings = []
        for delimiter in ",;\t|":
            reader = csv.reader(head, delimiter=delimiter)
            readings += [(row, delimiter, number, reader.line_num) for number, row in enumerate(reader, 1) if row]
        if not readings:
            raise GraftError(f"{path} is empty.")
        # Failing the landmark, the widest row gives the best message about the missing column.
        header, self._delimiter, self._header_row, self._header_line = max(
            readings, key=lambda found: (fold(landmark) in map(fold, found[0]), len(found[0]), -found[2])
        )
        self.points_in_doubt = self._delimiter == ";"
        super().__init__(str(path), header, decimal)

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        names, ragged, blank = list(map(str, range(len(self.header)))), [], []

        def on_ragged(row: Any) -> str:
            number = row.number - self._header_line + self._header_row
            if not row.text.strip(f" \t\r\n{self._delimiter}"):
                blank.append(number)
                return "skip"
            ragged.append(f"row {number}: it has {row.actual_columns} cells, but the header has {row.expected_columns}")
            return "error"

        row = self._header_row + 1
        try:
            with pyarrow.csv.open_csv(
                self.name,
                pyarrow.csv.ReadOptions(use_threads=False, skip_rows=self._header_line, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ) as batches:
                for batch in filter(len, batches):
                    rows = np.setdiff1d(np.arange(row, row + len(batch) + len(blank)), blank, True)[: len(batch)]
                    row = rows[-1] + 1
                    table = _numbered([batch[place] for place in places], places, rows)
                    yield table if _has_text(batch[places[0]]).all() else table.filter(_any_text(batch))
        except pa.ArrowInvalid as error:
            if ragged:
                raise GraftError(f"{self.name}, {ragged[0]}.") from None
            if "Empty CSV file" not in str(error) and "Could not skip" not in str(error):
                raise


def _has_text(column: pa.Array) -> np.ndarray:
    filled: np.ndarray = pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() > 0
    return filled


def _any_text(batch: pa.RecordBatch) -> Any:
    return np.any([_has_text(column) for column in batch.columns], 0)
