"""The checkpoint format: a folder with `state.json` and `tensors.safetensors`. Nothing is pickled."""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from graftrl.errors import GraftError

FORMAT = 1
STATE, TENSORS = "state.json", "tensors.safetensors"
UNFINISHED = ".unfinished"


def write(path: Path, state: dict[str, Any]) -> None:
    """Write a nest of tensors, arrays and plain data. `path` appears whole or not at all."""
    encoder = _Encoder()
    body = encoder.encode(state, "")
    scratch = path.with_name(path.name + UNFINISHED)
    try:
        scratch.mkdir(parents=True)
        safetensors.torch.save_file(encoder.tensors, scratch / TENSORS)
        (scratch / STATE).write_text(json.dumps({"format": FORMAT, "crc32": _checksum(body), "state": body}))
        shutil.copymode(scratch / STATE, scratch / TENSORS)  # safetensors ignores the umask.
        for written in (scratch / TENSORS, scratch / STATE, scratch):
            sync(written)
        scratch.rename(path)
        sync(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise GraftError(f"Cannot write the checkpoint {path}: {error}. Earlier ones are whole.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sync(path: Path) -> None:
    """Have a file or folder on the disk itself before anything relies on it."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._stored: dict[Any, tuple[Tensor, dict[str, Any]]] = {}
        self._storages: set[int] = set()

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return {"$tensor": self._store(value.detach(), name)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"$array": self._store(torch.from_numpy(np.require(value, requirements=["C", "W"])), name)}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, dict):
            items = [[self.encode(key, name), self.encode(item, f"{name}/{key}")] for key, item in value.items()]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return dict(items) if plain else {"$items": items}
        if isinstance(value, list | tuple):
            listed = [self.encode(item, f"{name}/{i}") for i, item in enumerate(value)]
            return listed if isinstance(value, list) else {"$tuple": listed}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise GraftError(f"Cannot save {name[1:]}: it is a {type(value).__name__}, not a tensor or plain data.")

    def _store(self, tensor: Tensor, name: str) -> dict[str, Any]:
        """A tensor that has several names, as a shared encoder's do, is stored under the first."""
        identity = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if identity not in self._stored:
            own = tensor.cpu().contiguous()
            if own.untyped_storage().data_ptr() in self._storages:
                own = own.clone()
            self._storages.add(own.untyped_storage().data_ptr())
            key = name[1:] if name[1:] not in self.tensors else f"{name[1:]}#{len(self.tensors)}"
            self.tensors[key] = own
            self._stored[identity] = tensor, {"key": key, "crc32": _tensor_checksum(own)}
        return self._stored[identity][1]


class Checkpoint:
    """A checkpoint on disk. Each section is read, and checked, when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            saved = json.loads((path / STATE).read_bytes())
            if saved["format"] > FORMAT:
                raise GraftError(
                    f"The checkpoint {path} is from a newer graftrl: its format is {saved['format']}, "
                    f"and this version reads up to {FORMAT}. Upgrade graftrl."
                )
            if saved["crc32"] != _checksum(saved["state"]):
                raise ValueError("its checksum does not match")
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._damaged(STATE, error) from None
        self._sections: dict[str, Any] = saved["state"]

    def __getitem__(self, section: str) -> Any:
        try:
            with safetensors.safe_open(self.path / TENSORS, "pt") as file:
                return self._decode(self._sections[section], file)
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise self._damaged(TENSORS, error) from None

    def _decode(self, value: Any, file: Any) -> Any:
        match value:
            case {"$tensor": stored} | {"$array": stored}:
                # Cloned, since the tensor is mapped from a file that a later save may delete.
                tensor = file.get_tensor(stored["key"]).clone()
                if _tensor_checksum(tensor) != stored["crc32"]:
                    raise ValueError(f"the checksum of {stored['key']} does not match")
                return tensor if "$tensor" in value else tensor.numpy()
            case {"$tuple": items}:
                return tuple(self._decode(items, file))
            case {"$items": items}:
                return dict(self._decode(items, file))
            case dict():
                return {key: self._decode(item, file) for key, item in value.items()}
            case list():
                return [self._decode(item, file) for item in value]
        return value

    def _damaged(self, file: str, error: Exception) -> GraftError:
        return GraftError(
            f"The checkpoint {self.path} is damaged ({file}: {error}). "
            "Move it out of the run folder to use the one before it."
        )


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())


def _tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0
