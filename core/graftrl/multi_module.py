"""`MultiRLModule`: several modules by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from graftrl.batch import Batch
from graftrl.errors import GraftError, suggest
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.spaces import Spaces


class MultiRLModule(RLModule):
    """A module for each of `spaces.members`. Its batch and its outputs hold one entry for each that has rows.

    Members may share layers. Each must also work by itself, since `load_policy` gives one alone.
    """

    def __init__(self, spaces: Spaces, context: Context | None = None, /, **settings: Any) -> None:
        nn.Module.__init__(self)
        if not spaces.members:
            raise GraftError(f"{type(self).__name__} holds a module for each policy, so it needs several agents.")
        self.context = context or Context()
        self.device = self.context.device
        self.configure(settings, self.device)
        self.spaces = spaces
        self.members = nn.ModuleDict()
        self.setup()
        self.to(self.device)

    def setup(self) -> None:
        """Put the modules into `self.members`."""

    def __getitem__(self, name: str) -> RLModule:
        if name not in self.members:
            raise GraftError(f"There is no policy {name!r}. {suggest(name, self.members)}")
        return self.members[name]  # type: ignore[return-value]

    def share(self, batch: Batch) -> Batch:
        """The batch with any columns that are computed for all members at once, before each runs."""
        return batch

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {name: self[name](rows) for name, rows in self.share(batch).items()}

    def act(self, batch: Batch, deterministic: bool = False) -> Batch:
        return {name: self[name].act(rows, deterministic) for name, rows in self.share(batch).items()}

    def with_env_action(self, columns: Batch) -> Batch:
        return {name: self[name].with_env_action(own) for name, own in columns.items()}

    def advance(self, step: int, steps: int) -> None:
        super().advance(step, steps)
        for name in self.members:
            self[name].advance(step, steps)

    def scheduled(self) -> dict[str, float]:
        each = {f"{name}/{key}": now for name in self.members for key, now in self[name].scheduled().items()}
        return super().scheduled() | each
