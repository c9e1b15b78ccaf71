"""The sources of tables: CSV, Parquet and JSON Lines files, and data frames."""

import csv
import io
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import pydantic_core

from graftrl import GraftError
from graftrl_offline.block import column_of
from graftrl_offline.source import SAVE_AS_UTF8, Source, explained, fold, json_column, numbered

HEADER_WITHIN = 30
"""The header of a CSV file must be among this many first rows, below any title."""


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


def open_source(data: Any, landmark: str, decimal: str | None = None) -> Source:
    """`landmark` is a column that the table must have, by which a CSV file's header is known."""
    if not isinstance(data, Path):
        return _Frame(data, decimal)
    kinds = {".parquet": _Parquet, ".pq": _Parquet, ".jsonl": _JsonLines, ".ndjson": _JsonLines, ".json": _JsonLines}
    suffix = Path(data.name.lower().removesuffix(".gz")).suffix
    if not data.is_file():
        raise GraftError(f"{data} is not a file." if data.exists() else f"There is no file {data}.")
    with explained(str(data)):
        if suffix in kinds:
            return kinds[suffix](data, decimal)  # type: ignore[abstract]
        if suffix in (".csv", ".tsv", ".txt"):
            return _Csv(data, decimal, landmark)
    raise GraftError(f"Cannot read {data}: a table must be .csv, .tsv, .parquet or .jsonl. Save it as one of those.")


class _Frame(Source):
    def __init__(self, table: pa.Table, decimal: str | None) -> None:
        super().__init__("The data frame", table.column_names, decimal)
        self._table = table

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        yield numbered(self._table.select(places).columns, places, np.arange(len(self._table)) + 1)


class _Parquet(Source):
    def __init__(self, path: Path, decimal: str | None) -> None:
        super().__init__(str(path), pyarrow.parquet.read_schema(path).names, decimal)

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        names, row = [self.header[place] for place in places], 1
        # Buffered, so that a row group of any size is read in pieces.
        with pyarrow.parquet.ParquetFile(self.name, buffer_size=1 << 18, pre_buffer=False) as file:
            for batch in file.iter_batches(32_768, columns=names, use_threads=False):
                yield numbered([batch[name] for name in names], places, np.arange(row, row + len(batch)))
                row += len(batch)


def _text(path: Path | str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="")


class _JsonLines(Source):
    """Nothing makes a key hold one type from line to line. Where it does not, its cells are text, as in CSV."""

    def __init__(self, path: Path, decimal: str | None) -> None:
        self.name = str(path)
        keys = [key for _, row in itertools.islice(self._rows(), 1000) for key in row]
        super().__init__(str(path), list(dict.fromkeys(keys)), decimal)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with _text(self.name) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        if not isinstance(row := pydantic_core.from_json(line, cache_strings="keys"), dict):
                            raise ValueError("it is something else")
                    except ValueError as error:
                        problem = str(error).partition(" at line ")[0]
                        raise GraftError(
                            f"{self.name}, row {number}: a line must be a JSON object ({problem})."
                        ) from None
                    yield number, row

    def _read(self, places: list[int]) -> Iterator[pa.Table]:
        rows, names = self._rows(), [self.header[place] for place in places]
        while some := list(itertools.islice(rows, 10_000)):
            numbers, objects = zip(*some, strict=True)
            columns = [json_column([row.get(name) for row in objects]) for name in names]
            yield numbered(columns, places, np.array(numbers))


class _Csv(Source):
    """Rows are numbered as a spreadsheet shows them. Those with nothing in any cell are not rows of the table."""

    def __init__(self, path: Path, decimal: str | None, landmark: str) -> None:
        with _text(path) as file:
            head = list(itertools.islice(file, HEADER_WITHIN))
        if any("\0" in line for line in head):
            raise GraftError(f"{path} holds NUL characters, as UTF-16 does. {SAVE_AS_UTF8}")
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
                    blank[:] = [number for number in blank if number >= row]
                    table = numbered([batch[place] for place in places], places, rows)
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
