"""A part's settings from nested tables: the nearest wins, and one that reaches no part is an error."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import graftrl
from graftrl import GraftError
from graftrl.settings import Settings


class Layer:
    """The settings that one table hands down, with a record of which have reached a part."""

    def __init__(self, where: str, table: dict[str, Any]) -> None:
        self.where = where
        self.values = graftrl.settings.flatten(table)
        self.taken: dict[str, Any] = {}
        """Those that have had an effect, as they are saved."""
        self.table = table
        self._fields: set[str] = set()
        self._passed_over: dict[str, str] = {}

    def offer(self, kind: str, settled: Settings, objections: dict[str, str]) -> None:
        """Note which settings the part took. Each then stands in `objections` against farther layers."""
        saved, fields = settled.dump(), {name.lower(): name for name in settled.classes[kind].Config.model_fields}
        self._fields |= set(fields.values())
        mine = {}
        for name, value in self.values.items():
            head, _, inner = name.removeprefix(f"{kind}.").partition(".")
            if (field := fields.get(head.lower().replace("-", "_"))) is None:
                continue
            if field in objections:
                self._passed_over[name] = objections[field]
            elif inner:
                self.taken[name] = graftrl.settings.portable(value)
            else:
                self.taken[name], mine[field] = saved[f"{kind}.{field}"], "a nearer table overrides it everywhere"
        objections |= mine

    def finish(self, keys: Sequence[str] = ()) -> None:
        """Refuse what reached nothing, and leave the table as it is to be saved. `keys` are the table's own."""
        for name in self.values:
            full = f"{self.where}.{name}".lstrip(".")
            if name in self.taken:
                continue
            if name in self._passed_over:
                raise GraftError(f"The setting {full!r} would have no effect: {self._passed_over[name]}.")
            if name in ("learner.type", "buffer.type"):
                raise GraftError(f"Unknown setting {full[:-5]!r}. A stage names its `losses` and its `storage`.")
            raise GraftError(f"Unknown setting {full!r}. {graftrl.suggest(name, [*self._fields, *keys])}")
        self.table.clear()
        self.table.update(self.taken)


def settle(
    kind: str,
    part: type,
    layers: Sequence[Layer],
    defaults: Mapping[str, Any],
    objections: Callable[[Any], dict[str, str]] = lambda config: {},
) -> Settings:
    """The settings of a part under `layers`, the farthest first. `objections` says which would go unheeded."""
    merged = dict(defaults)
    for layer in layers:
        for name, value in layer.values.items():
            merged.pop(name, None)  # Of two names for one setting, the later wins.
            merged[name] = value
    settled = graftrl.settings.resolve({kind: part}, merged, [kind])
    unheeded = objections(settled.configs[kind]) | settled.configs[kind].unused()
    for layer in reversed(layers):
        layer.offer(kind, settled, unheeded)
    return settled


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Say where in the pipeline a mistake is."""
    try:
        yield
    except GraftError as error:
        raise type(error)(f"In {where}: {error}") from None
