"""`ReplayBuffer`: replay of Python objects."""

import typing
from collections.abc import Iterable
from typing import Any, Self, TypeVar

import pydantic
from torch import Tensor

import graftrl
from graftrl_replay.codec import Codec
from graftrl_replay.ledger import Slots
from graftrl_replay.replay import Draw, Replay

T = TypeVar("T")


class ReplayBuffer(Replay[T]):
    """Holds items of any type, such as dataclasses, strings or whole episodes. They are not copied."""

    class Config(Replay.Config):
        collate: graftrl.Reference | None = None
        """A function from a list of items to a batch; none means the list."""
        encode: graftrl.Reference | None = None
        """A function from an item to tensors and plain data, for a type that cannot be saved as it is."""
        decode: graftrl.Reference | None = None
        """The inverse of `encode`."""

        @pydantic.model_validator(mode="after")
        def _both_ways(self) -> Self:
            if (self.encode is None) != (self.decode is None):
                raise ValueError("`encode` and `decode` go together")
            return self

    config: Config

    def setup(self) -> None:
        super().setup()
        self._items: dict[int, T] = {}
        if self.in_run and self.config.save_contents:
            self._codec()  # Refuses a type that cannot be saved.

    def add(self, item: T, *, version: int = 0) -> None:
        if self.in_run and self.config.save_contents and not self.ledger.added:
            self._dump([item])  # Better to fail now than at the first checkpoint.
        self._items[self.claim(1, version).item()] = item

    def items(self, draw: Draw | None = None) -> list[T]:
        """The items of a draw, or all items from oldest to newest."""
        slots = self.ledger.oldest(len(self)) if draw is None else draw.slots
        return [self._items[slot] for slot in slots.tolist()]

    def read(self, draw: Draw) -> Any:
        return (self.config.collate or list)(self.items(draw))

    def for_learner(self, draw: Draw) -> Any:
        batch = self.read(draw)
        if draw.weight is None:
            return batch
        weight = batch.get("weight") if isinstance(batch, dict) else None
        if not isinstance(weight, Tensor) or weight.shape[-1:] != draw.weight.shape:
            raise graftrl.GraftError("To take the sampler's weights, `collate` must give a `weight` of [B] or [T, B].")
        return batch | {"weight": weight * weight.new_tensor(draw.weight)}

    def release(self, slots: Slots) -> None:
        for slot in slots.tolist():
            del self._items[slot]

    def dump_contents(self) -> Any:
        return self._dump(self.items())

    def load_contents(self, contents: Any) -> None:
        items = self._codec().load(contents, self.context.device)
        items = items if self.config.decode is None else [self.config.decode(item) for item in items]
        self._items = dict(zip(self.ledger.oldest(len(self)).tolist(), items, strict=True))

    def _dump(self, items: Iterable[T]) -> Any:
        return self._codec().dump(items if self.config.encode is None else map(self.config.encode, items))

    def _codec(self) -> Codec:
        """For the type in `ReplayBuffer[Item]()`, or in `class Mine(ReplayBuffer[Item])`."""
        bases = [base for kind in type(self).__mro__ for base in vars(kind).get("__orig_bases__", ())]
        named = [item for alias in (getattr(self, "__orig_class__", None), *bases) for item in typing.get_args(alias)]
        declared = next((item for item in named if not isinstance(item, TypeVar)), Any)
        return Codec(declared if self.config.encode is None else Any)
