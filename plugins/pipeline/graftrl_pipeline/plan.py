"""From the tables that the user wrote to a class and checked settings for every part of every stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import graftrl
from graftrl import GraftError
from graftrl.settings import Settings
from graftrl_pipeline import conditions
from graftrl_pipeline.inheritance import Layer, located, settle
from graftrl_pipeline.stream import Stream
from graftrl_pipeline.tables import ComponentTable, StageTable, Table

DRAWING = ("batch_size", "epochs", "gradient_steps")
"""The settings of a storage that each component may choose for itself."""


@dataclass(frozen=True)
class StoragePlan:
    buffer: Settings
    source: Settings | None
    """A collector that fills it in place of the stage's."""

    @property
    def takes_rollouts(self) -> bool:
        return self.source is None and not issubclass(self.buffer.classes["buffer"], Stream)


@dataclass(frozen=True)
class LossPlan:
    learner: Settings
    weight: graftrl.Schedule
    epochs: int | None


@dataclass(frozen=True)
class ComponentPlan:
    storage: str
    drawing: dict[str, Any]
    losses: dict[str, LossPlan]
    own_optimizer: bool

    @property
    def summed(self) -> bool:
        """Otherwise its one learner runs as it is."""
        return len(self.losses) > 1 or any(loss.weight.written() != 1 for loss in self.losses.values())


@dataclass(frozen=True)
class StagePlan:
    name: str
    table: StageTable
    collector: Settings | None
    components: dict[str, ComponentPlan]

    @property
    def storages(self) -> list[str]:
        return list(dict.fromkeys(component.storage for component in self.components.values()))


@dataclass(frozen=True)
class Plan(Settings):
    """A run's settings, with those of its stages."""

    storages: dict[str, StoragePlan]
    stages: list[StagePlan]
    is_new: bool
    """False for a saved run that goes on unchanged, which has been checked before."""

    def outline(self) -> list[str]:
        """What tells this pipeline from another, in words."""

        def part(name: str, settings: Settings) -> str:
            return f"{name} ({next(iter(settings.classes.values())).__name__})"

        return [
            f"{stage.name}/{name}: "
            + " + ".join(part(key, loss.learner) for key, loss in component.losses.items())
            + f" on {part(component.storage, self.storages[component.storage].buffer)}"
            + " without an env" * (stage.collector is None)
            for stage in self.stages
            for name, component in stage.components.items()
        ]


class Planner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        config = self._config = settings.configs["algorithm"]
        self._layers: list[tuple[Layer, list[str]]] = []
        self._top = self._layer("", config)
        self._top_keys = [name for part in settings.classes.values() for name in part.Config.model_fields]
        self._defined = {
            kind: {name: Layer(f"{group}.{name}", table) for name, table in getattr(config, group).items()}
            for kind, group in (("buffer", "storages"), ("learner", "losses"))
        }
        self._storages: dict[str, StoragePlan] = {}

    def plan(self, given: Mapping[str, Any]) -> Plan:
        stages = [self._stage(name, table) for name, table in self._config.stages.items()]
        for layer, keys in reversed(self._layers):
            layer.finish(self._top_keys if layer is self._top else keys)
        for layer in (layer for layers in self._defined.values() for layer in layers.values()):
            if "type" not in layer.taken:
                raise GraftError(f"No stage uses {layer.where}.")
            layer.finish(["type", "collector"])
        config = self._config.model_copy(update={"steps": self._budget(stages, "steps" in given)})
        configs = self._settings.configs | {"algorithm": config}
        return Plan(self._settings.classes, configs, self._storages, stages, bool(given))

    def _layer(self, where: str, table: Table) -> Layer:
        assert table.model_extra is not None
        self._layers.append((Layer(where, table.model_extra), list(type(table).model_fields)))
        return self._layers[-1][0]

    def _budget(self, stages: Sequence[StagePlan], just_given: bool) -> int:
        """The sum of the stages' budgets or, if one has none, the run's own."""
        total, steps = sum(stage.table.steps or 0 for stage in stages), int(self._config.steps)
        unbounded = [stage for stage in stages if stage.table.steps is None]
        for stage in unbounded:
            if "steps" not in self._config.model_fields_set or not (stage.table.until or stage is stages[-1]):
                raise GraftError(f"The stage {stage.name!r} has no end that is sure to come. Give it `steps`.")
        if unbounded and steps <= total:
            raise GraftError(f"steps={steps} leaves none for the stage {unbounded[0].name!r}: others take {total}.")
        if not unbounded and just_given and steps != total:
            raise GraftError(
                f"steps={steps}, but the stages' budgets add up to {total}. "
                f"Leave it out, and change a stage's own, as stages.{stages[-1].name}.steps=N."
            )
        return steps if unbounded else total

    def _stage(self, name: str, table: StageTable) -> StagePlan:
        where = f"stages.{name}"
        layer = self._layer(where, table)
        if "eval_return" in conditions.metrics_read(table.until) and self._config.eval_every is None:
            raise GraftError(f"In {where}: `until` reads eval_return, which needs eval_every=N.")
        components = {}
        for key, component in (table.components or {"main": ComponentTable()}).items():
            place = f"{where}.components.{key}" if table.components else where
            with located(place):
                components[key] = self._component(table, component, [layer, self._layer(place, component)])
        for field in ComponentTable.model_fields if table.components else ():
            if getattr(table, field) is not None and all(
                getattr(component, field) is not None for component in table.components.values()
            ):
                raise GraftError(f"The setting '{where}.{field}' would have no effect: each component has its own.")
        fed = [c.storage for c in components.values() if self._storages[c.storage].takes_rollouts]
        with located(where):
            return StagePlan(name, table, self._collector(layer, fed), components)

    def _collector(self, layer: Layer, fed: Sequence[str]) -> Settings | None:
        """None for a stage that has no env, or no storage for an env's steps."""
        switched_off = str(layer.values.get("env", "")).lower() == "none" and "collector.type" not in layer.values
        if switched_off:
            layer.taken["env"] = "none"
            for name in fed:
                if issubclass(self._storages[name].buffer.classes["buffer"], graftrl.RolloutBuffer):
                    raise GraftError(f"There is no env to fill the storage {name!r}, which keeps nothing for later.")
        if switched_off or not fed:
            fields = self._settings.classes["collector"].Config.model_fields
            layer.offer("collector", self._settings, dict.fromkeys(fields, "no storage here takes an env's steps"))
            return None
        inherited = self._settings.classes["collector"]
        part = graftrl.settings.find_class("collector", layer.values.get("collector.type", inherited))
        related = issubclass(part, inherited) or issubclass(inherited, part)
        return self._settle_collector(part, layer, dict(self._settings.configs["collector"]) if related else {})

    def _settle_collector(self, part: type, layer: Layer, defaults: Mapping[str, Any]) -> Settings:
        settled = settle("collector", part, [layer], defaults, lambda _: {"eval_env": "the run's own env evaluates"})
        if "collector.type" in layer.values:
            layer.taken["collector.type"] = _name_of("collector", part)
        return settled

    def _component(self, stage: StageTable, table: ComponentTable, layers: list[Layer]) -> ComponentPlan:
        if (uses := table.losses or stage.losses) is None:
            raise GraftError("There are no losses. Name some, as losses='ppo'.")
        losses: dict[str, LossPlan] = {}
        for name, use in uses.items():
            part, defined = self._choose("learner", name, name)
            # A stage's `losses` may serve several components, and are one table all the same.
            own = next((layer for layer, _ in self._layers if layer.table is use.model_extra), None)
            own = own or self._layer(f"{layers[-1 if table.losses else 0].where}.losses.{name}", use)
            led = dict.fromkeys(graftrl.Learner.Config.model_fields, "a sum takes it from its first loss")
            learner = settle(
                "learner",
                part,
                [self._top, *defined, *layers, own],
                _algorithm_defaults(part, "learner", part),
                lambda config, led=led: led if losses else {},  # type: ignore[misc]
            )
            losses[name] = LossPlan(learner, use.weight, use.epochs)
        storage = table.storage or stage.storage or "rollout"
        drawing = self._drawing(storage, next(iter(losses.values())).learner.classes["learner"], layers)
        own_optimizer = stage.own_optimizer if table.own_optimizer is None else table.own_optimizer
        component = ComponentPlan(storage, drawing, losses, bool(own_optimizer))
        _check_sum(component)
        return component

    def _drawing(self, name: str, leader: type, layers: list[Layer]) -> dict[str, Any]:
        """How a component draws from a storage. The first to do so settles what the storage is."""
        written = self._defined["buffer"][name].values if name in self._defined["buffer"] else {}
        implied = "graftrl/rollout" if "collector.type" in written else Stream if "source" in written else name
        part, defined = self._choose("buffer", name, implied)

        def objections(config: Any) -> dict[str, str]:
            first = self._storages[name].buffer.configs["buffer"] if name in self._storages else config
            fixed = [field for field, value in config if field not in DRAWING and value != getattr(first, field)]
            return dict.fromkeys(fixed, f"the storage {name!r} is made once, for its first component")

        defaults = _algorithm_defaults(leader, "buffer", part)
        buffer = settle("buffer", part, [self._top, *defined, *layers], defaults, objections)
        if name not in self._storages:
            source = None
            if "collector.type" in written:
                if issubclass(part, Stream):
                    raise GraftError(f"The storage {name!r} is a stream, which reads its `source` and no collector.")
                collector = graftrl.settings.find_class("collector", written["collector.type"])
                source = self._settle_collector(collector, defined[0], {})
            self._storages[name] = StoragePlan(buffer, source)
        return {field: value for field, value in buffer.configs["buffer"] if field in DRAWING}

    def _choose(self, kind: str, name: str, implied: Any) -> tuple[type, list[Layer]]:
        """The class that a name stands for, and the table that defines it, if any does."""
        layer = self._defined[kind].get(name)
        written = {} if layer is None else layer.values
        try:
            part = graftrl.settings.find_class(kind, written.get("type", implied))
        except GraftError as error:
            if "type" in written:
                raise
            if layer is not None:
                raise GraftError(f"{layer.where} needs a `type`.") from None
            own = f" This pipeline defines: {', '.join(self._defined[kind])}." if self._defined[kind] else ""
            raise GraftError(f"{error}{own}") from None
        if layer is None:
            return part, []
        layer.taken["type"] = _name_of(kind, part)
        return part, [layer]


def _name_of(kind: str, part: type) -> str:
    return graftrl.registry.registry().name_of(kind, part) or graftrl.references.name_of(part)


def _algorithm_defaults(loss: type, kind: str, part: type) -> dict[str, Any]:
    """What the algorithm that shares a loss's name sets for such a part: `ppo` brings its batch size and epochs."""
    registry = graftrl.registry.registry()
    algorithms = {entry.full_name for entry in registry.entries if entry.kind == "algorithm"}
    for base in loss.__mro__:
        if (name := registry.name_of("learner", base)) in algorithms:
            classes, values = graftrl.settings.outline("algorithm", name)
            return values[kind] if issubclass(part, classes[kind]) else {}
    return {}


def _check_sum(component: ComponentPlan) -> None:
    epochs = component.drawing.get("epochs")
    for name, loss in component.losses.items():
        if loss.epochs is not None and (epochs is None or loss.epochs > epochs):
            raise GraftError(
                f"The loss {name!r} asks for {loss.epochs} epochs, and its storage has {epochs or 'none'}."
            )
        for method in ("objectives", "update", "split") if component.summed else ():
            if getattr(loss.learner.classes["learner"], method) is not getattr(graftrl.Learner, method):
                raise GraftError(
                    f"The loss {name!r} has its own `{method}`, so it cannot be weighted or summed. "
                    "Give it a component of its own."
                )
