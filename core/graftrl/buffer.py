"""`Buffer`, which decides what is trained on next, and the on-policy one."""

import abc
import math
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import Batch, Rows, bucket, to_rows
from graftrl.config import Count
from graftrl.errors import GraftError
from graftrl.learner import Update
from graftrl.module import RLModule
from graftrl.part import Context, Part

T = TypeVar("T")


class Buffer(Part, abc.ABC, Generic[T]):
    """Stores items of type `T`. In an algorithm's loop they are `[T, N]` rollouts. Draw with `self.rng`."""

    def __init__(self, context: Context | None = None, /, **settings: Any) -> None:
        self.context = context or Context()
        self.configure(settings, self.context.device)
        self.rng = np.random.default_rng(self.context.seed("sampling"))
        self.setup()

    def setup(self) -> None:
        """Make the storage."""

    def attach(self, module: RLModule) -> None:
        """Meet the module whose experience this will hold, once, as the run is made."""

    @abc.abstractmethod
    def add(self, item: T, *, version: int = 0) -> None:
        """Store an item that the policy of this `version` produced."""

    @abc.abstractmethod
    def batches(self, *, version: int = 0) -> Iterator[Any]:
        """What to train on now: a batch, or `Rows`, for each update."""

    def feedback(self, batch: Any, update: Update) -> None:
        """Hear how the update on a batch went."""

    def cut(self) -> None:
        """The episodes in progress were cut short: the next rollout does not continue the last."""

    def revisit(self) -> None:
        """`batches` is about to be called again with nothing added, and should give as many as it last did."""

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors, arrays and plain data. A buffer that keeps items across iterations adds them."""
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]


class RolloutBuffer(Buffer[Batch]):
    """Holds the latest rollout, and yields its valid rows in shuffled batches, or sequences if recurrent."""

    class Config(Buffer.Config):
        batch_size: Count | None = None
        """Rows for each gradient step; none means the whole rollout."""
        epochs: Count = 1
        """Passes over each rollout."""
        sequence_length: Count = 16
        """Steps through which a recurrent module's gradient flows."""

    config: Config

    def setup(self) -> None:
        self._storage: Batch = {}
        self._units = np.zeros((1, 0), np.int64)
        self._stopped = False

    def attach(self, module: RLModule) -> None:
        default = self.Config.model_fields["sequence_length"].default
        if self.config.sequence_length != default and module.initial_state() is None:
            raise GraftError("The setting 'buffer.sequence_length' would have no effect: the module has no memory.")

    def add(self, item: Batch, *, version: int = 0) -> None:
        valid = item["valid"].cpu().numpy()
        places = np.where(valid, np.arange(valid.size).reshape(valid.shape), -1)
        length = self.config.sequence_length if "state" in item else 1
        places = np.concatenate([places, np.full((-len(places) % length, places.shape[1]), -1)])
        # Each column is one row or one sequence, as places in the storage, with -1 for padding.
        units = places.reshape(-1, length, places.shape[1]).swapaxes(0, 1).reshape(length, -1)
        self._units = units[:, (units >= 0).any(0)]
        self._store(to_rows(item), valid.size)

    def _store(self, rows: Batch, count: int) -> None:
        """Keep the storage's size steady as rollouts vary, since a capture holds for one size."""
        size = len(self._storage["valid"]) if self._storage else count
        while size < count:
            size *= 4

        def stretch(column: Tensor) -> Tensor:
            spare = column.new_zeros(size - count, *column.shape[1:])
            return torch.cat([column, spare]) if size > count else column.contiguous()

        self._storage = tree.map(stretch, rows)

    def batches(self, *, version: int = 0) -> Iterator[Batch | Rows]:
        length, count = self._units.shape
        self._stopped = False
        whole = self.config.batch_size is None
        width = min(bucket(count), max((self.config.batch_size or count * 2 * length) // length, 1))
        for _ in range(self.config.epochs if count else 0):
            order = np.arange(count) if whole else self.rng.permutation(count)
            for index, scale in self._deal(order, width):
                rows = Rows(self._storage, index, scale)
                yield rows.gather() if whole else rows
                if self._stopped:
                    return

    def _deal(self, order: np.ndarray, width: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Deal units into batches like cards, so that padding is spread and no batch is nearly empty."""
        batches = math.ceil(len(order) / width)
        places = self._units[:, np.resize(order, batches * width)]
        scale = (places >= 0) & (np.arange(batches * width) < len(order))
        places = np.where(places >= 0, places, places.max(0))  # Padding repeats a real row.

        def deal(array: np.ndarray) -> tuple[Tensor, ...]:
            dealt = array.reshape(-1, width, batches).transpose(2, 0, 1)
            dealt = dealt if "state" in self._storage else dealt[:, 0]
            return torch.from_numpy(dealt.copy()).to(self.context.device).unbind()

        scales = [None] * batches if scale.all() else deal(scale.astype(np.float32))
        return zip(deal(places), scales, strict=True)

    def feedback(self, batch: Any, update: Update) -> None:
        self._stopped = update.stop
