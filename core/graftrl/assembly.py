"""`Assembly`: how a run's settings become its module, learner and buffer."""

from typing import Any

from graftrl.buffer import Buffer
from graftrl.checkpoint import Checkpoint
from graftrl.errors import GraftError
from graftrl.learner import Learner
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.registry import registry
from graftrl.settings import Settings, resolve
from graftrl.spaces import Spaces


class Assembly:
    """Makes one of each part. `Spaces.assembly` may name a subclass, such as one that makes a set for each policy."""

    def __init__(self, settings: Settings, spaces: Spaces, context: Context) -> None:
        self.settings, self.spaces, self.context = settings, spaces, context

    def module(self) -> RLModule:
        module: RLModule = self.settings.build("module", self.spaces, self.context)
        return module

    def learner(self, module: RLModule) -> Learner:
        learner: Learner = self.settings.build("learner", module, self.context)
        return learner

    def buffer(self) -> Buffer[Any]:
        buffer: Buffer[Any] = self.settings.build("buffer", self.context)
        return buffer

    def initialize(self, module: RLModule) -> None:
        """Set the weights that a new run starts from. A resumed run does not call this."""

    def check_changes(self, before: dict[str, Any]) -> None:
        """Refuse settings that differ from a saved run's, `before`, and that only a new run can heed."""

    @classmethod
    def reopen(
        cls, saved: Checkpoint, given: dict[str, Any], context: Context, policy: str | None
    ) -> tuple[RLModule, Any]:
        """For `load_policy`: a module made by the saved settings under the `given` ones, and its saved state."""
        if policy is not None:
            raise GraftError(f"This run has one policy, which has no name. Leave out policy={policy!r}.")
        settings = resolve(given, saved["settings"], kinds=["module"])
        return cls(settings, Spaces.parse(saved["spaces"]), context).module(), saved["module"]


def assembly_of(spaces: Spaces) -> type[Assembly]:
    kind: type[Assembly] = registry().find("assembly", spaces.assembly).load()
    return kind
