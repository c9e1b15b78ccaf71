"""Rows from a JSON, JSON Lines or CSV file, a list, or a Hugging Face or torch dataset."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftrl import GraftError

SEPARATORS = ",;\t|"
HEADER_LINES = 20
"""A table's header is looked for among this many lines, since a title may stand above it."""

_FOREIGN_NUMBER = re.compile(r"[-−]?(0,\d+|[\d.]+,(\d{1,2}|\d{4,})|\d{1,3}(\s\d{3})+(,\d+)?|\d{1,3}(\.\d{3})+,\d+)")
"""As spreadsheets that separate cells by semicolons write numbers: `0,5`, `1 200`, `1.200,505`."""


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a row that could not be parsed."""

    reason: str


Located = Iterator[tuple[str, Any]]
"""Rows, each after the words that say where it is."""


def read(source: Any, columns: tuple[str, ...], verified: str | None = None) -> Located:
    """A table's header is the line that has one of `columns`. A verifier will read the column `verified`."""
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser(), columns, verified)
    if callable(source):
        source = source()
    if isinstance(source, Mapping):
        raise GraftError(f"The data is a dict, with the keys {list(source)!r:.80}. Give a list of rows, or one split.")
    if hasattr(source, "iterrows"):
        source = source.to_dict("records")
    if hasattr(source, "__iter__"):
        return _numbered(source)
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return _numbered(source[i] for i in range(len(source)))
    raise GraftError(f"The data must be a file, a list of rows or a dataset, not {type(source).__name__}.")


def _numbered(rows: Any, suffix: str = "") -> Located:
    return ((f"row {number}{suffix}", row) for number, row in enumerate(rows, 1))


def _read_file(path: Path, columns: tuple[str, ...], verified: str | None) -> Located:
    kind = path.suffix.lower()
    if kind not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise GraftError(
            f"Cannot read {path}: the data must be a .json, .jsonl, .csv or .tsv file. For anything else, such as a "
            "Hugging Face dataset, give `file.py:name` of a function that returns it."
        )
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise GraftError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise GraftError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if kind in (".csv", ".tsv"):
        return _read_table(text, path, columns, verified)
    if not text.lstrip().startswith("["):
        if isinstance(whole := _parsed(text), dict) and not whole.keys() & set(columns):
            lists = [value for value in whole.values() if isinstance(value, list)]
            if len(lists) == 1 and kind == ".json":
                return _numbered(lists[0], f" of {path}")
        lines = enumerate(text.split("\n"), 1)
        return ((f"line {number} of {path}", _parsed(line)) for number, line in lines if line.strip())
    if isinstance(rows := _parsed(text), Unreadable):
        raise GraftError(f"Cannot read {path}: {rows.reason}.")
    return _numbered(rows, f" of {path}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return Unreadable(f"it is not JSON ({error})")


def _read_table(text: str, path: Path, columns: tuple[str, ...], verified: str | None) -> Located:
    lines = io.StringIO(text).readlines()
    wanted = {name.casefold() for name in columns}
    for start, separator in itertools.product(range(min(HEADER_LINES, len(lines))), SEPARATORS):
        header = [name.strip() for name in next(csv.reader([lines[start][:100_000]], delimiter=separator), [])]
        if wanted & {name.casefold() for name in header} and lines[start].strip().lower() != f"sep={separator}":
            break
    else:
        first = lines[0].strip() if lines else ""
        raise GraftError(
            f"{path} has no column called {' or '.join(map(repr, columns))}: it begins {first!r:.80}. "
            "Name the column with question_column=NAME."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise GraftError(f"{path} has two columns called {twice[0]!r}.")
    records = csv.reader(lines[start + 1 :], delimiter=separator, strict=True, skipinitialspace=separator != "\t")
    golds = [at for at, name in enumerate(header) if verified and name.casefold() == verified.casefold()]
    begins = start + 2
    try:
        for cells in records:
            where, begins = f"line {begins} of {path}", start + 2 + records.line_num
            if any(map(str.strip, cells[len(header) :])):
                yield where, Unreadable(f"it has more cells than the header. Quote those that hold a {separator!r}")
            elif separator == ";" and (foreign := _foreign_number(cells, golds)):
                mend = "Write a number as 1200.5, and a list as 1, 2"
                yield where, Unreadable(f"its answer {foreign!r} could be one number or several. {mend}")
            elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                yield where, {name: cell for name, cell in itertools.zip_longest(header, cells) if name}
    except csv.Error as error:
        raise GraftError(f"Cannot read line {begins} of {path}: {error}.") from None


def _foreign_number(cells: list[str], places: list[int]) -> str | None:
    return next((cells[at] for at in places if at < len(cells) and _FOREIGN_NUMBER.fullmatch(cells[at].strip())), None)
