"""The acting step of a collector: arrays in, arrays out, captured where that pays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import Batch
from graftrl.capture.accelerator import Accelerator
from graftrl.module import RLModule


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
        self._captured = (accelerator or Accelerator()).capture(name, self._act, self._enter)
        self._inputs: dict[int, tuple[Any, Batch]] = {}

    def __call__(self, inputs: dict[str, Any], rows: int) -> dict[str, Any]:
        # The tensors stay the same from step to step, which lets a capture run again unchecked.
        if rows not in self._inputs:
            tensors = tree.map(torch.tensor, inputs)
            self._inputs[rows] = tree.map(Tensor.numpy, tensors), tensors
        arrays, tensors = self._inputs[rows]
        tree.map(np.copyto, arrays, inputs)
        columns: dict[str, Any] = tree.map(_to_array, self._captured(tensors))
        return columns

    def initial_state(self, rows: int) -> Any:
        state = self.module.initial_state()
        return (
            None if state is None else tree.map(lambda part: np.stack([_to_array(part.detach().cpu())] * rows), state)
        )

    def _enter(self) -> None:
        if self.module.training:
            self.module.eval()

    def _act(self, batch: Batch) -> Batch:
        away = self.module.device.type != "cpu"
        batch = tree.map(lambda column: column.to(self.module.device), batch) if away else dict(batch)
        columns = self.module.act(batch, self._deterministic)
        columns["env_action"] = self.module.actions.to_env(columns["action"])
        return tree.map(lambda column: column.cpu(), columns) if away else columns


def _to_array(tensor: Tensor) -> np.ndarray:
    # Copied, since an output may be a view of an input or a parameter, and a tensor is costly to keep.
    return (tensor.detach() if tensor.requires_grad else tensor).numpy().copy()
