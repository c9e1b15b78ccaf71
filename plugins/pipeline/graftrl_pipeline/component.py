"""A component: a learner, and its way of drawing from a storage."""

from collections.abc import Iterable, Iterator
from typing import Any

import graftrl
from graftrl import Batch
from graftrl_pipeline.plan import ComponentPlan
from graftrl_pipeline.shelf import Shelf
from graftrl_pipeline.stream import Stream
from graftrl_pipeline.summed import Summed


class Component(graftrl.Buffer[Any]):
    """To the loop it is a buffer: the storage, with this component's batch size and epochs."""

    def __init__(self, plan: ComponentPlan, shelf: Shelf, context: graftrl.Context, offline: bool) -> None:
        super().__init__(context)
        self.plan, self._offline = plan, offline
        self.buffer = shelf.storage(plan.storage).buffer
        self.rows = 0
        """Rows drawn so far, if the stage has no env."""
        self.members: dict[str, graftrl.Learner] = {}
        for name, loss in plan.losses.items():
            self.members[name] = loss.learner.build("learner", shelf.module, context)
            shelf.share_layers(name, self.members[name])
            self.members[name].reset_targets()
        weights = {name: loss.weight for name, loss in plan.losses.items()}
        self.learner = Summed.of(self.members, weights) if plan.summed else next(iter(self.members.values()))
        self._phases = list(_phases(plan))

    def add(self, item: Any, *, version: int = 0) -> None:
        self.buffer.add(item, version=version)

    def batches(self, *, version: int = 0) -> Iterator[Any]:
        buffer, config = self.buffer, self.buffer.config
        try:
            for drawing, losses in self._phases:
                buffer.config = config.model_copy(update=drawing)
                if isinstance(self.learner, Summed) and self.learner.taking_part != losses:
                    self.learner.taking_part = losses
                    self.context.accelerator.doubt()
                batches = buffer.batches(version=version)
                yield from map(self._seen, batches) if self._offline else batches
        finally:
            buffer.config = config

    def _seen(self, batch: Any) -> Any:
        """Without an env, batches are what is counted, and what the normalisers learn from."""
        self.rows += _count_rows(batch)
        if isinstance(self.buffer, Stream) and "obs" in batch:
            for path, normalizer in self.learner.module.observations.normalizers:
                normalizer.record(graftrl.tree.get(batch["obs"], path)[batch["valid"]])
                normalizer.commit()
        return batch

    def feedback(self, batch: Any, update: graftrl.Update) -> None:
        self.buffer.feedback(batch, update)


def share_moments(components: Iterable[Component]) -> None:
    """Give like optimisers one state. Apart, Adam would scale each component's weight away."""
    states: dict[Any, dict[str, Any]] = {}
    sharing = [c.learner.optimizers for c in components if not c.plan.own_optimizer]
    sharing = [optimizers for optimizers in sharing if len(optimizers) == 1]
    for (optimizer,) in sharing if len(sharing) > 1 else ():
        kind = type(optimizer), *(flag for flag in optimizer.defaults.values() if isinstance(flag, bool))
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            key = kind, parameter.data_ptr(), parameter.shape
            optimizer.state[parameter] = states.setdefault(key, optimizer.state[parameter])


def _phases(plan: ComponentPlan) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
    """The settings to draw with and the losses that take part, for each stretch of epochs."""
    if all(loss.epochs is None for loss in plan.losses.values()):
        yield plan.drawing, tuple(plan.losses)
        return
    ends = {name: loss.epochs or plan.drawing["epochs"] for name, loss in plan.losses.items()}
    done = 0
    for end in sorted(set(ends.values())):
        yield plan.drawing | {"epochs": end - done}, tuple(name for name in ends if ends[name] >= end)
        done = end


def _count_rows(batch: Batch | graftrl.Rows) -> int:
    if type(batch) is graftrl.Rows:  # Spares gathering it twice.
        return batch.index.numel()
    return int(batch["weight"].numel()) if "weight" in batch else len(graftrl.tree.leaves(batch)[0])
