"""What the collectors of logged experience share: passes over a store, as `[T, 1]` rollouts."""

import abc
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import graftrl
from graftrl import Batch, GraftError, RLModule, tree
from graftrl_offline.store import Columns, Store

ENOUGH_ROWS, MOST_EPOCHS = 250_000, 100
"""Left to itself, a run makes the fewest whole passes that train on this many rows, but at most this many."""


class LogCollector(graftrl.Collector):
    """Deals a log out in shuffled rollouts, pass after pass. A step is a row that is trained on."""

    class Config(graftrl.Collector.Config):
        epochs: graftrl.Count | None = None
        """Passes over the log in a run that is given no steps; none means 1 for a large log, up to 100 for a small."""
        rollout_steps: graftrl.Count = 32_768
        """Rows in a rollout, which is about what is held as tensors at a time."""

    config: Config

    def setup(self) -> None:
        self._epoch = self._dealt = 0
        self._plan: Iterator[Any] | None = None

    @abc.abstractmethod
    def load(self) -> Store:
        """Read the rows to train on."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Changes with the data, and with any setting that changes what a saved module's inputs mean."""

    def complete(self, rows: Columns, rng: np.random.Generator) -> Columns:
        """Add the columns that the store leaves out."""
        return rows

    @functools.cached_property
    def store(self) -> Store:
        return self.load()

    def budget(self) -> int:
        return self.store.size * (self.config.epochs or min(math.ceil(ENOUGH_ROWS / self.store.size), MOST_EPOCHS))

    def collect(self, module: RLModule) -> Batch:
        rows = self.store.read(self._next_part())
        rows = self.complete(rows, np.random.default_rng(self.context.seed(f"rollout {self._epoch} {self._dealt}")))
        count = len(rows["weight"])
        rows["valid"] = np.ones(count, bool)
        rows["discount"] = np.where(rows["terminated"], np.float32(0), np.float32(self.context.gamma))
        batch: Batch = tree.map(lambda column: torch.from_numpy(column).to(self.context.device), rows)
        batch["action"] = module.actions.from_env(batch["action"])
        self._normalize(batch, module)
        self.steps += count
        rollout: Batch = tree.map(lambda column: column.unsqueeze(1), batch | recurrent_states(batch, module))
        return rollout

    def _next_part(self) -> Any:
        while True:
            if self._plan is None:
                rng = np.random.default_rng(self.context.seed(f"epoch {self._epoch}"))
                self._plan = itertools.islice(self.store.plan(rng, self.config.rollout_steps), self._dealt, None)
            if (part := next(self._plan, None)) is not None:
                self._dealt += 1
                return part
            self._epoch, self._dealt, self._plan = self._epoch + 1, 0, None

    def _normalize(self, batch: Batch, module: RLModule) -> None:
        """A log does not drift, so its first rollout gives the statistics, unless the module has some already."""
        samples = [(normalizer, tree.get(batch["obs"], path)) for path, normalizer in module.observations.normalizers]
        rewards = module.reward_normalizer if "reward" in batch else None
        if rewards is not None and not rewards.count:
            samples.append((rewards, graftrl.returns.discounted(batch, self.context.gamma)))
        for normalizer, sample in samples:
            if not normalizer.count:
                normalizer.record(sample)
                normalizer.commit()
        if rewards is not None:
            batch["reward"] = batch["reward"] * rewards.scale

    def metrics(self) -> dict[str, Any]:
        return {"epoch": round(self.steps / self.store.size, 4)}

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "dealt": self._dealt, "epochs": self.config.epochs}
        return super().state_dict() | place | {"fingerprint": self.fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self.fingerprint():
            raise GraftError(
                "The log, or how it is read and split, has changed since this run was saved. "
                "To go on with other data, start a new run with init_from=RUN."
            )
        if state["epochs"] != self.config.epochs:
            raise GraftError(f"epochs only sets a new run's budget. Give steps; a pass is {self.store.size:,}.")
        super().load_state_dict(state)
        self._epoch, self._dealt, self._plan = state["epoch"], state["dealt"], None

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()


@torch.no_grad()
def recurrent_states(rows: Batch, module: RLModule) -> Batch:
    """`state` and `next_state` for whole episodes laid end to end, by running the module along all at once."""
    if (initial := module.initial_state()) is None:
        return {}
    done = rows["terminated"] | rows["truncated"]
    states = {
        name: tree.map(lambda part: part.expand(len(done), *part.shape).clone(), initial)
        for name in ("state", "next_state")
    }
    module.eval()
    now = done.roll(1).nonzero()[:, 0]
    while len(now):
        after = module(tree.map(lambda column, now=now: column[now], rows | states))["state"]
        going = ~done[now]
        for state, next_state, new in zip(*map(tree.leaves, (*states.values(), after)), strict=True):
            next_state[now], state[now[going] + 1] = new, new[going]
        now = now[going] + 1
    return states
