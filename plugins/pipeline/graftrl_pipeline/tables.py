"""A pipeline as the user writes it: tables of stages, components, storages and losses."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

import graftrl
from graftrl_pipeline.conditions import Condition


def _name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("a name is letters, digits, _ and -; for your own class, name a table that has it as `type`")
    return name


def _by_name(written: Any) -> Any:
    if not isinstance(written, Mapping):
        raise ValueError("expected a table with an entry for each name, as in {'first': {...}} or [stages.first]")
    return written


def _short_for(field: str) -> BeforeValidator:
    return BeforeValidator(lambda written: written if isinstance(written, Mapping | Table) else {field: written})


def _weights_of_one(written: Any) -> Any:
    if isinstance(written, str):
        written = [name.strip() for name in written.split(",")]
    if isinstance(written, list | tuple) and all(isinstance(name, str) for name in written):
        return dict.fromkeys(written, 1.0)
    if not isinstance(written, Mapping):
        raise ValueError("expected names of losses; your own class gets its name in the pipeline's `losses`")
    return written


Name = Annotated[str, AfterValidator(_name)]
ByName = BeforeValidator(_by_name)
Definitions = Annotated[dict[Name, Annotated[dict[str, Any], _short_for("type")]], ByName]
"""Storages or losses by name: each a class, or a table of its `type` and settings."""


class Table(graftrl.Config):
    """Whatever is not a field is a setting for the parts below."""

    model_config = pydantic.ConfigDict(extra="allow")

    def unused(self) -> dict[str, str]:
        return {name: "it is not set" for name in type(self).model_fields if getattr(self, name) in (None, (), {})}


class UseTable(Table):
    """One loss in one component."""

    weight: graftrl.Coefficient = 1.0
    """Multiplies the loss."""
    epochs: graftrl.Count | None = None
    """Take part in only this many of the storage's epochs; none means all."""


Uses = Annotated[
    dict[Name, Annotated[UseTable, _short_for("weight")]], Field(min_length=1), BeforeValidator(_weights_of_one)
]


class ComponentTable(Table):
    """A field that is none takes the stage's value."""

    storage: Name | None = None
    """Where the batches come from; by default `rollout`."""
    losses: Uses | None = None
    """The losses to sum, with their weights."""
    own_optimizer: bool | None = None
    """Keep the optimiser's moments apart from those of the stage's other components."""


class StageTable(ComponentTable):
    """A stage without `components` is one component itself."""

    steps: graftrl.Count | None = None
    """The stage's budget. Its schedules run over it."""
    until: Annotated[tuple[Condition, ...], graftrl.Listed] = ()
    """End early once all of these hold, such as `episode_return >= 475`."""
    freeze: Annotated[tuple[str, ...], graftrl.Listed] = ()
    """Layers or parameters of the module that this stage leaves as they are."""
    components: Annotated[dict[Name, ComponentTable], ByName] = {}
    """They update in this order."""
