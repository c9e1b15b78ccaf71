"""Adds up what updates report, without reading a tensor back at each one."""

import collections
import itertools

import torch
from torch import Tensor

REPORTS_HELD = 1000
"""Reports are added up this many at a time, which costs less than adding each."""

Groups = tuple[tuple[str, ...], ...]


class Tally:
    """A report holds, for each group of names, their weighted sums and their weight; then the gradient's norm."""

    def __init__(self) -> None:
        self._held: dict[Groups, list[Tensor]] = collections.defaultdict(list)
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._weights: dict[str, float] = collections.defaultdict(float)
        self._skipped = 0

    def add(self, reports: dict[Groups, Tensor]) -> None:
        for groups, report in reports.items():
            self._held[groups].append(report)
            if len(self._held[groups]) == REPORTS_HELD:
                self._add_up()

    def means(self) -> dict[str, float]:
        """Over the updates whose gradient was finite. The others are counted as `skipped_updates`."""
        self._add_up()
        means = {name: self._sums[name] / weight for name, weight in self._weights.items() if weight}
        return means | {"skipped_updates": self._skipped} if self._skipped else means

    def _add_up(self) -> None:
        for groups, reports in self._held.items():
            table = torch.stack(reports).double().cpu().numpy()
            finite = table[table[:, -1] < torch.inf]
            self._skipped += len(table) - len(finite)
            numbers = iter([*finite.sum(0).tolist(), len(finite)])
            for names in (*groups, ("grad_norm",)):
                *sums, weight = itertools.islice(numbers, len(names) + 1)
                for name, total in zip(names, sums, strict=True):
                    self._sums[name] += total
                    self._weights[name] += weight
        self._held.clear()
