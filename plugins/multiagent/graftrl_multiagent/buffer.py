"""`MultiBuffer`: a buffer for each policy."""

from collections.abc import Iterator
from typing import Any

import graftrl
from graftrl import Batch, Update


class MultiBuffer(graftrl.Buffer[Batch]):
    """Yields the next batch of each policy that has one, by name, until none has."""

    def __init__(self, members: dict[str, graftrl.Buffer[Any]], context: graftrl.Context | None = None) -> None:
        super().__init__(context)
        self.members = members
        self._fed: list[str] = []
        self._drawing: dict[str, Iterator[Any]] = {}

    def attach(self, module: graftrl.RLModule) -> None:
        assert isinstance(module, graftrl.MultiRLModule)
        for name, member in self.members.items():
            member.attach(module[name])

    def add(self, item: Batch, *, version: int = 0) -> None:
        self._fed = list(item)
        for name, rollout in item.items():
            self.members[name].add(rollout, version=version)

    def batches(self, *, version: int = 0) -> Iterator[Batch]:
        # A policy that got no rows is not asked, or an on-policy buffer would give its last rollout again.
        self._drawing = {name: iter(self.members[name].batches(version=version)) for name in self._fed}
        while drawn := {name: b for name, own in self._drawing.items() if (b := next(own, None)) is not None}:
            yield drawn

    def feedback(self, batch: Batch, update: Update) -> None:
        """`update.priority` holds each policy's priorities, or its whole `Update`."""
        for name, rows in batch.items():
            own = (update.priority or {}).get(name)
            own = own if isinstance(own, Update) else Update(own, update.stop)
            self.members[name].feedback(rows, own)
            if own.stop:
                del self._drawing[name]

    def cut(self) -> None:
        for member in self.members.values():
            member.cut()

    def advance(self, step: int, steps: int) -> None:
        for member in self.members.values():
            member.advance(step, steps)

    def metrics(self) -> dict[str, float]:
        return by_policy({name: member.metrics() | member.scheduled() for name, member in self.members.items()})

    def state_dict(self) -> dict[str, Any]:
        return {name: member.state_dict() for name, member in self.members.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, member in self.members.items():
            member.load_state_dict(state[name])


def by_policy(metrics: dict[str, dict[str, float]]) -> dict[str, float]:
    return {f"{name}/{key}": value for name, own in metrics.items() for key, value in own.items()}
