"""From a reduced loss to new weights: backward, clipping, and a step that is skipped if it would do harm."""

import collections
import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from graftrl import tree
from graftrl.capture.accelerator import Uncapturable

LEAST_TRACED_RATE = 1e-20
"""Adam's traceable form divides by the rate. One this small moves nothing, as 0 would."""


class Descent:
    """The end of an update, run by an optimiser eagerly or, as a capture's `Tail`, on stand-in tensors."""

    def __init__(self, optimizer: Optimizer, max_grad_norm: float | None, sums: dict[Tensor, Tensor]) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.sums = {parameter: sums[parameter] for parameter in parameters_of(optimizer) if parameter in sums}
        """Where the gradients of shared parameters are added. Those are not stepped here."""
        self.stepped = False

    def __call__(self, reduced: dict[str, Any]) -> dict[str, Any]:
        self.clear()
        self.backward(reduced["loss"])
        return self.step(reduced)

    def clear(self) -> None:
        for parameter in parameters_of(self.optimizer):
            parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        # Naming the inputs spares the gradients of what this optimiser does not train.
        trained = [parameter for parameter in parameters_of(self.optimizer) if parameter.requires_grad]
        if trained and loss.requires_grad:
            torch.autograd.backward(loss, inputs=trained)

    def step(self, reduced: dict[str, Any]) -> dict[str, Any]:
        safe, outcome = self._clip(reduced)
        if safe:
            for parameter, total in self.sums.items():
                if parameter.grad is not None:
                    total.add_(parameter.grad)
                    parameter.grad = None
            self.optimizer.step()
            self.stepped = True
        return outcome

    def _clip(self, reduced: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """Clip the gradients. Returns whether to step, and what the update reports."""
        gradients = [grad for parameter in parameters_of(self.optimizer) if (grad := parameter.grad) is not None]
        with torch.no_grad():
            norms = torch._foreach_norm(gradients) if gradients else [reduced["loss"].new_zeros(())]
            norm = torch.linalg.vector_norm(torch.stack(norms))
            if gradients and self.max_grad_norm is not None:
                torch._foreach_div_(gradients, (norm / self.max_grad_norm).clamp(min=1))
            safe = norm.lt(torch.inf).logical_and(reduced["weight"])
            if "stop" in reduced:
                safe = safe & ~reduced["stop"]
            report = torch.cat([*reduced["metrics"].values(), norm.view(1)])
        outcome = {name: reduced[name] for name in ("priority", "row_loss", "stop") if name in reduced}
        return safe, outcome | {"report": {tuple(reduced["metrics"]): report}}

    def tensors(self) -> Any:
        state = self.optimizer.state
        return tuple(
            {
                "settings": {name: value for name, value in group.items() if isinstance(value, Tensor)},
                "params": tuple(group["params"]),
                "state": tuple(state.get(parameter, {}) for parameter in group["params"]),
                "sums": tuple(self.sums.get(parameter, ()) for parameter in group["params"]),
            }
            for group in self.optimizer.param_groups
        )

    def constants(self) -> str:
        optimizer = self.optimizer
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if hooked or not type(optimizer).__module__.startswith("torch.optim."):
            raise Uncapturable(f"{type(optimizer).__name__} is not a plain torch.optim optimiser")
        if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters_of(optimizer)):
            raise Uncapturable("a parameter has a gradient hook")
        groups = [
            {name: value for name, value in group.items() if name != "params" and not isinstance(value, Tensor)}
            for group in optimizer.param_groups
        ]
        return repr((groups, self.max_grad_norm))

    def trace(self, reduced: dict[str, Any], tensors: Any) -> dict[str, Any]:
        twin = copy.copy(self)
        optimizer = twin.optimizer = copy.copy(self.optimizer)
        optimizer.param_groups = [
            group | given["settings"] | {"params": given["params"], **_TRACEABLE}
            for group, given in zip(self.optimizer.param_groups, tensors, strict=True)
        ]
        twin.clear()
        twin.backward(reduced["loss"])
        safe, outcome = twin._clip(reduced)

        # A graph cannot branch, so the step is taken on copies, which are kept only if it was safe.
        optimizer.state = collections.defaultdict(dict)
        old, new = [], []
        with torch.no_grad():
            for group, given in zip(optimizer.param_groups, tensors, strict=True):
                if isinstance(group["lr"], Tensor):
                    group["lr"] = group["lr"].clamp(min=LEAST_TRACED_RATE)
                group["params"] = []
                for parameter, state, total in zip(given["params"], given["state"], given["sums"], strict=True):
                    if parameter.grad is not None and isinstance(total, Tensor):
                        total.add_(torch.where(safe, parameter.grad, 0))
                    elif parameter.grad is not None:
                        old.append((parameter, state))
                        new.append(tree.map(lambda tensor: tensor.detach().clone(), old[-1]))
                        stand_in, optimizer.state[stand_in] = new[-1]
                        stand_in.grad = parameter.grad
                        group["params"].append(stand_in)
            optimizer.step()
            for before, after in zip(old, new, strict=True):
                if before[1].keys() != after[1].keys():
                    raise Uncapturable("the loss has begun to reach parameters that it did not before")
                tree.map(lambda kept, stepped: kept.copy_(torch.where(safe, stepped, kept)), before, after)
        return outcome


_TRACEABLE = {"differentiable": True, "foreach": False, "fused": False}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
