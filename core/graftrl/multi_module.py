"""`MultiRLModule`: several modules by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from graftrl.batch import Batch
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.spaces import Spaces


class MultiRLModule(RLModule):
    """Several modules by name, which may share layers. Its batch and its outputs hold one for each name."""

    def __init__(self, spaces: Spaces, context: Context | None = None, /, **settings: Any) -> None:
        nn.Module.__init__(self)
        self.device = (context or Context()).device
        self.configure(settings, self.device)
        self.spaces = spaces
        self.members = nn.ModuleDict()
        self.setup()
        self.to(self.device)

    def setup(self) -> None:
        """Put the modules into `self.members`."""

    def __getitem__(self, name: str) -> RLModule:
        member = self.members[name]
        assert isinstance(member, RLModule)
        return member

    def forward(self, batch: Batch) -> Mapping[str, Any]:
        return {name: self[name](rows) for name, rows in batch.items()}

    def act(self, batch: Batch, deterministic: bool = False) -> Batch:
        return {name: self[name].act(rows, deterministic) for name, rows in batch.items()}

    def advance(self, step: int, steps: int) -> None:
        super().advance(step, steps)
        for name in self.members:
            self[name].advance(step, steps)
