"""Makes another process's learner equal to the run's: its tensors, its schedules and its plain attributes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import graftrl

_PLAIN = (bool, int, float, str, type(None), np.generic)
_SETTING = "config."


class Entry(NamedTuple):
    layer: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Changes(NamedTuple):
    """What differs from the last step's. The tensors' values follow, as bytes in the order of `layout`."""

    layout: list[Entry] | None
    plain: dict[tuple[str, str], Any]


class Original:
    """The run's side. Make a new one whenever a copy may have missed a step."""

    def __init__(self, learner: graftrl.Learner) -> None:
        self._learner = learner
        self._saved = set(learner.state_dict())
        self._layout: list[Entry] = []
        self._plain: dict[tuple[str, str], Any] = {}

    def read(self) -> tuple[Changes, Tensor]:
        tensors, plain = [], {}
        for path, layer in self._learner.named_modules():
            found = [*vars(layer).items(), *layer.named_buffers(recurse=False)]
            # A weight that checkpoints leave out, as those under an adapter, is the same wherever it is loaded.
            weights = layer.named_parameters(recurse=False)
            found += [(n, p) for n, p in weights if p.requires_grad or f"{path}.{n}".lstrip(".") in self._saved]
            if isinstance(config := vars(layer).get("config"), graftrl.Config):
                found += [(_SETTING + name, value) for name, value in config if isinstance(value, Tensor)]
            for name, value in found:
                if isinstance(value, _PLAIN):
                    plain[path, name] = value
                elif isinstance(value, Tensor):
                    tensors.append((Entry(path, name, tuple(value.shape), value.dtype, value.requires_grad), value))
        tensors.sort(key=lambda pair: -pair[1].element_size())  # So each begins at a multiple of its size.
        layout, device = [entry for entry, _ in tensors], self._learner.context.device
        changed = {key: value for key, value in plain.items() if self._plain.get(key, ...) != value}
        changes = Changes(None if layout == self._layout else layout, changed)
        self._layout, self._plain = layout, plain
        return changes, torch.cat([tensor.detach().to(device).reshape(-1).view(torch.uint8) for _, tensor in tensors])


class Copy:
    """The other side. Fill `room` with the bytes between `expect` and `write`."""

    def __init__(self, learner: graftrl.Learner) -> None:
        self._layers = dict(learner.named_modules())
        self._device = learner.context.device
        self._pairs: list[tuple[Entry, Tensor]] = []
        self.room = torch.empty(0)

    def expect(self, changes: Changes) -> None:
        for (path, name), value in changes.plain.items():
            vars(self._layers[path])[name] = value
        if changes.layout is not None:
            sizes = [int(np.prod(entry.shape)) * entry.dtype.itemsize for entry in changes.layout]
            self.room = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
            places = zip(changes.layout, self.room.split(sizes), strict=True)
            self._pairs = [(entry, place.view(entry.dtype).view(entry.shape)) for entry, place in places]

    @torch.no_grad()
    def write(self) -> None:
        for entry, values in self._pairs:
            holder: Any = self._layers[entry.layer]
            holder = holder.config if entry.name.startswith(_SETTING) else holder
            present = getattr(holder, entry.name.removeprefix(_SETTING), None)
            if isinstance(present, nn.Parameter):
                present.requires_grad_(entry.requires_grad).copy_(values)
            elif isinstance(present, Tensor) and (present.shape, present.dtype) == (entry.shape, entry.dtype):
                present.copy_(values)
            else:
                setattr(holder, entry.name, values.clone())
