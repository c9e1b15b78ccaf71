"""The acting step of a collector: arrays in, arrays out, captured where that pays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import Batch
from graftrl.capture.accelerator import Accelerator
from graftrl.errors import GraftError
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.spaces import MASK, MaskLayout


class Actor:
    """Runs `module.act` on arrays (`obs`, and any `action_mask` and `state`), and adds `env_action`."""

    def __init__(
        self,
        module: RLModule,
        accelerator: Accelerator | None = None,
        deterministic: bool = False,
        name: str = "acting",
    ) -> None:
        self.module = module
        self._deterministic = deterministic
        self._captured = (accelerator or Accelerator()).capture(name, self._act_into, self._enter)
        self._masked: dict[int | tuple[int, ...], list[tuple[tree.Path, MaskLayout]]] = {}
        self._slots: dict[int | tuple[int, ...], tuple[Any, Any, Any]] = {}

    def __call__(self, inputs: dict[str, Any], rows: int | tuple[int, ...]) -> dict[str, Any]:
        """`rows` is their number or, for a `MultiRLModule`, the number that each member in `inputs` has."""
        # Inputs and outputs pass through tensors that stay the same, so a capture runs again unchecked.
        if rows not in self._slots:
            self._make_slots(inputs, rows)
        (given, found), host, placed = self._slots[rows]
        tree.map(_write, given, inputs)
        if placed is host:
            self._captured(host)
        else:  # A CUDA graph cannot hold the transfers.
            tree.map(Tensor.copy_, placed[0], host[0])
            self._captured(placed)
            tree.map(Tensor.copy_, host[1], placed[1])
        columns: dict[str, Any] = tree.map(np.ndarray.copy, found)
        for path, layout in self._masked[rows]:
            layout.check_obeyed(tree.get(inputs, path)[MASK], tree.get(columns, path)["action"])
        return columns

    def _make_slots(self, inputs: dict[str, Any], rows: int | tuple[int, ...]) -> None:
        given = tree.map(lambda array: torch.tensor(array, device=self.module.device), inputs)
        self._enter()
        with torch.no_grad(), Context(device=self.module.device).stream("trial"):
            found = tree.map(lambda column: column.new_empty(column.shape), self._act(given))
        for columns, count in [(found, rows)] if isinstance(rows, int) else zip(found.values(), rows, strict=True):
            _check_shapes(columns, count)
        spaces = self.module.spaces
        members = {(): spaces} if isinstance(rows, int) else {(name,): spaces.members[name] for name in inputs}
        self._masked[rows] = [
            (at, MaskLayout(own.action)) for at, own in members.items() if MASK in tree.get(inputs, at)
        ]
        placed = given, found
        host = placed if self.module.device.type == "cpu" else tree.map(Tensor.cpu, placed)
        self._slots[rows] = tree.map(Tensor.numpy, host), host, placed

    def initial_state(self, rows: int) -> Any:
        state = self.module.initial_state()
        if state is None:
            return None
        if not all(isinstance(part, Tensor) and not part.requires_grad for part in tree.leaves(state)):
            raise GraftError("`initial_state` must give a tensor, or a dict or tuple of them, that is not trained.")
        return tree.map(lambda part: np.stack([part.cpu().numpy()] * rows), state)

    def _enter(self) -> None:
        if self.module.training:
            self.module.eval()

    def _act(self, given: Batch) -> Batch:
        return self.module.with_env_action(self.module.act(dict(given), self._deterministic))

    def _act_into(self, slots: tuple[Batch, Batch]) -> tuple[()]:
        tree.map(lambda slot, column: slot.copy_(column), slots[1], self._act(slots[0]))
        return ()


def _check_shapes(columns: Batch, rows: int) -> None:
    for path, column in tree.items(columns):
        if column.shape[:1] != (rows,):
            raise GraftError(f"Acting on {rows} rows gave a {path[0]!r} of shape {list(column.shape)}.")
    if columns.get("log_prob", torch.empty(rows)).dim() != 1:
        raise GraftError("The dist's log_prob must be one number a row. Wrap torch's own in `Independent`.")


def _write(slot: np.ndarray, values: np.ndarray) -> None:
    slot[...] = values
