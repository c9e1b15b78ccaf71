"""From what the user wrote to a class and a checked `Config` for each part of a run."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import graftrl
from graftrl import references
from graftrl.config import Config
from graftrl.errors import GraftError, suggest
from graftrl.registry import registry
from graftrl.schedule import Schedule

KINDS = {"collector": "Collector", "module": "RLModule", "learner": "Learner", "buffer": "Buffer"}
"""The kinds of part that an algorithm has, with their base classes."""
_PATH = "<path "


@dataclass(frozen=True)
class Settings:
    """A run's classes and configs by kind. The run's own settings are under "algorithm"."""

    classes: dict[str, Any]
    configs: dict[str, Any]

    def build(self, kind: str, *arguments: Any) -> Any:
        return self.classes[kind](*arguments, **dict(self.configs[kind]))

    def dump(self) -> dict[str, Any]:
        """Every setting that has an effect, as plain data under its full name."""
        dumped: dict[str, Any] = {}
        for kind, part in self.classes.items():
            dumped[_choice(kind)] = registry().name_of(kind, part) or references.name_of(part)
            dumped |= {_prefix(kind) + name: value for name, value in portable(self.configs[kind]).items()}
        return dumped


def resolve(
    given: Mapping[str, Any], saved: Mapping[str, Any] | None = None, kinds: Sequence[str] | None = None
) -> Settings:
    """Check the `given` settings, laid over `saved` ones and the algorithm's defaults.

    With `kinds`, only those parts are resolved, and the algorithm is not imported.
    """
    # A run trains its own copy of a network that it is given, or two runs given one would train each other's.
    given = {name: copy.deepcopy(v) if isinstance(v, nn.Module) else v for name, v in flatten(given).items()}
    saved = dict(saved or {})
    classes, defaults = _choose(saved | given, kinds)
    values: dict[str, dict[str, Any]] = {kind: {} for kind in classes}
    # Defaults and saved settings may speak of a part that has been replaced or is not needed.
    _route(defaults, classes, values, strict=False)
    _route(saved, classes, values, strict=False)
    asked_for = _route(given, classes, values, strict=True)
    configs = {}
    for kind, part in classes.items():
        revived = {name: _revived(name, value) for name, value in values[kind].items()}
        configs[kind] = part.Config.checked(revived, _prefix(kind))
        for name, reason in configs[kind].unused().items():
            if (kind, name) in asked_for:
                raise GraftError(f"The setting '{_prefix(kind)}{name}' would have no effect: {reason}.")
    resolved = Settings(classes, configs)
    if kinds is None:
        resolved = classes["algorithm"].complete(resolved, given)
    return resolved


def outline(kind: str, name: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The classes that a part or an algorithm brings, and the defaults that it sets for each."""
    classes, defaults = _choose({_choice(kind): name}, None if kind == "algorithm" else [kind])
    values: dict[str, dict[str, Any]] = {kind: {} for kind in classes}
    _route(defaults, classes, values, strict=False)
    return classes, values


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings under dotted names: `{"learner": {"lr": 1}}` is `learner.lr`, and `learner` is `learner.type`."""
    flat: dict[str, Any] = {}
    for written, value in settings.items():
        head, dot, tail = written.partition(".")
        name = _spelling(head) + dot + tail
        if name in KINDS and isinstance(value, Mapping):
            flat |= {f"{name}.{_spelling(field)}": item for field, item in value.items()}
        else:
            flat[_choice(name) if name in KINDS else name] = value
    return flat


def find_class(kind: str, choice: Any) -> Any:
    """The class of a part, given as itself, by its registered name, or as a reference."""
    if choice is None:
        raise GraftError(f"No {kind} is chosen. Give one as {kind}=NAME; `graftrl plugins` lists them.")
    choice = _revived(kind, choice)
    part = choice
    if isinstance(choice, str):
        part = references.resolve(choice) if ":" in choice else registry().find(kind, choice).load()
    base = getattr(graftrl, KINDS.get(kind) or kind.title())
    if not (isinstance(part, type) and issubclass(part, base)):
        raise GraftError(f"The {kind} must be a subclass of graftrl.{base.__name__}, and {choice!r} is not.")
    if hasattr(base, "Config") and not (isinstance(part.Config, type) and issubclass(part.Config, base.Config)):  # type: ignore[attr-defined]
        raise GraftError(
            f"{part.__name__}.Config must extend its parent's: `class Config({part.__mro__[1].__name__}.Config)`."
        )
    return part


def portable(value: Any) -> Any:
    """A setting's value as plain data, with code replaced by its name."""
    if isinstance(value, Config):
        unused = value.unused()
        return {name: portable(item) for name, item in value if name not in unused}
    if isinstance(value, Schedule):
        return value.written()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value.resolve())
    if type(value) is dict and all(isinstance(key, str) for key in value):
        # No declared type will turn text back into a path here.
        return {k: f"{_PATH}{v.resolve()}>" if isinstance(v, Path) else portable(v) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(portable(item) for item in value)
    return value if type(value) in (type(None), bool, int, float, str) else references.name_of(value)


def _choice(kind: str) -> str:
    return kind if kind == "algorithm" else f"{kind}.type"


def _prefix(kind: str) -> str:
    return "" if kind == "algorithm" else f"{kind}."


def _spelling(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _choose(settings: dict[str, Any], kinds: Sequence[str] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The class of each part, and the algorithm's defaults."""
    classes: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    if kinds is None:
        classes["algorithm"] = find_class("algorithm", settings.get("algorithm"))
        for base in reversed(classes["algorithm"].__mro__):
            defaults |= flatten(vars(base).get("defaults", {}))
    for kind in classes["algorithm"].kinds if kinds is None else kinds:
        classes[kind] = find_class(kind, (defaults | settings).get(_choice(kind)))
    absent = KINDS.keys() - classes.keys()
    return classes, {name: value for name, value in defaults.items() if name.partition(".")[0] not in absent}


def _route(
    settings: dict[str, Any], classes: dict[str, Any], values: dict[str, dict[str, Any]], strict: bool
) -> set[tuple[str, str]]:
    """Put each setting among its part's `values`. Returns the kinds and fields that were set."""
    choices = [_choice(kind) for kind in (classes if "algorithm" in classes else ("algorithm", *KINDS))]
    routed = set()
    for name, value in settings.items():
        for kind, path in [] if name in choices else _owners(name, classes, strict):
            _assign(values[kind], path, value)
            routed.add((kind, path[0]))
    return routed


def _owners(name: str, classes: dict[str, Any], strict: bool) -> list[tuple[str, list[str]]]:
    """The part that a setting belongs to, and the path to it there."""
    path = name.split(".")
    candidates = list(classes)
    if path[0] in KINDS:
        kind = path.pop(0)
        candidates = [kind] if kind in classes else []
    fields = {kind: {_spelling(field): field for field in classes[kind].Config.model_fields} for kind in candidates}
    field = _spelling(path[0])
    owners = [kind for kind in candidates if field in fields[kind]]
    if "algorithm" in owners:
        owners = ["algorithm"]  # The run's own settings have no longer name to be told apart by.
    takes_rest = "algorithm" in classes and classes["algorithm"].Config.model_config["extra"] == "allow"
    if takes_rest and not owners and name.partition(".")[0] not in classes:
        return [("algorithm", [name])]
    if strict and len(owners) > 1:
        names = " or ".join(f"'{kind}.{name}'" for kind in owners)
        raise GraftError(f"The setting {name!r} is ambiguous. Write {names}.")
    if strict and not owners:
        known = [field for kind in candidates for field in fields[kind]]
        raise GraftError(f"Unknown setting {name!r}. {suggest(field, known)}")
    return [(kind, [fields[kind][field], *path[1:]]) for kind in owners]


def _assign(values: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        inner = values.get(key)
        values[key] = values = dict(inner) if isinstance(inner, Mapping) else {}
    values[path[-1]] = None if len(path) > 1 and isinstance(value, str) and value == "none" else value


def _revived(name: str, value: Any) -> Any:
    """Undo `portable`, or ask for what it could not name."""
    if isinstance(value, str) and value.startswith(references.UNNAMED):
        raise GraftError(f"This run's {name} was {value[1:-1]}. Give it again, as {name}=...")
    if isinstance(value, str) and value.startswith(_PATH):
        return Path(value[len(_PATH) : -1])
    if type(value) is dict:
        return {key: _revived(name, item) for key, item in value.items()}
    return type(value)(_revived(name, item) for item in value) if type(value) in (list, tuple) else value
