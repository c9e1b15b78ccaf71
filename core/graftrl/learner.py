"""`Learner`: an algorithm's mathematics."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from graftrl import tree
from graftrl.batch import Batch, gathered
from graftrl.config import Count, Rate
from graftrl.errors import GraftError
from graftrl.loss import Loss
from graftrl.module import RLModule
from graftrl.objective import Objective, Stepper
from graftrl.part import Context, Part
from graftrl.target import Target


class Update(NamedTuple):
    """What an update tells the buffer and the loop."""

    priority: Any = None
    stop: bool = False


class Learner(nn.Module, Part):
    """Write `loss`, and `prepare` if it needs more columns. Layers made in `setup` are trained and saved."""

    class Config(Part.Config):
        lr: Rate = 3e-4
        """The learning rate."""
        max_grad_norm: Annotated[float, Field(gt=0)] | None = None
        """Gradients are scaled down to this norm."""
        micro_batch_size: Count | None = None
        """Rows to compute at a time, to save memory. The step is still that of the whole batch."""

    config: Config

    def __init__(self, module: RLModule, context: Context | None = None, /, **settings: Any) -> None:
        super().__init__()
        self.context = context or Context()
        self.configure(settings, self.context.device)
        self.module = module
        self.gamma = self.context.gamma
        self._updates = 0
        self.setup()
        if "optimizer" in vars(self):
            raise GraftError("`optimizer` is a method: override it, and return your optimiser for its `parameters`.")
        self.to(self.context.device)
        self._learners = [layer for layer in self.modules() if isinstance(layer, Learner)]
        self._targets = [layer for layer in self.modules() if isinstance(layer, Target)]
        self.steppers = [
            Stepper(objective, self.config.max_grad_norm, self.context, self._enter_training)
            for objective in self.objectives()
        ]

        self._check_rates()

    def _check_rates(self) -> None:
        """A rate computed from a schedule, as `3 * self.config.lr`, would stay at its first value."""
        parts = [layer for layer in self.modules() if isinstance(layer, Part)]
        if any(name.endswith("lr") for part in parts for name in part.scheduled()):
            live = {id(value) for part in parts for _, value in part.config}
            rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
            if any(isinstance(rate, Tensor) and id(rate) not in live for rate in rates):
                raise GraftError(
                    "A parameter group's rate is computed from a schedule, so it would not follow it. "
                    "Declare a `graftrl.Rate` setting for that group, and pass the setting itself."
                )

    @property
    def updates(self) -> int:
        """Updates so far. A loss that reads this runs eagerly; one that reads a schedule need not."""
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("it reads `updates`, which changes at every step")
        return self._updates

    @property
    def has_updated(self) -> bool:
        """Whether it, or a learner that is a layer of it, has made an update."""
        return any(layer.updates for layer in self.modules() if isinstance(layer, Learner))

    @property
    def steady(self) -> bool:
        """Whether `update` is known to change nothing but tensors, so that captures need no check between calls."""
        return type(self).update is Learner.update

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimiser of each objective."""
        return [stepper.objective.optimizer for stepper in self.steppers]

    def setup(self) -> None:
        """Make what the learner has beside the module: `Target` networks, parameters, layers."""

    def prepare(self, rollout: Batch) -> Batch:
        """Add columns to a `[T, N]` rollout. Runs once a rollout, in eval mode and without gradients."""
        return rollout

    def loss(self, batch: Batch) -> Tensor | Loss:
        """One value for each row, in the shape of `batch["weight"]`; or a `Loss` of such values."""
        raise GraftError(f"{type(self).__name__} needs a `loss` method.")

    def optimizer(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        """The optimiser for `parameters`. A rate taken from `self.config` follows its schedule."""
        return torch.optim.Adam(parameters, lr=self.config.lr, fused=True)

    def objectives(self) -> Sequence[Objective]:
        """The losses to descend at each update, in order, each with its own optimiser."""
        return [Objective(self.loss, self.optimizer(self.parameters()))]

    def after_step(self, batch: Any) -> None:
        """Runs eagerly after each update, without gradients."""

    def split(self, batch: Any) -> Sequence[Batch] | None:
        """The micro-batches of a batch, or None to take it whole."""
        if self.config.micro_batch_size is None:
            return None
        batch = gathered(batch)
        *time, width = batch["weight"].shape
        size = max(self.config.micro_batch_size // (time[0] if time else 1), 1)
        return [
            tree.map(lambda column, start=start: column.narrow(len(time), start, min(size, width - start)), batch)
            for start in range(0, width, size)
        ]

    def update(self, batch: Any) -> Update:
        """Take a gradient step on each objective that is due, then move the target networks."""
        updates = self._updates + 1
        for learner in self._learners:  # One that is a layer of this one counts this one's updates.
            learner.__dict__["_updates"] = updates  # Module.__setattr__ is slow for a hot path.
        pieces = self.split(batch)
        priority = None
        for stepper in self.steppers:
            if updates % stepper.objective.every == 0:
                outcome = stepper.step(batch) if pieces is None else stepper.step_in_pieces(pieces)
                priority = outcome.get("priority", outcome.get("row_loss") if priority is None else priority)
                if outcome.get("stop", False):
                    return Update(priority, stop=True)
        for target in self._targets:
            if updates % target.every == 0:
                target.sync()
        if type(self).after_step is not Learner.after_step:
            with torch.no_grad():
                self.after_step(batch)
            self.context.accelerator.doubt()
        return Update(priority)

    def reset_targets(self) -> None:
        """Make each `Target` equal to its source, whose weights have been set since it was copied."""
        for layer in self.modules():
            if isinstance(layer, Target):
                layer.reset()

    def metrics(self) -> dict[str, float]:
        """Weighted means of the losses and their metrics since the last call."""
        return {name: value for stepper in self.steppers for name, value in stepper.metrics().items()}

    def _enter_training(self) -> None:
        if not (self.training and self.module.training):
            self.train()

    def get_extra_state(self) -> dict[str, Any]:
        return {"updates": self.updates, "objectives": [stepper.state_dict() for stepper in self.steppers]}

    def set_extra_state(self, state: Any) -> None:
        self._updates = state["updates"]
        for stepper, saved in zip(self.steppers, state["objectives"], strict=True):
            stepper.load_state_dict(saved)
