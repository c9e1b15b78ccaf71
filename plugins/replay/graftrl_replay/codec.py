"""Items of any type as tensors and plain data, so that saving them needs no pickle."""

import dataclasses
import enum
import typing
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftrl import GraftError

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_BUILT_IN = (*_PLAIN, *_COLLECTIONS.values(), dict, bytes, Tensor, np.ndarray, np.generic)


class Codec:
    """Saves built-in types, arrays, tensors, and the dataclasses, named tuples and enums in `declared`.

    Loading makes objects of those classes alone. It imports nothing.
    """

    def __init__(self, declared: Any) -> None:
        self._classes: dict[str, Any] = {}
        self._declare(declared)

    def _declare(self, hint: Any) -> None:
        kind = typing.get_origin(hint) or hint
        for argument in () if kind is typing.Literal else typing.get_args(hint):
            self._declare(argument)
        if not isinstance(kind, type) or kind in self._classes.values():
            return
        if dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum) or hasattr(kind, "_fields"):
            if self._classes.setdefault(kind.__name__, kind) is not kind:
                raise _unsaveable(f"two of their classes are called {kind.__name__}")
        elif not typing.is_typeddict(kind):
            # `Any`, a union or a `Sequence` says too little, so only the items themselves can be judged.
            vague = kind is object or kind.__module__ in ("typing", "types", "collections.abc", "numpy")
            if not (vague or kind in _BUILT_IN):
                raise _unsaveable(f"{kind.__name__} is neither a dataclass, a tensor nor plain data")
            return
        try:
            fields = typing.get_type_hints(kind, localns=self._classes)
        except NameError as error:
            raise _unsaveable(f"an annotation of {kind.__name__} cannot be read ({error})") from None
        for field in fields.values():
            if typing.get_origin(field) is not typing.ClassVar:
                self._declare(field)

    def dump(self, items: Iterable[Any]) -> dict[str, Any]:
        # All tensors of a dtype are joined, since a file holds few large tensors better than a million small.
        pools: dict[str, list[Tensor]] = {}

        def pooled(tensor: Tensor) -> list[Any]:
            pool = pools.setdefault(str(tensor.dtype), [])
            pool.append(tensor.detach().cpu().reshape(-1))
            return [str(tensor.dtype), len(pool) - 1, list(tensor.shape)]

        def encode(value: Any) -> Any:
            kind = type(value)
            if kind in _PLAIN:
                return value
            if kind in _COLLECTIONS.values():
                return [kind.__name__, *map(encode, value)]
            if kind is dict:
                return ["dict", *(encode(part) for pair in value.items() for part in pair)]
            if kind is bytes:
                return ["bytes", value.hex()]
            if isinstance(value, Tensor):
                return ["tensor", *pooled(value)]
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                return ["array" if kind is np.ndarray else "scalar", *pooled(torch.from_numpy(np.array(value)))]
            if self._classes.get(kind.__name__) is not kind:
                hint = f", and the buffer's type does not name it as ReplayBuffer[{kind.__name__}] would"
                raise _unsaveable(f"{kind.__name__} is not plain data{hint if dataclasses.is_dataclass(kind) else ''}")
            if isinstance(value, enum.Enum):
                return ["object", kind.__name__, encode(value.value)]
            if isinstance(value, tuple):
                return ["object", kind.__name__, encode(tuple(value))]
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return ["object", kind.__name__, encode(fields | getattr(value, "__dict__", {}))]

        encoded = [encode(item) for item in items]
        joined = {name: (torch.cat(pool), torch.tensor([len(part) for part in pool])) for name, pool in pools.items()}
        return {"items": encoded, "pools": joined}

    def load(self, dumped: dict[str, Any], device: torch.device) -> list[Any]:
        pools = {name: joined.split(sizes.tolist()) for name, (joined, sizes) in dumped["pools"].items()}

        def decode(value: Any) -> Any:
            match value:
                case ["dict", *parts]:
                    return dict(zip(map(decode, parts[::2]), map(decode, parts[1::2]), strict=True))
                case ["bytes", text]:
                    return bytes.fromhex(text)
                case ["tensor" | "array" | "scalar" as kind, dtype, place, shape]:
                    tensor = pools[dtype][place].reshape(shape).to(device if kind == "tensor" else "cpu", copy=True)
                    return tensor if kind == "tensor" else tensor.numpy() if kind == "array" else tensor.numpy()[()]
                case ["object", name, contents]:
                    return self._rebuild(name, decode(contents))
                case [kind, *parts]:
                    return _COLLECTIONS[kind](map(decode, parts))
            return value

        return [decode(item) for item in dumped["items"]]

    def _rebuild(self, name: str, contents: Any) -> Any:
        if name not in self._classes:
            raise GraftError(f"The saved items hold a {name!r}. Load them into a ReplayBuffer whose type names it.")
        kind = self._classes[name]
        if not dataclasses.is_dataclass(kind):
            return kind(contents) if issubclass(kind, enum.Enum) else kind(*contents)
        if missing := [field.name for field in dataclasses.fields(kind) if field.name not in contents]:
            raise GraftError(f"The saved items' {name} has no field {missing[0]!r}.")
        # Not through `__init__`, since a `__post_init__` has had its effect on the saved fields already.
        made = object.__new__(self._classes[name])
        for field, value in contents.items():
            object.__setattr__(made, field, value)
        return made


def _unsaveable(reason: str) -> GraftError:
    return GraftError(
        f"The buffer's items cannot be saved: {reason}. Give the buffer `encode` and `decode` functions, "
        "to and from tensors and plain data, or set save_contents=false."
    )
