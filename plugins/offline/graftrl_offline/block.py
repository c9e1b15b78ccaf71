"""Some rows of a table as they were written. Reading a column checks it, and names the first bad cell."""

import collections
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graftrl import GraftError
from graftrl_offline import cells

LARGEST = float(np.finfo(np.float32).max)
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?$"


@dataclasses.dataclass(frozen=True)
class Block:
    name: str
    columns: Mapping[str, pa.Array]
    rows: np.ndarray
    """Each row's number in its file."""
    decimal: str | None = None
    points_in_doubt: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Self:
        columns = {name: column.take(index) for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, rows=self.rows[index])

    def fail(self, index: Any, column: str, problem: str) -> NoReturn:
        raise GraftError(f"{self.name}, row {self.rows[index]}, column {column!r}: {problem}.")

    def require(self, good: np.ndarray, column: str, rule: str) -> None:
        if not good.all():
            index = int(good.argmin())
            self.fail(index, column, f"{rule}, but the cell holds {self.columns[column][index].as_py()!r:.60}")

    def is_numeric(self, name: str) -> bool:
        """Whether most cells are numbers. The others are then mistakes, not categories."""
        column = self.columns[name]
        if pa.types.is_dictionary(column.type):
            return False
        if not is_text(column):
            return True
        sample = column.drop_null()[:10_000]
        if 2 * pc.match_substring_regex(sample, _PLAIN_NUMBER).true_count > len(sample):
            return True
        counts = collections.Counter(text.strip().lower() for text in sample.to_pylist())
        texts = counts.keys() - cells.NO_VALUE
        numeric = sum(counts[text] for text in texts if cells.looks_numeric(text))
        return texts <= cells.TRUTHS.keys() or 2 * numeric > sum(counts[text] for text in texts)

    def numbers(self, name: str, advice: str = "") -> np.ndarray:
        column = self._filled(name)
        if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
            self.fail(0, name, f"it holds {column.type}, not numbers. Put the numbers that matter in columns")
        try:
            if is_text(column) and (self.decimal == "," or (self.decimal is None and self.points_in_doubt)):
                raise pa.ArrowInvalid
            values: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            codes, read = self._each(name, lambda v: cells.number(str(v), self.decimal, self.points_in_doubt), advice)
            values = np.array(read, np.float64)[codes]
        self.require(np.abs(values) <= LARGEST, name, "a number must be finite")
        return values

    def labels(self, name: str, read: Callable[[Any], str] = cells.name) -> tuple[np.ndarray, list[str]]:
        """The labels that occur, and each row's place among them."""
        self._require_single(name)
        codes, labels = self._each(name, read)
        places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
        if len(places) < len(labels):
            codes = np.array([places[label] for label in labels])[codes]
        return codes, list(places)

    def places(
        self, name: str, known: Mapping[str, int], unknown: int, read: Callable[[Any], str] = cells.name
    ) -> np.ndarray:
        codes, labels = self.labels(name, read)
        found: np.ndarray = np.array([known.get(label, unknown) for label in labels], np.int32)[codes]
        return found

    def flags(self, name: str) -> np.ndarray:
        values = self.numbers(name)
        self.require((values == 0) | (values == 1), name, "a mask must be 0 or 1")
        flags: np.ndarray = values == 1
        return flags

    def members(self, name: str, known: Mapping[str, int]) -> np.ndarray:
        """`[rows, known]` flags from lists of labels, which a text cell writes as a|b or as JSON."""
        lists = self._filled(name)
        if not hasattr(lists, "value_lengths"):
            self._require_single(name)
            text = pc.utf8_trim(pc.utf8_trim_whitespace(lists.cast(pa.large_string())), "[]")
            lists = pc.split_pattern(pc.replace_substring(pc.replace_substring(text, ",", "|"), ";", "|"), "|")
        items, owners = lists.flatten(), np.repeat(np.arange(len(self)), lists.value_lengths())
        if lists is not self.columns[name]:
            items = pc.utf8_trim(pc.utf8_trim_whitespace(items), " '\"")
        given = np.asarray(pc.not_equal(items, "").fill_null(False) if is_text(items) else items.is_valid())
        items, owners = items.filter(given), owners[given]
        places = Block(self.name, {name: items}, self.rows[owners]).places(name, known, -1, cells.label)
        flags = np.zeros((len(self), len(known)), bool)
        flags[owners[places >= 0], places[places >= 0]] = True
        return flags

    def times(self, name: str, form: str | None) -> np.ndarray:
        """Numbers that are in the order of the column's times."""
        column = self._filled(name)
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return np.asarray(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), np.float64)
        if not is_text(column) or (not form and re.fullmatch(r"\s*-?\d+([.,]\d+)?\s*", column[0].as_py())):
            return self.numbers(name)
        for zone in () if form else (None, "UTC"):  # Arrow reads plain ISO 8601, all with offsets or all without.
            with contextlib.suppress(pa.ArrowInvalid):
                microseconds = np.asarray(column.cast(pa.timestamp("us", zone)).cast(pa.int64()))
                return np.asarray(microseconds / 1e6)
        codes, moments = self._each(name, lambda text: cells.moment(text, form))
        read: np.ndarray = np.array(moments)[codes]
        return read

    def _require_single(self, name: str) -> None:
        if pa.types.is_nested(self.columns[name].type):
            self.fail(0, name, f"it holds {self.columns[name].type}, not single values")

    def _filled(self, name: str) -> pa.Array:
        column = self.columns[name]
        if column.null_count:
            self.fail(pc.index(column.is_null(), True).as_py(), name, "the cell is empty")
        return column

    def _each(self, name: str, read: Callable[[Any], Any], advice: str = "") -> tuple[np.ndarray, list[Any]]:
        """`read` of each distinct value, and each row's place among those."""
        column = self._filled(name)
        distinct = (column.dictionary_decode() if pa.types.is_dictionary(column.type) else column).dictionary_encode()
        codes, values = distinct.indices.to_numpy(), list[Any]()
        for value in distinct.dictionary.to_pylist():
            try:
                if isinstance(value, str) and not value.strip():
                    self.fail((codes == len(values)).argmax(), name, "the cell is empty")
                values.append(read(value))
            except ValueError as error:
                self.fail((codes == len(values)).argmax(), name, f"{error}{advice * ('decimal' not in str(error))}")
        return codes, values


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def column_of(values: Sequence[Any]) -> pa.Array:
    """Python values as a column: as text, if they are not all of one kind."""
    plain = [value.tolist() if isinstance(value, np.generic | np.ndarray) else value for value in values]
    plain = [None if isinstance(value, float) and value != value else value for value in plain]  # pandas' empty cell
    try:
        if len({float if type(value) is int else type(value) for value in plain} - {type(None)}) <= 1:
            return pa.array(plain)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([json.dumps(v) if isinstance(v, list) else None if v is None else str(v) for v in plain])
