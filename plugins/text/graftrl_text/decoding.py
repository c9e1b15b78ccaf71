"""What makes a pass of one token a row quick. Neither changes a result."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 32
FEW_ROWS = 64


class RoomyLayer(DynamicLayer):
    """A layer's keys and values with room to grow in place, where transformers' own copies them at every token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized, self.device = True, keys.device
        self._length = keys.shape[-2]
        self._hold([keys, values])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self._length = self._length, self._length + key_states.shape[-2]
        rooms = self._rooms
        if self._length > rooms[0].shape[-2]:
            rooms = [nn.functional.pad(room, (0, 0, 0, max(SPARE_TOKENS, self._length // 4))) for room in rooms]
        for room, states in zip(rooms, (key_states, value_states), strict=True):
            room[..., start : self._length, :] = states
        return self._hold(rooms)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._hold([room.index_select(0, beam_idx) for room in self._rooms])

    def _hold(self, rooms: list[Tensor]) -> tuple[Tensor, Tensor]:
        self._rooms = rooms
        self.keys, self.values = keys, values = [room[..., : self._length, :] for room in rooms]
        return keys, values


@contextlib.contextmanager
def weights_first(model: nn.Module) -> Iterator[None]:
    """Within this, linear layers on the CPU multiply a few rows as `W xᵀ`, which BLAS does faster than `x Wᵀ`."""
    plain = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    layers = [layer for layer in plain if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_linear, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.numel() > FEW_ROWS * inputs.shape[-1]:
        return nn.functional.linear(inputs, weight, bias)
    outputs = (weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
