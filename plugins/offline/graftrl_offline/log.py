"""A table as checked decisions: in episodes, and parted into rows to train on and rows held out."""

import collections
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import graftrl
from graftrl import GraftError, tree
from graftrl.spaces import MASK
from graftrl_offline.block import Block
from graftrl_offline.columns import ColumnSettings
from graftrl_offline.encoding import Encoding
from graftrl_offline.formats import open_source
from graftrl_offline.store import Columns, EpisodeStore, RowStore, Store, select

LEAST_PROPENSITY = 1e-30
OPENING_ROWS = 200


@dataclasses.dataclass(frozen=True)
class Holdout:
    share: float = 0.0
    seed: int = 0
    time: str | None = None
    time_format: str | None = None


@dataclasses.dataclass(frozen=True)
class Piece:
    """A block, with each episode's rows together and in order. A row of a one-step log is an episode."""

    block: Block
    first: np.ndarray
    """Whether each row begins an episode."""
    episode: np.ndarray
    """A random 64-bit number for each row's episode, the same at each reading."""
    group: np.ndarray
    """Likewise for its group; without groups, its episode's."""

    def at_first(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value at its episode's first."""
        spread: np.ndarray = values[self.first][self.first.cumsum() - 1]
        return spread


def uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """A number in [0, 1) for each key, independent between seeds."""
    draws: np.ndarray = (_mixed(keys ^ _mixed(np.array([seed + 1], np.uint64))) >> 11) / 2.0**53
    return draws


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele et al., 2014). A library's hash may change, and would change which rows are held out."""
    keys = (keys + 1) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = keys ^ (keys >> 31)
    return mixed


def _keys(block: Block, column: str) -> np.ndarray:
    codes, labels = block.labels(column)
    digests = b"".join(hashlib.blake2b(label.encode(), digest_size=8).digest() for label in labels)
    keys: np.ndarray = np.frombuffer(digests, "<u8")[codes]
    return keys


class Log:
    def __init__(self, columns: ColumnSettings, holdout: Holdout = Holdout()) -> None:
        self.columns, self.holdout = columns, holdout
        self.source = open_source(columns.data, columns.action, columns.decimal)
        self.decimal: str | None = None
        self.fingerprint = self.opening = ""
        """Once `decisions` has been read: checksums of them all, and of the first few."""
        for role, name in columns.roles().items():
            try:
                self.source.place(name)
            except GraftError as error:
                raise GraftError(f"{error} The {role}'s column is given as {role}=COLUMN.") from None
        for role in ("weight", "propensity"):
            if role not in columns.roles() and role in self.source:
                graftrl.notify(f"{self.source.name} has a column {role!r}, which is not used without {role}={role}.")

    def pieces(self, names: Sequence[str], spread: int = 0) -> Iterator[Piece]:
        columns, count = self.columns, 0
        needed = [*columns.roles().values(), *filter(None, [self.holdout.time]), *names]
        for block in self.source.blocks(list(dict.fromkeys(needed)), spread, whole=columns.episode is not None):
            if columns.episode is None:
                first, episode = (
                    np.ones(len(block), bool),
                    _mixed(np.arange(count, count + len(block), dtype=np.uint64)),
                )
            else:
                block, first = self._in_episodes(block, columns.episode)
                episode = _keys(block, columns.episode)
            count += len(block)
            piece = Piece(block, first, episode, episode if columns.group is None else _keys(block, columns.group))
            if columns.episode is not None and columns.group is not None:
                block.require(piece.group == piece.at_first(piece.group), columns.group, "an episode has one group")
            yield piece

    def _in_episodes(self, block: Block, name: str) -> tuple[Block, np.ndarray]:
        (codes, labels), column = block.labels(name), self.columns.step
        steps = np.arange(len(block)) if column is None else block.numbers(column)
        order = np.lexsort((steps, codes))
        block, codes, steps = block.take(order), codes[order], steps[order]
        first = np.diff(codes, prepend=-1) != 0
        if column is not None:
            expected = np.where(first, steps[first].min(), np.roll(steps, 1) + 1)
            if (wrong := steps != expected).any():
                at = wrong.argmax()
                problem = (
                    f"has step {steps[at]:g} twice" if steps[at] < expected[at] else f"lacks step {expected[at]:g}"
                )
                block.fail(at, column, f"the episode {labels[codes[at]]!r} {problem}")
        return block, first

    def held_out(self, piece: Piece) -> np.ndarray:
        holdout = self.holdout
        if holdout.share and holdout.time is not None:
            return piece.at_first(piece.block.times(holdout.time, holdout.time_format)) >= self._cutoff
        return uniform(piece.group, holdout.seed) < holdout.share

    @functools.cached_property
    def _cutoff(self) -> float:
        column, form = self.holdout.time, self.holdout.time_format
        assert column is not None
        times = np.concatenate([piece.block.times(column, form)[piece.first] for piece in self.pieces([])])
        cutoff = float(np.quantile(times, 1 - self.holdout.share, method="higher", overwrite_input=True))
        if cutoff == times.min():  # Rows of one time stay together, so the first time is trained on.
            if cutoff == times.max():
                raise GraftError(f"{self.source.name}, column {column!r}: every row has the same time.")
            return float(times.min(where=times > cutoff, initial=np.inf))
        return cutoff

    def decisions(self, encoding: Encoding, any_action: bool = False) -> Iterator[tuple[Piece, Columns, np.ndarray]]:
        """Every row, checked and encoded, and whether it is held out.

        With `any_action`, an action that the encoding lacks is -1 and no error.
        """
        columns, sums = self.columns, collections.defaultdict[str, int](int)
        for piece in self.pieces(encoding.columns(columns.mask), len(encoding.actions) // 8 if columns.mask else 0):
            block, self.decimal = piece.block, piece.block.decimal
            action = block.places(columns.action, encoding.action_places, -1)
            block.require((action >= 0) | any_action, columns.action, "the action must be one of the policy's")
            rows = {"action": action, "weight": np.ones(len(block), np.float32)} | self._numbers(block)
            held_out = self.held_out(piece)
            for name, column in (rows | {"held_out": held_out}).items():
                sums[name] = zlib.crc32(column.tobytes(), sums[name])
            rows["obs"] = encoding.observe(block)
            opening = tree.leaves(select({"obs": rows["obs"], "action": action}, slice(OPENING_ROWS)))
            self.opening = self.opening or f"{zlib.crc32(b''.join(column.tobytes() for column in opening)):x}"
            if columns.mask is not None:
                rows[MASK] = encoding.allowed(block, columns.mask)
                allowed = rows[MASK][np.arange(len(block)), action] | (action < 0)
                block.require(allowed, columns.action, f"the action must be one that {columns.mask!r} allows")
            for column in tree.leaves({name: rows[name] for name in ("obs", MASK) if name in rows}):
                sums["seen"] = zlib.crc32(column.tobytes(), sums["seen"])
            ends = {"terminated": np.roll(piece.first, -1), "truncated": np.zeros(len(block), bool)}
            yield piece, rows | ends, held_out
        self.fingerprint = "-".join([encoding.digest, *(f"{total:x}" for total in sums.values())])

    def _numbers(self, block: Block) -> Columns:
        read = {}
        if (name := self.columns.reward) is not None:
            read["reward"] = block.numbers(name)
        if (name := self.columns.weight) is not None:
            read["weight"] = block.numbers(name)
            block.require(read["weight"] >= 0, name, "a weight cannot be negative")
        if (name := self.columns.propensity) is not None:
            given = read["propensity"] = block.numbers(name)
            block.require((given >= LEAST_PROPENSITY) & (given <= 1), name, "a propensity must be in (0, 1]")
        return {name: column.astype(np.float32) for name, column in read.items()}

    def stored(self, parts: Iterable[Columns], rng: np.random.Generator) -> Store:
        if self.columns.episode is not None:
            return EpisodeStore(tree.gather(np.concatenate, list(parts)))
        store = RowStore(rng)
        for rows in parts:
            store.add(rows)
        return store


def in_episodes_with(flags: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Which rows are in an episode that has a flagged row."""
    episodes = first.cumsum() - 1
    found: np.ndarray = np.bincount(episodes, flags)[episodes] > 0
    return found
