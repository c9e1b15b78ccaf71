"""From a table's raw columns to a module's observations. It is saved with the policy."""

import dataclasses
import functools
import json
import re
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from graftrl_offline import cells
from graftrl_offline.block import Block
from graftrl_offline.store import Columns

UNSEEN = 0
"""The code of a category that the training rows did not have."""
CLIP = 10.0
"""Numbers are kept within this many deviations of their mean."""
AS_CATEGORY = ". If the column holds categories, name it in categories="


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The observation is a dict of `numbers`, `categories` and `per_action`, each where there are such columns."""

    actions: list[str]
    numbers: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """Each column's mean and deviation."""
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """Each column's labels, the commonest first. Their codes count from 1."""
    per_action: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The mean and deviation for each pattern of columns, in which * is the action's label."""

    def dump(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @functools.cached_property
    def digest(self) -> str:
        return f"{zlib.crc32(json.dumps(self.dump()).encode()):x}"

    @functools.cached_property
    def labels(self) -> list[Any]:
        """The actions as a policy gives them: whole numbers if all are, and otherwise text."""
        return list(map(int, self.actions)) if all(map(is_whole, self.actions)) else list(self.actions)

    @functools.cached_property
    def action_places(self) -> dict[str, int]:
        return {label: place for place, label in enumerate(self.actions)}

    @functools.cached_property
    def _codes(self) -> dict[str, dict[str, int]]:
        return {name: {label: code for code, label in enumerate(seen, 1)} for name, seen in self.categories.items()}

    @property
    def space(self) -> spaces.Dict:
        parts: dict[str, spaces.Space[Any]] = {}
        if self.categories:
            parts["categories"] = spaces.MultiDiscrete([len(seen) + 1 for seen in self.categories.values()])
        if self.numbers or not self.categories:
            parts["numbers"] = spaces.Box(-CLIP, CLIP, (max(len(self.numbers), 1),))
        if self.per_action:
            parts["per_action"] = spaces.Box(-CLIP, CLIP, (len(self.actions), len(self.per_action)))
        return spaces.Dict(parts)

    def spread(self, pattern: str) -> list[str]:
        """A pattern's column for each action."""
        return [pattern.replace("*", label) for label in self.actions]

    def columns(self, mask: str | None) -> list[str]:
        """The columns that `observe` and `allowed` read."""
        masks = [] if mask is None else self.spread(mask) if "*" in mask else [mask]
        return [*self.numbers, *self.categories, *(name for p in self.per_action for name in self.spread(p)), *masks]

    def observe(self, block: Block) -> Columns:
        def scaled(name: str, mean: float, deviation: float) -> np.ndarray:
            # In float64, so that large numbers that differ little, such as times, keep their differences.
            return np.asarray(((block.numbers(name) - mean) / deviation).clip(-CLIP, CLIP), np.float32)

        obs = {}
        if self.categories:
            places = [block.places(name, codes, UNSEEN, cells.label) for name, codes in self._codes.items()]
            obs["categories"] = np.stack(places, 1)
        if self.numbers or not self.categories:
            numbers = [scaled(name, *moments) for name, moments in self.numbers.items()]
            obs["numbers"] = np.stack(numbers or [np.zeros(len(block), np.float32)], 1)
        if self.per_action:
            table = [[scaled(name, *moments) for name in self.spread(p)] for p, moments in self.per_action.items()]
            obs["per_action"] = np.ascontiguousarray(np.transpose(table))
        return obs

    def allowed(self, block: Block, mask: str) -> np.ndarray:
        """`[rows, actions]` flags."""
        if "*" in mask:
            flags = np.stack([block.flags(name) for name in self.spread(mask)], 1)
        else:
            flags = block.members(mask, self.action_places)
        if not (some := flags.any(1)).all():
            block.fail(some.argmin(), mask, "the mask allows none of the policy's actions")
        return flags


def is_whole(label: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9][0-9]{0,30}", label))
