"""Values that change over a run."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Schedule:
    """A line through `(position, value)` points, level after the last.

    A position up to 1 is a fraction of the run's `steps`; a larger one is a number of steps.
    As text, `3e-4..0` falls over the whole run, `1..0.05@0.1` over its first tenth, and
    `0..1e-3@5000..0` rises for 5,000 steps and then falls.
    """

    points: tuple[tuple[float, float], ...]

    @classmethod
    def parse(cls, written: Any) -> Self:
        if isinstance(written, cls):
            return written
        try:
            first, *rest = str(written).split("..")
            points = [(0.0, float(first))]
            for point in rest:
                value, _, position = point.partition("@")
                points.append((float(position or 1), float(value)))
        except ValueError:
            raise ValueError("expected a number, or a schedule such as 3e-4..0 or 1..0.05@0.1") from None
        if "..." in str(written) or not all(math.isfinite(number) for point in points for number in point):
            raise ValueError("expected finite numbers, with two dots between a schedule's points")
        for (before, _), (after, _) in itertools.pairwise(points):
            if after <= before and not (before > 1 >= after > 0):
                raise ValueError("each point of a schedule needs a later position, as in 0..1@0.1..0")
        return cls(tuple(points))

    def at(self, step: int, steps: int) -> float:
        """The value after `step` of the run's `steps`."""
        points = [(position if position > 1 else position * steps, value) for position, value in self.points]
        for (start, begun), (end, ended) in itertools.pairwise(points):
            if step < end:
                return begun + (ended - begun) * (step - start) / (end - start)
        return points[-1][1]

    def written(self) -> float | str:
        """What `parse` reads back."""
        (_, first), *rest = self.points
        points = [f"{value!r}" if position == 1 else f"{value!r}@{position!r}" for position, value in rest]
        return "..".join([repr(first), *points]) if rest else first
