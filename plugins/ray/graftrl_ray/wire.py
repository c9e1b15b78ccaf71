"""What passes between the run's processes, as bytes."""

import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle
import torch
from torch import Tensor

import graftrl

unpack = pickle.loads


def pack(message: Any) -> bytes:
    """Classes and functions of a script go by value. Tensors arrive on the CPU."""
    file = io.BytesIO()
    _Packer(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Torch's own pickling of a tensor is many times slower, and sends the whole storage of a slice."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is types.CodeType:  # cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(item),)
        if type(item) is not Tensor:
            return super().reducer_override(item)
        held = item.view(torch.int16) if item.dtype == torch.bfloat16 else item  # NumPy has no such type.
        return _tensor, (held.numpy(force=True), item.dtype)


def _tensor(array: Any, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).view(dtype)


def moved(nest: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return nest
    return graftrl.tree.map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, nest)
