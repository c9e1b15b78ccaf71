"""Keeps another process's module or learner equal to the run's: its tensors, its settings and its plain attributes."""

import math
import pickle
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import graftrl

LONGEST = 1000
"""A list, tuple or dict with more items is taken for a log, and is not sent."""
_SCALARS = (bool, int, float, str, type(None), np.generic, np.ndarray)
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_SETTING = "config."

Place = tuple[str, str]
"""The path to a layer, and the name of an attribute of it."""


def _attributes(root: nn.Module, saved: Collection[str]) -> Iterator[tuple[Place, Tensor | bytes]]:
    """Each tensor, and each plain value as bytes. `saved` holds the names in `root.state_dict()`."""
    for path, layer in root.named_modules():
        found = [(name, value) for name, value in vars(layer).items() if name not in _TORCHS_OWN]
        if isinstance(config := vars(layer).get("config"), graftrl.Config):
            found += [(_SETTING + name, value) for name, value in vars(config).items() if isinstance(value, Tensor)]
        # A weight that checkpoints leave out, as those under an adapter, is the same wherever it is loaded.
        weights = [(name, weight) for name, weight in layer._parameters.items() if weight is not None]
        found += [(name, weight) for name, weight in weights if weight.requires_grad or _key(path, name) in saved]
        for name, value in (*found, *layer._buffers.items()):
            if isinstance(value, Tensor):
                yield (path, name), value
            elif _is_plain(value):
                yield (path, name), pickle.dumps(value)


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return len(value) <= LONGEST and all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, _SCALARS)


@torch.no_grad()
def _assign(root: nn.Module, place: Place, value: Tensor | bytes) -> None:
    """In place where that can be, since others may hold the same object."""
    holder: Any = root.get_submodule(place[0])
    holder, name = (holder.config, place[1][len(_SETTING) :]) if place[1].startswith(_SETTING) else (holder, place[1])
    present = getattr(holder, name, ...)
    if isinstance(value, bytes):
        if not (_is_plain(present) and pickle.dumps(present) == value):
            setattr(holder, name, pickle.loads(value))
    elif isinstance(present, Tensor) and (present.shape, present.dtype) == (value.shape, value.dtype):
        present.copy_(value)
    else:
        setattr(holder, name, value.clone())


def module_state(module: nn.Module) -> tuple[dict[str, Any], dict[Place, Tensor | bytes]]:
    """For a worker: the module's `state_dict`, and what else it holds, such as the end of a warm-up."""
    saved = module.state_dict()
    found = _attributes(module, saved)
    return saved, {place: value for place, value in found if _key(*place) not in saved and place[1] != "training"}


def write_changes(module: graftrl.RLModule, now: dict[Place, Any], before: dict[Place, Any]) -> None:
    """Only what the run has changed is written, so a worker keeps what it changes in acting, such as its noise."""
    for place, value in now.items():
        last = before.get(place)
        if isinstance(value, Tensor) and not (isinstance(last, Tensor) and torch.equal(value, last)):
            _assign(module, place, value.to(module.device))
        elif isinstance(value, bytes) and not (isinstance(last, bytes) and value == last):
            _assign(module, place, value)


class Entry(NamedTuple):
    place: Place
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Changes(NamedTuple):
    """What differs from the last step's. The tensors' values follow, as bytes in the order of `layout`."""

    layout: list[Entry] | None
    plain: dict[Place, bytes]


class Original:
    """The run's learner. Make a new one whenever a copy may have missed a step."""

    def __init__(self, learner: graftrl.Learner) -> None:
        self._learner = learner
        self._saved = set(learner.state_dict())
        self._layout: list[Entry] = []
        self._plain: dict[Place, bytes] = {}

    def read(self) -> tuple[Changes, Tensor]:
        found = dict(_attributes(self._learner, self._saved))
        plain = {place: value for place, value in found.items() if isinstance(value, bytes)}
        tensors = [(place, value) for place, value in found.items() if isinstance(value, Tensor)]
        tensors.sort(key=lambda pair: -pair[1].element_size())  # So each begins at a multiple of its size.
        layout = [Entry(place, tuple(own.shape), own.dtype, own.requires_grad) for place, own in tensors]
        changed = {place: value for place, value in plain.items() if self._plain.get(place) != value}
        changes, device = Changes(None if layout == self._layout else layout, changed), self._learner.context.device
        self._layout, self._plain = layout, plain
        return changes, torch.cat([own.detach().to(device).reshape(-1).view(torch.uint8) for _, own in tensors])


class Copy:
    """Another process's learner. Fill `room` with the bytes between `expect` and `write`."""

    def __init__(self, learner: graftrl.Learner) -> None:
        self._learner = learner
        self._views: dict[Place, Tensor] = {}
        self.room = torch.empty(0)

    def expect(self, changes: Changes) -> None:
        for place, value in changes.plain.items():
            _assign(self._learner, place, value)
        if changes.layout is None:
            return
        sizes = [math.prod(entry.shape) * entry.dtype.itemsize for entry in changes.layout]
        self.room = torch.empty(sum(sizes), dtype=torch.uint8, device=self._learner.context.device)
        parts = zip(changes.layout, self.room.split(sizes), strict=True)
        self._views = {entry.place: part.view(entry.dtype).view(entry.shape) for entry, part in parts}
        trained = {_key(*entry.place) for entry in changes.layout if entry.requires_grad}
        for name, parameter in self._learner.named_parameters():
            parameter.requires_grad_(name in trained)

    def write(self) -> None:
        for place, values in self._views.items():
            _assign(self._learner, place, values)
