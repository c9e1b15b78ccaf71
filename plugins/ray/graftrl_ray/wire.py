"""What passes between the run's processes, as bytes. Tensors arrive on the CPU."""

import pickle
from typing import Any

import torch
from torch import Tensor

import graftrl


class _Packer(graftrl.Packer):
    """Torch's own pickling of a tensor is many times slower, and sends the whole storage of a slice."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is not Tensor:
            return super().reducer_override(item)
        held = item.view(torch.int16) if item.dtype == torch.bfloat16 else item  # NumPy has no such type.
        return _tensor, (held.numpy(force=True), item.dtype)


pack, unpack = _Packer.pack, pickle.loads


def _tensor(array: Any, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).view(dtype)


def moved(nest: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return nest
    return graftrl.tree.map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, nest)
