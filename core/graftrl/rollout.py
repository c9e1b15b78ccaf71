"""From the arrays that a collector has gathered to the rollout that `prepare` sees."""

from typing import Any

import numpy as np
import torch

from graftrl import tree
from graftrl.batch import Batch
from graftrl.errors import GraftError
from graftrl.module import RLModule
from graftrl.part import Context


def finish_rollout(columns: dict[str, Any], module: RLModule, context: Context, discounted: Any) -> tuple[Batch, Any]:
    """Add `discount` and `weight` to `[T, N]` arrays, fill the padding, and let the module's normalisers learn.

    `discounted` is each of the N's running sum of rewards, 0 at first. It is returned for the next rollout.
    """
    valid = columns["valid"]
    if "weight" in columns and (columns["weight"][valid] < 0).any():
        raise GraftError("The env's info has a negative weight.")
    if (normalizer := module.reward_normalizer) is not None:
        # Rewards are divided by the deviation of their discounted running sum.
        sums = np.where(valid, columns["reward"], 0)
        decay = np.where(valid, context.gamma * ~(columns["terminated"] | columns["truncated"]), 1)
        for t in range(len(sums)):
            sums[t] += discounted
            discounted = sums[t] * decay[t]
        normalizer.record(torch.from_numpy(sums[valid]).to(module.device))
        normalizer.commit()
        # Not clipped, as observations are: a rare, large reward may be the whole task.
        columns["reward"] = columns["reward"] * normalizer.scale.item()
    columns["reward"] = columns["reward"].astype(np.float32)
    columns["discount"] = np.where(columns["terminated"], np.float32(0), np.float32(context.gamma))
    if 0 < np.count_nonzero(valid) < valid.size:
        padding, real = ~valid, np.unravel_index(valid.argmax(), valid.shape)
        for path, column in tree.items(columns):
            if path != ("valid",):
                column[padding] = column[real]
    columns["weight"] = columns["weight"] * valid if "weight" in columns else valid.astype(np.float32)
    rollout: Batch = tree.map(torch.from_numpy, columns)
    if context.device.type != "cpu":
        rollout = tree.map(lambda column: column.to(context.device), rollout)
    for path, normalizer in module.observations.normalizers:
        normalizer.record(tree.get(rollout["obs"], path)[rollout["valid"]])
    return rollout, discounted
