"""A first pass over a log, which finds its actions, its categories, and the scale of its numbers."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import graftrl
from graftrl import GraftError
from graftrl_offline import cells
from graftrl_offline.block import Block
from graftrl_offline.encoding import AS_CATEGORY, Encoding, is_whole
from graftrl_offline.log import Log
from graftrl_offline.source import fold

MOST_ACTIONS, MOST_CATEGORIES = 20_000, 200_000


class _Moments:
    def __init__(self) -> None:
        self.count, self.origin, self.sum, self.squares = 0, 0.0, 0.0, 0.0

    def add(self, values: np.ndarray) -> None:
        if len(values):
            self.origin = self.origin if self.count else float(values[0])  # Sums about it lose no digits.
            offsets = values - self.origin
            self.count += len(values)
            self.sum += float(offsets.sum())
            self.squares += float(np.square(offsets).sum())

    def result(self) -> list[float]:
        """The mean and the deviation, rounded so that the order of summing leaves no trace."""
        mean = self.sum / max(self.count, 1)
        deviation = math.sqrt(max(self.squares / max(self.count, 1) - mean**2, 0))
        return [self.origin + float(f"{mean:.5g}"), float(f"{deviation:.5g}") or 1.0]


def survey(
    log: Log, features: Sequence[str] = (), categories: Sequence[str] = (), per_action: Sequence[str] = ()
) -> Encoding:
    """Actions come from every row; categories and scales only from those that are trained on."""
    columns, source = log.columns, log.source
    families = {pattern: _family(log, pattern) for pattern in per_action}
    masks = _family(log, columns.mask) if columns.mask and "*" in columns.mask else []
    elsewhere = [*(name for family in families.values() for name in family), *masks]
    coded = _named(log, categories, elsewhere)
    plain = sorted({*_named(log, features, elsewhere), *coded}, key=fold)

    actions = collections.Counter(map(cells.label, columns.actions))
    counts: dict[str, collections.Counter[str]] = {}
    moments: dict[str, _Moments] = collections.defaultdict(_Moments)
    rows = 0
    for number, piece in enumerate(log.pieces([*plain, *elsewhere])):
        block, trained = piece.block, ~log.held_out(piece)
        if not number:
            counts = {name: collections.Counter() for name in plain if name in coded or not block.is_numeric(name)}
        _count(actions, block, columns.action, cells.name, slice(None), MOST_ACTIONS)
        rows += int(trained.sum())
        for name in plain:
            if name in counts:
                _count(counts[name], block, name, cells.label, trained, MOST_CATEGORIES)
            else:
                moments[name].add(block.numbers(name, AS_CATEGORY)[trained])
        for pattern, family in families.items():
            taken = {fold(pattern.replace("*", label)) for label in actions}
            for name in sorted(family, key=fold):
                if fold(name) in taken:
                    moments[pattern].add(block.numbers(name)[trained])

    for name, seen in counts.items():
        if name not in coded and len(seen) > max(rows / 2, 10):
            graftrl.notify(
                f"{source.name}, column {name!r}: text such as {next(iter(seen))!r:.60} is taken for categories, "
                "though few rows share one. If it holds dates or amounts, write them as plain numbers."
            )
    encoding = Encoding(
        sorted(actions, key=lambda label: (0, int(label)) if is_whole(label) else (1, label)),
        {name: moments[name].result() for name in plain if name not in counts},
        {name: [label for label, _ in seen.most_common()] for name, seen in counts.items()},
        {pattern: moments[pattern].result() for pattern in per_action},
    )
    if unused := sorted(set(map(fold, elsewhere)) - set(map(fold, encoding.columns(columns.mask)))):
        graftrl.notify(
            f"{source.name} has columns for actions that it never shows, such as {unused[0]!r}. "
            "They are left out unless actions= lists those actions."
        )
    return encoding


def _count(
    counts: collections.Counter[str], block: Block, name: str, read: Callable[[Any], str], rows: Any, most: int
) -> None:
    codes, labels = block.labels(name, read)
    found = np.bincount(codes[rows], minlength=len(labels)).tolist()
    counts.update({label: count for label, count in zip(labels, found, strict=True) if count})
    if len(counts) > most:
        raise GraftError(f"{block.name}, column {name!r}: it has more than {most:,} different values, the limit.")


def _family(log: Log, pattern: str) -> list[str]:
    if pattern.count("*") != 1:
        raise GraftError(f"{pattern!r} needs one *, which stands for the action's label in each column's name.")
    return log.source.matching(pattern)


def _named(log: Log, patterns: Sequence[str], elsewhere: Sequence[str]) -> list[str]:
    """A * passes over the columns that have another use. What was not known before acting is never a feature."""
    roles = {fold(name): role for role, name in reversed(log.columns.roles().items())}
    taken = {
        "reward",
        "propensity",
        *roles,
        *map(fold, [*elsewhere, *filter(None, [log.holdout.time, log.columns.mask])]),
    }
    names = []
    for pattern in patterns:
        if (role := roles.get(fold(pattern))) in ("action", "reward", "propensity", "weight"):
            raise GraftError(f"{pattern!r} is the {role}, which is not known before acting, so it cannot be a feature.")
        found = [name for name in log.source.matching(pattern) if "*" not in pattern or fold(name) not in taken]
        if not found:
            raise GraftError(f"Every column like {pattern!r} has another use, so it gives no feature.")
        names += found
    return names
