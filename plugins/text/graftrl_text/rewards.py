"""A reward as users' code gives it: a number, named parts, or None for unscored."""

import math
from collections.abc import Mapping
from typing import Any

from graftrl import GraftError


def parts_of(given: Any) -> dict[str, float]:
    """The parts that were scored, by name."""
    parts = {}
    for name, value in (given if isinstance(given, Mapping) else {"reward": given}).items():
        if value is not None:
            try:
                number = float(value) if hasattr(value, "__float__") else math.nan
            except (TypeError, ValueError, OverflowError, RuntimeError):
                number = math.nan
            if not abs(number) < 1e30:
                raise GraftError(f"A reward must be a finite number, a dict of them, or None, not {given!r:.80}.")
            parts[str(name)] = number
    return parts


def total(parts: Mapping[str, float]) -> float | None:
    return math.fsum(parts.values()) if parts else None
