"""`Pipeline`: the core's loop, run stage by stage with other parts in it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import pydantic

import graftrl
from graftrl.settings import Settings
from graftrl_pipeline.plan import Plan, Planner
from graftrl_pipeline.rehearsal import rehearse, spaces_of
from graftrl_pipeline.shelf import Shelf
from graftrl_pipeline.stage import Stage
from graftrl_pipeline.tables import ByName, Definitions, Name, StageTable
from graftrl_pipeline.teaching import TeachingCollector


class Pipeline(graftrl.Algorithm):
    """Trains one module in stages, each with its own env, storages and losses.

    The run's `collector` gives the module its spaces, evaluates it, and is what the stages' own inherit from.
    """

    kinds = ("collector", "module")
    defaults = {
        "collector": TeachingCollector,
        "module": "graftrl/actor-critic",
        "collector.num_envs": 8,
        "module.normalize": "both",
    }

    class Config(graftrl.Algorithm.Config):
        model_config = pydantic.ConfigDict(extra="allow")

        stages: Annotated[dict[Name, StageTable], pydantic.Field(min_length=1), ByName]
        """The stages by name, in order. They inherit the pipeline's settings for losses and storages, such as lr."""
        storages: Definitions = {}
        """Storages by name: each a Buffer, or a table of its `type` and settings."""
        losses: Definitions = {}
        """Losses by name: each a Learner, or a table of its `type` and settings."""
        rehearse: bool = True
        """Try each stage on made-up data before the first step, to find what it lacks."""

    config: Config
    settings: Plan
    stage: Stage

    def __init__(self, settings: Settings, callbacks: Sequence[Any] = (), quiet: bool = False) -> None:
        super().__init__(settings, callbacks, quiet)
        self.callbacks.append(Pipeline._move_on)  # The last, so that the others see the stage that has just run.

    @classmethod
    def complete(cls, settings: Settings, given: Mapping[str, Any]) -> Plan:
        return Planner(settings).plan(given)

    def setup(self) -> None:
        self.collector = self.settings.build("collector", self.context)
        spaces = spaces_of(self.settings, self.context)
        if spaces.assembly != graftrl.Spaces.assembly:
            raise graftrl.GraftError("A pipeline trains one policy, and this collector is for several.")
        self.module = self.settings.build("module", spaces, self.context)
        if self.config.rehearse and self.settings.is_new:
            rehearse(self, self.settings)
        self._shelf = Shelf(self.settings.storages, self.module, self.context)
        self._enter(0, 0)

    def initialize(self) -> None:
        for component in self.stage.components.values():
            component.learner.reset_targets()

    def _enter(self, index: int, start: int) -> None:
        if hasattr(self, "stage"):
            self.stage.close()
        plan, *later = self.settings.stages[index:]
        self._shelf.keep_only([name for stage in (plan, *later) for name in stage.storages])
        # The first stage has the seeds of a plain algorithm.
        context = self.context.spawn(f"stage {plan.name}") if index else self.context
        budget = plan.table.steps or max(self.config.steps - start - sum(s.table.steps or 0 for s in later), 1)
        self._index, self.stage = index, Stage(plan, self._shelf, context, start, budget)
        first = next(iter(self.stage.components.values()))
        self.learner, self.buffer = first.learner, first.buffer

    def _move_on(self, metrics: dict[str, Any]) -> None:
        self.stage.judge(metrics)
        self._enter_next()
        if self.steps_left <= 0:
            self.stop()

    def _enter_next(self) -> None:
        if self.stage.steps_left <= 0 < self._run_steps_left and self._index + 1 < len(self.settings.stages):
            with self.context.stream(f"weights of stage {self._index + 1}"):
                self._enter(self._index + 1, self.steps)
            self.stage.cut()

    def step(self) -> None:
        self.stage.step(self)

    def train(self, until: int | None = None) -> Self:
        self._enter_next()  # A resumed run's settings may have ended its stage.
        return super().train(until if self.steps_left > 0 else None)

    @property
    def storages(self) -> dict[str, graftrl.Buffer[Any]]:
        """Those that have been made, and that this stage or a later one uses."""
        return {name: storage.buffer for name, storage in self._shelf.storages.items()}

    @property
    def steps(self) -> int:
        return self.stage.start + self.stage.steps

    @property
    def steps_left(self) -> int:
        return int(min(self.stage.steps_left, self._run_steps_left))

    @property
    def _run_steps_left(self) -> float:
        """Where each stage has a budget, one that overshoots takes nothing from the last."""
        bounded = all(stage.table.steps for stage in self.settings.stages)
        return float("inf") if bounded else self.config.steps - self.steps

    @property
    def steady(self) -> bool:
        return type(self).step is Pipeline.step and all(c.learner.steady for c in self.stage.components.values())

    def budget(self) -> None:
        """The stages have their own."""

    def parts(self) -> dict[str, Any]:
        return {"module": self.module, "stage": self.stage}

    def metrics(self) -> dict[str, Any]:
        return self.stage.metrics() | self.module.scheduled()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["run"]["pipeline"] = self.settings.outline()
        return state | {"shelf": self._shelf.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        for saved, mine in itertools.zip_longest(state["run"].get("pipeline", ()), self.settings.outline()):
            if saved != mine:
                raise graftrl.GraftError(
                    f"The checkpoint is of another pipeline: where it has {saved or 'nothing'}, this one has "
                    f"{mine or 'nothing'}. To take only its weights, start a new run with init_from."
                )
        self._shelf.load_state_dict(state["shelf"])
        stage = state["stage"]
        with self.context.stream("weights"):
            self._enter(list(self.config.stages).index(stage["name"]), stage["start"])
        super().load_state_dict(state)

    def close(self) -> None:
        if hasattr(self, "stage"):
            self.stage.close()
        if hasattr(self, "_shelf"):
            self._shelf.close()
        super().close()
