"""`Worker`: an ordinary collector and a copy of the module, in another process."""

import time
from dataclasses import dataclass
from typing import Any

import graftrl
from graftrl import Batch
from graftrl_ray import mirror, wire
from graftrl_ray.normalizers import Lesson, Tap, normalizers
from graftrl_ray.recipe import Recipe
from graftrl_ray.shares import Share


@dataclass
class Delivery:
    """A worker's rollout, with all else that the run must hear of it."""

    rollout: Batch
    steps: int
    episodes: list[Any]
    lessons: list[Lesson]
    metrics: dict[str, Any]
    seconds: float


class Worker:
    """`name` seeds it. It goes on from its own `state` if it has one, or else inherits from the `run_state`."""

    def __init__(self, recipe: Recipe, share: Share, name: str, state: Any, run_state: Any) -> None:
        context = recipe.enter()
        self._context, self._share = context.spawn(name), share
        with context.stream("weights"):
            self._module = recipe.assembly(context).module().eval()
        self._random = self._context.stream("collecting")
        self._attributes: dict[mirror.Place, Any] = {}
        self._taps = [Tap(normalizer) for normalizer in normalizers(self._module)]
        settings = dict(recipe.settings.configs["collector"]) | share.settings
        own_seeds = self._context if share.start is None else context
        self._collector: graftrl.Collector = recipe.settings.classes["collector"](own_seeds, **settings)
        self._episodes: list[Any] = []
        vars(self._collector)["count_episodes"] = self._episodes.extend  # The run's own collector counts them.
        if state is not None:
            self._collector.load_state_dict(state["collector"])
            self._random.load_state_dict(state["random"])
            context.accelerator.chosen = state["compiled"]
        elif run_state is not None:
            self._collector.inherit(run_state)

    def was_cut(self) -> bool:
        return self._collector.was_cut

    def collect(self, orders: bytes, steps: int) -> bytes:
        """`steps` are the run's so far."""
        module, collector = self._module, self._collector
        (weights, attributes), position, rollouts_left = wire.unpack(orders)
        module.load_state_dict(weights)
        mirror.write_changes(module, attributes, self._attributes)
        self._attributes = attributes
        module.advance(*position)
        collector.advance(*position)
        collector.steps = before = steps + (self._share.start or 0)
        began = time.perf_counter()
        with self._random:
            rollout = collector.collect(module)
        seconds = time.perf_counter() - began
        if self._context.accelerator.mode == "auto" and graftrl.hardware.gains_from_capture(module):
            self._context.accelerator.review(rollouts_left)
        episodes, self._episodes[:] = list(self._episodes), []
        lessons = [tap.take() for tap in self._taps]
        return wire.pack(Delivery(rollout, collector.steps - before, episodes, lessons, collector.metrics(), seconds))

    def state(self) -> bytes:
        own = {"random": self._random.state_dict(), "compiled": self._context.accelerator.chosen}
        return wire.pack(own | {"collector": self._collector.state_dict()})

    def close(self) -> None:
        self._collector.close()
