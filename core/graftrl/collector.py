"""`Collector`: where experience comes from."""

import abc
import statistics
from dataclasses import dataclass
from typing import Any

from graftrl.batch import Batch
from graftrl.module import RLModule
from graftrl.part import Context, Part
from graftrl.spaces import Spaces


@dataclass(frozen=True)
class Evaluation:
    """The return and length of each episode, in the env's units."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def summary(self) -> dict[str, Any]:
        """What `graftrl eval --json` prints."""
        return {"mean": self.mean, "std": self.std, "episodes": len(self.returns)} | vars(self)

    def __str__(self) -> str:
        return (
            f"Mean return {self.mean:,.2f} ± {self.std:,.2f} over {len(self.returns)} episodes "
            f"(mean length {statistics.fmean(self.lengths):,.1f})"
        )


class Collector(Part, abc.ABC):
    """Produces rollouts. `steps` counts what it has produced, and is what the run's budget is spent in."""

    def __init__(self, context: Context | None = None, /, **settings: Any) -> None:
        self.context = context or Context()
        self.configure(settings, self.context.device)
        self.steps = 0
        self.was_cut = False
        """Whether `load_state_dict` had to abandon the episodes in progress."""
        self.setup()

    def setup(self) -> None:
        """Prepare what is cheap. Leave envs until they are needed, since evaluation alone needs no others."""

    @property
    @abc.abstractmethod
    def spaces(self) -> Spaces:
        """What the module is built for."""

    @abc.abstractmethod
    def collect(self, module: RLModule) -> Batch:
        """The next `[T, N]` rollout."""

    @abc.abstractmethod
    def evaluate(self, module: RLModule, episodes: int, deterministic: bool = True) -> Evaluation:
        """Score the module without changing any state of the run."""

    def budget(self) -> int | None:
        """The steps of a new run that is given none, where the source has a natural length."""
        return None

    def count_episodes(self, episodes: list[Any]) -> None:
        """`collect` passes on what `metrics` will need. The run's own collector gets that of all its workers."""

    def steps_in_rollout(self) -> int | None:
        """A number only if `steps` and the seeds decide what is collected. Workers then each take a stretch."""
        return None

    def settings_for(self, steps: int) -> dict[str, Any]:
        """The changed settings of a worker whose stretch has this many `steps`."""
        raise NotImplementedError

    def inherit(self, state: dict[str, Any]) -> None:
        """Take what outlasts episodes from the `state_dict` of another worker of the run."""

    def metrics(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]

    def close(self) -> None:
        """Free envs and workers."""
