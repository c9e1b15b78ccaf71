"""Finds a later stage's mistakes before the first stage begins, by trying each on throwaway parts.

Each real env is made and reset, but never stepped: a stand-in with the same spaces gives the rollouts.
"""

import contextlib
import copy
import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from torch import nn

import graftrl
from graftrl import GraftError, tree
from graftrl.settings import Settings
from graftrl.spaces import MASK, MaskLayout
from graftrl_pipeline import conditions
from graftrl_pipeline.component import Component
from graftrl_pipeline.fitting import check_fit
from graftrl_pipeline.inheritance import located
from graftrl_pipeline.plan import LossPlan, Plan, StagePlan
from graftrl_pipeline.shelf import Shelf
from graftrl_pipeline.stage import Stage
from graftrl_pipeline.teaching import EXPERT_ACTION, FROM_INFO

ROLLOUTS = 4
"""A storage has this many to give a first batch from."""
UPDATES = 2
"""Enough for the metrics of an objective that runs at every second update."""
EPISODE_STEPS = 13


class _Missing(GraftError):
    """A loss has asked for a column or an output that nothing gives."""


def spaces_of(settings: Settings, context: graftrl.Context) -> graftrl.Spaces:
    """A collector's spaces, from as few envs as will tell."""
    config = settings.configs["collector"]
    if isinstance(config, graftrl.GymCollector.Config):
        settings = _changed(settings, "collector", num_envs=1, vector=config.vector.replace("subprocess", "sync"))
    with contextlib.closing(settings.build("collector", context)) as collector:
        spaces: graftrl.Spaces = collector.spaces
    return spaces


def rehearse(run: graftrl.Algorithm, plan: Plan) -> None:
    context = graftrl.Context(run.context.gamma, run.context.device, run.context.spawn("rehearsal").seeds)
    module = copy.deepcopy(run.module)
    storages = {
        name: dataclasses.replace(storage, buffer=_changed(storage.buffer, "buffer", learning_starts=1))
        for name, storage in plan.storages.items()
    }
    shelf = Shelf(storages, module, context)
    with context.stream("trial"), contextlib.ExitStack() as stack:
        stack.callback(shelf.close)
        for planned in plan.stages:
            with located(f"stages.{planned.name}"):
                stand_in = _with_stand_in(_with_own_layers(planned), module, context)
            with contextlib.closing(Stage(stand_in, shelf, context, 0, 1)) as stage, _judged(planned):
                stage.cut()
                _try_stage(run, stage)


def _changed(settings: Settings, kind: str, **changes: Any) -> Settings:
    """With those of the `changes` that the part has settings for."""
    config = settings.configs[kind]
    known = {name: value for name, value in changes.items() if name in type(config).model_fields}
    return Settings({kind: settings.classes[kind]}, {kind: config.model_copy(update=known)})


def _with_own_layers(plan: StagePlan) -> StagePlan:
    """A layer that is given to a loss as a setting must not be trained here."""

    def copied(loss: LossPlan) -> LossPlan:
        layers = {name: value for name, value in loss.learner.configs["learner"] if isinstance(value, nn.Module)}
        return dataclasses.replace(loss, learner=_changed(loss.learner, "learner", **copy.deepcopy(layers)))

    components = {
        name: dataclasses.replace(component, losses=tree.map(copied, component.losses))
        for name, component in plan.components.items()
    }
    return dataclasses.replace(plan, components=components)


def _with_stand_in(plan: StagePlan, module: graftrl.RLModule, context: graftrl.Context) -> StagePlan:
    if plan.collector is None or not issubclass(plan.collector.classes["collector"], graftrl.GymCollector):
        return plan
    check_fit(module.spaces, spaces_of(plan.collector, context))
    config = plan.collector.configs["collector"]
    collector = _changed(
        plan.collector,
        "collector",
        env=_StandIn,
        env_kwargs={"module": module, "info_columns": config.info_columns},
        wrappers=(),
        vector="sync",
        expert=getattr(config, "expert", None) and FROM_INFO,
        teacher_forcing=0,
    )
    return dataclasses.replace(plan, collector=collector)


@contextlib.contextmanager
def _judged(plan: StagePlan) -> Iterator[None]:
    """Refuse a stage for what real data would not mend. Of any other failure, only warn."""
    # The shapes of an env's info are not known until it steps.
    guessed = plan.collector is not None and dict(plan.collector.configs["collector"]).get("info_columns")
    try:
        yield
    except Exception as error:
        if isinstance(error, _Missing) or (isinstance(error, GraftError) and not guessed):
            raise GraftError(f"In stages.{plan.name}: {error}") from error.__cause__
        place = traceback.extract_tb(error.__traceback__)[-1]
        graftrl.notify(
            f"the stage {plan.name!r} failed on made-up data, and may fail in training: "
            f"{error!r:.200} ({place.filename}:{place.lineno})"
        )


@contextlib.contextmanager
def _asking(who: str, module: graftrl.RLModule, batch: Any = None) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        known = ""
        if batch is not None:
            known = f" Its batches have: {', '.join(sorted(batch))}."
            with contextlib.suppress(Exception):
                known += f" The module gives: {', '.join(module(dict(batch)))}."
        raise _Missing(f"{who} needs {error}, a column or an output that nothing gives.{known}") from error


def _try_stage(run: graftrl.Algorithm, stage: Stage) -> None:
    waiting = dict(stage.components)
    for _ in range(ROLLOUTS):
        with _asking("A loss's `prepare` or a storage's `add`", stage.module):
            stage.fill(run)
        waiting = {name: component for name, component in waiting.items() if not _try_component(component)}
        if not waiting:
            break
    known = stage.with_short_names(stage.metrics() | run.module.scheduled())
    never = {"stage"} if stage.collector is not None else {"stage", "episode_return"}
    known = dict.fromkeys(["steps", "seconds", "eval_return", *known.keys() - never])
    unheard = tuple(f"{prefix}{name}/" for name in waiting for prefix in ("", f"{stage.name}/"))
    for name in conditions.metrics_read(stage.plan.table.until):
        if name not in known and not name.startswith(unheard):
            raise _Missing(f"`until` reads {name!r}, which is none of its metrics. {graftrl.suggest(name, known)}")


def _try_component(component: Component) -> bool:
    """Returns whether its storage gave a batch."""
    module = component.learner.module
    with _asking(f"The storage {component.plan.storage!r}", module):
        component.buffer.revisit()
        batch = next(component.batches(), None)
    if batch is None:
        return False
    for name, member in component.members.items():
        with _asking(f"The loss {name!r}", module, batch):
            member.update(batch)
    for _ in range(UPDATES):
        component.learner.update(batch)
    return True


class _StandIn(gymnasium.Env[Any, Any]):
    """Shows random observations, allows every action, and has whatever info is asked for."""

    def __init__(self, module: graftrl.RLModule, info_columns: Sequence[str]) -> None:
        self.observation_space, self.action_space = copy.deepcopy((module.spaces.observation, module.spaces.action))
        self.observation_space.seed(0)
        self.action_space.seed(0)
        self._views = [self.observation_space.sample() for _ in range(EPISODE_STEPS + 1)]
        self._info = dict.fromkeys(info_columns, 1.0) | {EXPERT_ACTION: self.action_space.sample()}
        if isinstance(self._views[0], dict) and MASK in self._views[0]:
            self._views = [view | {MASK: tree.map(np.ones_like, view[MASK])} for view in self._views]
        elif module.spaces.masked:
            self._info[MASK] = np.ones(MaskLayout(self.action_space).size, bool)
        self._time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._views[0], self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        reward = float(self.np_random.integers(2))
        return self._views[self._time], reward, self._time == EPISODE_STEPS, False, self._info
