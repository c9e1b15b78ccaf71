"""A stage while it runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import graftrl
from graftrl import Batch, GraftError, tree
from graftrl_pipeline import conditions
from graftrl_pipeline.component import Component, share_moments
from graftrl_pipeline.fitting import check_fit
from graftrl_pipeline.freezing import frozen, statistics_held
from graftrl_pipeline.inheritance import located
from graftrl_pipeline.plan import StagePlan
from graftrl_pipeline.shelf import Shelf


class Stage:
    """`steps` counts from the stage's `start`: env steps or, without an env, the rows that were trained on."""

    def __init__(self, plan: StagePlan, shelf: Shelf, context: graftrl.Context, start: int, budget: int) -> None:
        self.plan, self.name, self.module = plan, plan.name, shelf.module
        self.start, self.budget = start, budget
        self._ended_by: Any = None
        self._checked = False
        with contextlib.ExitStack() as stack, located(f"stages.{self.name}"):
            stack.enter_context(frozen(self.module, plan.table.freeze))
            self.collector: graftrl.Collector | None = None
            if plan.collector is not None:
                self.collector = stack.enter_context(contextlib.closing(plan.collector.build("collector", context)))
            self.storages = {name: shelf.storage(name) for name in plan.storages}
            self.components: dict[str, Component] = {}
            for name, component in plan.components.items():
                with context.accelerator.owned_by(f"{self.name}/{name}"):
                    self.components[name] = Component(component, shelf, context, self.collector is None)
            share_moments(self.components.values())
            self.close = stack.pop_all().close

    @property
    def steps(self) -> int:
        if self.collector is None:
            return sum(component.rows for component in self.components.values())
        return self.collector.steps

    @property
    def steps_left(self) -> int:
        # Compared as written, so that a resumed run with another condition goes on.
        return 0 if self._ended_by == self._until else self.budget - self.steps

    @property
    def _until(self) -> Any:
        return graftrl.settings.portable(self.plan.table.until)

    def judge(self, metrics: Mapping[str, Any]) -> None:
        """End the stage if its conditions hold."""
        if self.plan.table.until and conditions.hold(self.plan.table.until, self.with_short_names(metrics)):
            self._ended_by = self._until

    def with_short_names(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(f"{self.name}/"): value for name, value in metrics.items()} | dict(metrics)

    def step(self, run: graftrl.Algorithm) -> None:
        before = self.steps
        self.fill(run)
        # Storages that have given out their batches since anything was last added.
        drawn = {name for name, storage in self.storages.items() if self.collector is storage.source is None}
        for component in self.components.values():
            if component.plan.storage in drawn:
                component.buffer.revisit()
            updates = component.learner.updates
            run.learn(component.learner, component)
            if component.learner.updates > updates:
                drawn.add(component.plan.storage)
        if self.collector is None and self.steps == before:
            raise GraftError(f"The stage {self.name!r} has no env, and its storages give no batches.")

    def fill(self, run: graftrl.Algorithm) -> None:
        """Collect, and give each storage its rollout with the columns that its losses add."""
        if not self._checked:
            for collector in (self.collector, *(storage.source for storage in self.storages.values())):
                if collector is not None:
                    check_fit(self.module.spaces, collector.spaces)
            self._checked = True
        played = None if self.collector is None else self.collector.collect(self.module)
        for name, storage in self.storages.items():
            rollout = played if storage.takes_rollouts else None
            if storage.source is not None:
                # The policy that has just acted must stay the one that its rollout is trained against.
                with statistics_held(() if played is None else self.module.modules()):
                    rollout = storage.source.collect(self.module)
            if rollout is not None:
                storage.buffer.add(self._prepared(run, name, rollout), version=run.version)

    def _prepared(self, run: graftrl.Algorithm, storage: str, rollout: Batch) -> Batch:
        collected, makers, done = set(rollout), dict[str, str](), []
        for name, learner, settings in self._preparers(storage):
            if (name, settings) in done:
                continue
            done.append((name, settings))
            before, rollout = rollout, run.prepare(learner, dict(rollout))
            for column in rollout.keys() - collected:
                if column in before and not all(tree.leaves(tree.map(_same, before[column], rollout[column]))):
                    raise GraftError(
                        f"The losses {makers[column]!r} and {name!r} put different values in the column "
                        f"{column!r} of the storage {storage!r}. Give each a storage of its own."
                    )
                makers.setdefault(column, name)
        return rollout

    def _preparers(self, storage: str) -> Iterator[tuple[str, graftrl.Learner, dict[str, Any]]]:
        """Each loss on a storage, with those of its settings that are not the optimiser's."""
        for component in self.components.values():
            for name, loss in component.plan.losses.items() if component.plan.storage == storage else ():
                config = loss.learner.configs["learner"]
                settings = {key: value for key, value in config if key not in graftrl.Learner.Config.model_fields}
                yield name, component.members[name], settings

    def cut(self) -> None:
        """The env's next rollout does not continue what the storages hold."""
        for storage in self.storages.values():
            if storage.takes_rollouts:
                storage.buffer.cut()

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Each with the prefix of its metrics."""
        if self.collector is not None:
            yield "", self.collector
        for name, storage in self.storages.items():
            for part in storage.parts().values():
                yield f"{self.name}/{name}/", part
        for name, component in self.components.items():
            yield f"{self.name}/{name}/", component.learner

    def advance(self, step: int, steps: int) -> None:
        """Schedules run over the stage's budget, not the run's."""
        for _, part in self._parts():
            part.advance(step - self.start, self.budget)

    def metrics(self) -> dict[str, Any]:
        metrics = {"stage": self.name, "stage_steps": self.steps, "episode_return": None}
        for prefix, part in self._parts():
            found = graftrl.with_scheduled(part.metrics(), part.scheduled())
            metrics |= {prefix + name: value for name, value in found.items()}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "start": self.start,
            "ended_by": self._ended_by,
            "collector": None if self.collector is None else self.collector.state_dict(),
            "rows": {name: component.rows for name, component in self.components.items()},
            "learners": {name: component.learner.state_dict() for name, component in self.components.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ended_by = state["ended_by"]
        if self.collector is not None:
            self.collector.load_state_dict(state["collector"])
            if self.collector.was_cut:
                self.cut()
        for name, component in self.components.items():
            component.rows = state["rows"][name]
            graftrl.load_part(f"component {name!r}", component.learner, state["learners"][name])
        share_moments(self.components.values())


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch.equal(first, second)
