"""An objective is a loss with its optimiser. This file takes its gradient steps."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from graftrl import tree
from graftrl.batch import Batch, Rows, gathered
from graftrl.broadcasting import BroadcastCheck
from graftrl.descent import Descent, parameters_of
from graftrl.errors import GraftError, notify
from graftrl.loss import Loss
from graftrl.part import Context
from graftrl.tally import Tally


@dataclass(frozen=True)
class Objective:
    """`optimizer` descends `loss` at every `every`th update. `name` is put before its metrics' names."""

    loss: Callable[[Batch], Tensor | Loss]
    optimizer: Optimizer
    name: str = ""
    every: int = 1

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)


class Stepper:
    """Runs one objective, captured where it can be."""

    def __init__(
        self,
        objective: Objective,
        max_grad_norm: float | None,
        context: Context,
        enter: Callable[[], None],
    ) -> None:
        self.objective = objective
        self._descent = Descent(objective.optimizer, max_grad_norm, context.gradient_sums)
        self._enter = enter
        self._name = f"the {objective.name} update" if objective.name else "the update"
        self._captured = context.accelerator.capture(self._name, self._evaluate, enter, self._descent)
        self._held: Any = None
        self._tally = Tally()
        self._checked = False
        self.spread: Callable[[Sequence[Batch], Tensor | None], list[dict[str, Any]]] | None = None
        """Set by a cluster, to take the `gradient` of a batch's pieces in several processes."""

    def step(self, batch: Any) -> dict[str, Any]:
        # The first step is eager: it checks the loss's shapes, and gives the optimiser its state.
        if not self._descent.stepped or self.spread is not None:
            return self.step_in_pieces([gathered(batch)])
        return self._record(self._captured(self._hold(batch)))

    def step_in_pieces(self, pieces: Sequence[Batch]) -> dict[str, Any]:
        """One eager step on the gradients of all `pieces` of a batch, taken one at a time."""
        self._enter()
        self._descent.clear()
        whole = torch.stack([piece["weight"].sum() for piece in pieces]).sum() if len(pieces) > 1 else None
        results = self.spread(pieces, whole) if self.spread else [self.gradient(piece, whole) for piece in pieces]
        joins = {"priority": _joined, "row_loss": _joined, "stop": lambda parts: torch.stack(parts).any()}
        reduced = {
            name: tree.gather(joins.get(name, _added), [result[name] for result in results]) for name in results[0]
        }
        return self._record(self._descent.step(reduced))

    def gradient(self, piece: Batch, whole: Tensor | None) -> dict[str, Any]:
        """Add a piece's share to the parameters' gradients. Returns its reduced loss."""
        with torch.enable_grad(), contextlib.nullcontext() if self._checked else BroadcastCheck(piece):
            reduced = self._evaluate(piece, whole)
        self._checked = True
        if not reduced["loss"].requires_grad and any(p.requires_grad for p in self.objective.parameters):
            raise GraftError("The loss does not depend on any parameter. Call the module inside `loss`.")
        self._descent.backward(reduced["loss"])
        return reduced

    def _evaluate(self, batch: Any, whole: Tensor | None = None) -> dict[str, Any]:
        batch = gathered(batch)
        loss = self.objective.loss(batch)
        return (loss if isinstance(loss, Loss) else Loss(loss)).reduce(batch.get("weight"), whole)

    def _hold(self, batch: Any) -> Any:
        """The same `Rows` object as last time, refilled, so that a capture can run again unchecked."""
        if not isinstance(batch, Rows) or not self._captured.compiled:
            return batch
        drawn = {name: value for name, value in vars(batch).items() if name != "storage"}
        held = vars(self._held) if type(self._held) is type(batch) else {}
        if held.get("storage") is batch.storage and all(_alike(held.get(n), v) for n, v in drawn.items()):
            for name, value in drawn.items():
                if isinstance(value, Tensor):
                    held[name].copy_(value)
        else:
            self._held = copy.copy(batch)
            vars(self._held).update({n: v.clone() for n, v in drawn.items() if isinstance(v, Tensor)})
        return self._held

    def _record(self, outcome: dict[str, Any]) -> dict[str, Any]:
        self._tally.add(outcome["report"])
        return outcome

    def metrics(self) -> dict[str, float]:
        """Weighted means over the steps since the last call."""
        means, self._tally = self._tally.means(), Tally()
        if skipped := means.get("skipped_updates"):
            notify(f"{self._name} was skipped {skipped} times, because its gradient was NaN or infinite.")
        prefix = f"{self.objective.name}_" if self.objective.name else ""
        return {prefix + name: value for name, value in means.items()}

    def state_dict(self) -> dict[str, Any]:
        # The groups' rates and other settings come from the run's settings, which a resume may change.
        optimizer = self.objective.optimizer
        kind = type(optimizer).__name__
        return {"stepped": self._descent.stepped, "kind": kind, "optimizer": optimizer.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (kind := type(self.objective.optimizer).__name__) != state["kind"]:
            raise GraftError(f"The run was trained by {state['kind']}, not {kind}. Start a new one with init_from.")
        self._descent.stepped = state["stepped"]
        load_optimizer(self.objective.optimizer, state["optimizer"])


def load_optimizer(optimizer: Optimizer, state: dict[Any, Any]) -> None:
    """Load `optimizer.state_dict()["state"]`, and leave the groups' settings as they are."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
    optimizer.param_groups = groups  # Loading copies them, which would part the rates from their schedules.


def _added(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(0)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


def _alike(held: Any, drawn: Any) -> bool:
    if isinstance(drawn, Tensor):
        return isinstance(held, Tensor) and held.shape == drawn.shape and held.dtype == drawn.dtype
    return held is drawn
