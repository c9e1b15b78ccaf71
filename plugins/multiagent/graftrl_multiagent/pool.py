"""Past versions of a module, as opponents in self-play."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

import graftrl


class Pool:
    """A uniform sample of all the versions offered, so that old tactics stay among the opponents (Vitter, 1985)."""

    def __init__(self, size: int, every: int, seed: int) -> None:
        self._size, self._every = size, every
        self._rng = np.random.default_rng(seed)
        self._versions: list[list[Tensor]] = []
        self._offered = self._next = 0
        self._opponent: graftrl.MultiRLModule | None = None

    def offer(self, module: graftrl.MultiRLModule, steps: int) -> None:
        if steps < self._next:
            return
        self._next = (steps // self._every + 1) * self._every
        self._offered += 1
        place = len(self._versions) if len(self._versions) < self._size else int(self._rng.integers(self._offered))
        if place < self._size:
            self._versions[place : place + 1] = [[tensor.detach().cpu().clone() for tensor in _tensors(module)]]

    def draw(self, module: graftrl.MultiRLModule) -> graftrl.MultiRLModule:
        """A copy of `module` that holds one of the versions. It is the same object each time, as captures need."""
        if self._opponent is None:
            self._opponent = copy.deepcopy(module, {id(module.context): module.context}).requires_grad_(False)
        version = self._versions[self._rng.integers(len(self._versions))]
        with torch.no_grad():
            for tensor, saved in zip(_tensors(self._opponent), version, strict=True):
                tensor.copy_(saved)
        return self._opponent

    def state_dict(self) -> dict[str, Any]:
        counts = {"offered": self._offered, "next": self._next}
        return counts | {"rng": self._rng.bit_generator.state, "versions": list(self._versions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offered, self._next, self._versions = state["offered"], state["next"], state["versions"][: self._size]
        self._rng.bit_generator.state = state["rng"]


def _tensors(module: graftrl.MultiRLModule) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
