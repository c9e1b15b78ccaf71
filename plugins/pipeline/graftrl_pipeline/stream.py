"""A storage that reads batches in order from the user's own source, and memory from one batch to the next."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

import graftrl
from graftrl import Batch, GraftError, tree

PASS = "stream_pass"
"""The column that tells one pass of a stream from any other pass, of any stream."""
_END = object()


def _source(written: Any) -> Any:
    source = graftrl.references.resolve(written) if isinstance(written, str) else written
    if isinstance(source, Iterator):
        raise ValueError("an iterator cannot start again, so give the function that makes it")
    if isinstance(source, Mapping) or not (callable(source) or isinstance(source, Iterable)):
        raise ValueError("expected a list of batches, a DataLoader, or a function that yields batches")
    return source


class Stream(graftrl.Buffer[Batch]):
    """Yields the batches of a source in order, and starts it again when it runs out."""

    class Config(graftrl.Buffer.Config):
        source: Annotated[Any, BeforeValidator(_source)]
        """A list of batches, a DataLoader, or a function that yields batches. A batch is a dict of columns."""
        gradient_steps: graftrl.Count = 16
        """Batches for each turn of the loop."""

    config: Config

    def setup(self) -> None:
        self._first_pass = self.context.seed("passes") << 30  # So that no two streams' passes are alike.
        self._start(0)

    def _start(self, passes: int) -> None:
        self._passes, self._position = passes, 0
        self._last: Batch = {}
        self._random = self.context.stream(f"pass {passes}")  # So that a DataLoader shuffles alike on resuming.
        self._items: Iterator[Any] | None = None

    def _read(self) -> bool:
        """Move on to the next batch of this pass, if there is one."""
        with self._random:
            if self._items is None:
                source = self.config.source
                self._items = iter(source() if callable(source) else source)
            item = next(self._items, _END)
        if item is not _END:
            self._position += 1
            self._last = _as_batch(item, f"Batch {self._position} of the stream")
        return item is not _END

    def add(self, item: Batch, *, version: int = 0) -> None:
        """A stream keeps nothing."""

    def batches(self, *, version: int = 0) -> Iterator[Batch]:
        for _ in range(self.config.gradient_steps):
            while not self._read():
                if not self._position:
                    raise GraftError(f"The stream is empty{' when it starts again' if self._passes else ''}.")
                self._start(self._passes + 1)
            batch = self._last | {PASS: torch.full(self._last["weight"].shape, self._first_pass + self._passes)}
            yield tree.map(lambda column: column.to(self.context.device), batch)

    def metrics(self) -> dict[str, float]:
        return {"passes": self._passes}

    def _checksum(self) -> int:
        columns = [column.detach().cpu().contiguous().view(-1).view(torch.uint8) for column in tree.leaves(self._last)]
        return zlib.crc32(b"".join(column.numpy().tobytes() for column in columns))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"passes": self._passes, "position": self._position, "last": self._checksum()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._start(state["passes"])
        while self._position < state["position"] and self._read():
            pass
        if self._checksum() != state["last"]:
            graftrl.notify("the stream does not repeat the batches that it gave before, so the run will differ.")


def _as_batch(item: Any, where: str) -> Batch:
    """Tensors as a rollout holds them, with a `weight` and a `valid` column if they are missing."""
    if not isinstance(item, Mapping) or not item:
        raise GraftError(f"{where} must be a dict of columns, such as obs and action, and is {item!r:.60}.")

    def tensor(column: Any) -> Tensor:
        try:
            made = column if isinstance(column, Tensor) else torch.from_numpy(np.array(column))
        except (TypeError, ValueError):
            raise GraftError(f"{where} has a column that is not an array of numbers: {column!r:.60}") from None
        if made.dtype in (torch.int8, torch.int16, torch.int32):
            return made.long()
        return made.float() if made.dtype == torch.float64 else made

    batch: Batch = tree.map(tensor, dict(item))
    rows = batch.get("weight", batch.get("valid"))
    shape = tree.leaves(batch)[0].shape[:1] if rows is None else rows.shape
    for path, column in tree.items(batch):
        if not shape or 0 in shape or column.shape[: len(shape)] != shape:
            raise GraftError(f"{where} needs the same rows, at least one, in each column; {path[0]!r} differs.")
        if column.is_floating_point() and not column.isfinite().all():
            raise GraftError(f"{where} holds NaN or infinity in {path[0]!r}.")
    valid = batch["valid"].bool() if "valid" in batch else torch.ones(shape, dtype=torch.bool)
    weight = batch["weight"].float() * valid.to(batch["weight"].device) if "weight" in batch else valid.float()
    if (weight < 0).any():
        raise GraftError(f"{where} has a negative weight.")
    return batch | {"weight": weight, "valid": valid}


class Memory(nn.Module):
    """A tensor that a loss carries, detached, from one batch of a stream to the next.

    Make it an attribute of the `Learner`. It is saved, and is `initial` again whenever the stream restarts.
    """

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.initial = nn.Buffer(initial.detach().clone(), persistent=False)
        self.value = nn.Buffer(initial.detach().clone())
        self.written_in = nn.Buffer(torch.tensor(-1))

    def read(self, batch: Batch) -> Tensor:
        return torch.where(batch[PASS].max() == self.written_in, self.value, self.initial)

    def write(self, batch: Batch, value: Tensor) -> None:
        self.value.copy_(value.detach())
        self.written_in.copy_(batch[PASS].max())
