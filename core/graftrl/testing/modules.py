"""The checks of an `RLModule`."""

import copy
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.actor import Actor
from graftrl.batch import Batch, to_rows
from graftrl.module import RLModule
from graftrl.settings import Settings
from graftrl.spaces import MASK
from graftrl.testing.subject import context, new_module, play, through_checkpoint
from graftrl.testing.verdict import difference, require


def shapes(settings: Settings) -> None:
    module, rollout = play(settings)
    for count in (1, 7):
        outputs = _outputs(module, _first(to_rows(rollout), count))
        for name in outputs.keys() & {"value", "log_prob"}:
            require(
                outputs[name].shape == (count,),
                f"for {count} rows, {name} has shape {list(outputs[name].shape)}, not [{count}]. "
                "Drop a last dimension of 1 with .squeeze(-1), and never use a bare .squeeze().",
            )
            require(outputs[name].isfinite().all(), f"{name} is NaN or infinite.")


def inputs(settings: Settings) -> None:
    module, rollout = play(settings)
    rows = to_rows(rollout)
    before = copy.deepcopy(rows)
    _outputs(module, rows)
    changed = difference(before, rows)
    require(not changed, f"forward changes {changed!r} in its batch, which others read too. Work on a new tensor.")


def rows(settings: Settings) -> None:
    module, rollout = play(settings)
    every, few = _outputs(module, to_rows(rollout)), _outputs(module, _first(to_rows(rollout), 3))
    by_row = {name: every[name][:3] for name in every if every[name].shape[:1] == (rollout["valid"].numel(),)}
    mixed = difference(by_row, {name: few[name] for name in by_row}, 1e-4)
    require(
        not mixed,
        f"in eval mode, a row's {mixed} depends on the other rows or on chance. Look for a softmax or a mean over "
        "dimension 0, and for dropout that ignores `self.training`.",
    )
    recurrent = "state" in rollout
    scored = _outputs(module, rollout if recurrent else to_rows(rollout))["log_prob"]
    require(
        not difference(rollout["log_prob"].flatten(), scored.flatten(), 1e-3),
        "training sees other log-probabilities than acting did. "
        + ("Run the memory through `self.unroll`." if recurrent else "`act` must draw from the `dist` of `forward`."),
    )


def masks(settings: Settings) -> None:
    module, rollout = play(settings)  # A collector refuses an action that its mask forbids.
    rows = tree.map(Tensor.numpy, to_rows(rollout))
    Actor(module, deterministic=True)({n: rows[n] for n in ("obs", MASK, "state") if n in rows}, len(rows[MASK]))


def seeding(settings: Settings) -> None:
    (first, played), (second, replayed) = play(settings), play(settings)
    differs = difference(first.state_dict(), second.state_dict()) or difference(played, replayed)
    require(not differs, f"one seed gives two values of {differs}. Draw from torch, not from NumPy or `random`.")


def saving(settings: Settings) -> None:
    module, rollout = play(settings)
    loaded = new_module(settings, module.spaces, seed=1)
    loaded.load_state_dict(through_checkpoint(module.state_dict()))
    differs = difference(_outputs(module, to_rows(rollout)), _outputs(loaded, to_rows(rollout)))
    require(
        not differs,
        f"after saving and loading, its {differs} is different, so something is missing from its state_dict. "
        "Keep layers in an nn.ModuleList rather than a list, and tensors in an nn.Parameter or nn.Buffer.",
    )


def _first(batch: Batch, count: int) -> Batch:
    first: Batch = tree.map(lambda column: column[:count], batch)
    return first


def _outputs(module: RLModule, batch: Batch) -> dict[str, Any]:
    """The outputs that are tensors, and what the dist says of the batch's actions."""
    with torch.no_grad(), context(0).stream("forward"):
        outputs = dict(module.eval()(batch))
        found = {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
        return found | {"log_prob": outputs["dist"].log_prob(batch["action"])}


CHECKS: tuple[Any, ...] = masks, shapes, inputs, rows, seeding, saving
