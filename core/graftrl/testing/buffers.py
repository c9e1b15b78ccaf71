"""The checks of a `Buffer` of rollouts. Every row has a number, so what comes out can be traced to what went in."""

import copy
from typing import Any

import numpy as np
import torch

from graftrl import tree
from graftrl.batch import Batch, gathered
from graftrl.buffer import Buffer
from graftrl.learner import Update
from graftrl.settings import Settings
from graftrl.testing.subject import context, through_checkpoint
from graftrl.testing.verdict import Fault, difference, require

STEPS, ENVS = 8, 3
ROLLOUTS, MOST_ROLLOUTS = 4, 1000
"""A buffer is fed until this many rollouts have brought batches, and given up on after the most."""
LAST = 0.5
"""Added to a row's number to make the last observation of its episode, which no other row has."""


def _rollout(index: int, weight: float = 1) -> Batch:
    """Row t of env n in the whole stream has the number `t·ENVS + n`. The last env ends each rollout with padding."""
    rng = np.random.default_rng(index)
    number = torch.arange(STEPS * ENVS).view(STEPS, ENVS) + index * STEPS * ENVS
    terminated, truncated = torch.from_numpy(rng.random((2, STEPS, ENVS)) < 0.15)
    truncated[-3, -1] = True
    valid = torch.ones(STEPS, ENVS, dtype=torch.bool)
    valid[-2:, -1] = False
    return {
        "obs": number.float().unsqueeze(-1),
        "next_obs": torch.where(terminated | truncated, number + LAST, number + ENVS).unsqueeze(-1),
        "action": number % 5,
        "log_prob": -number.float(),
        "reward": torch.from_numpy(rng.normal(size=(STEPS, ENVS))).float(),
        "terminated": terminated,
        "truncated": truncated,
        "discount": context(0).gamma * ~terminated,
        "valid": valid,
        "weight": weight * valid * torch.from_numpy(rng.integers(1, 4, (STEPS, ENVS))).float(),
        "own": {"number": number, "pair": torch.stack([number, -number], -1)},
    }


class Feeding:
    """A buffer, with all that has gone into it."""

    def __init__(self, settings: Settings, seed: int = 0, weight: float = 1) -> None:
        self.buffer: Buffer[Any] = settings.build("buffer", context(seed))
        self.given: list[Batch] = []
        self._weight = weight

    def batches(self) -> list[Batch]:
        """What it yields over the next few rollouts."""
        found: list[list[Batch]] = []
        for _ in range(MOST_ROLLOUTS):
            version = len(self.given)
            self.given.append(_rollout(version, self._weight))
            self.buffer.add(copy.deepcopy(self.given[-1]), version=version)
            found += filter(None, [[self._learn(batch) for batch in self.buffer.batches(version=version)]])
            if len(found) == ROLLOUTS:
                return [batch for batches in found for batch in batches]
        raise Fault(f"after {MOST_ROLLOUTS * STEPS * ENVS:,} rows it has yielded next to nothing.")

    def _learn(self, batch: Any) -> Batch:
        rows = gathered(batch)
        require(isinstance(rows, dict), f"it yields a {type(rows).__name__}, not a batch or Rows.")
        for name in self.given[-1]:
            lost = "a column of the user's" if name == "own" else f"the column {name!r}"
            require(name in rows, f"it drops {lost}. Store whatever columns come, as with graftrl.tree.map.")
        kept: Batch = copy.deepcopy(rows)
        self.buffer.feedback(batch, Update(priority=rows["reward"].abs() + 0.1))
        return kept

    def traced(self) -> tuple[Batch, Batch]:
        """The rows that it yields with a weight, and all that it was given, in order of their numbers."""
        counted = [tree.map(lambda column, b=b: column[b["weight"] > 0], b) for b in self.batches()]
        stream = tree.map(lambda column: column.flatten(0, 1), tree.gather(torch.cat, self.given))
        return tree.gather(torch.cat, counted), stream


def shapes(settings: Settings) -> None:
    for batch in Feeding(settings).batches():
        rows = batch["weight"].shape
        require(len(rows) in (1, 2), f"its weights have shape {list(rows)}, not [B] or [T, B].")
        for path, given in tree.items(_rollout(0)):
            column, wanted = tree.get(batch, path), rows + given.shape[2:]
            require(
                (column.shape, column.dtype) == (wanted, given.dtype),
                f"it yields {path[0]!r} as {column.dtype} {list(column.shape)}, not {given.dtype} {list(wanted)}.",
            )


def rows(settings: Settings) -> None:
    drawn, stream = Feeding(settings).traced()
    for name in ("obs", "action", "log_prob", "own"):
        require(
            not difference(drawn[name], tree.map(lambda column: column[drawn["own"]["number"]], stream[name])),
            f"a row comes out with another row's {name!r}. Take the same rows from every column.",
        )


def weights(settings: Settings) -> None:
    drawn, stream = Feeding(settings).traced()
    require(stream["valid"][drawn["own"]["number"]].all(), "padding comes out with a weight. It must stay at 0.")
    doubled, _ = Feeding(settings, weight=2).traced()
    require(
        not difference(2 * drawn["weight"], doubled["weight"], 1e-5),
        "doubling the weights that go in does not double those that come out. Multiply the column; never replace it.",
    )


def truncation(settings: Settings) -> None:
    drawn, stream = Feeding(settings).traced()
    reward, discount, after = (stream[name].flatten().tolist() for name in ("reward", "discount", "next_obs"))
    columns = drawn["own"]["number"], drawn["next_obs"].flatten(), drawn["reward"], drawn["discount"]
    for number, next_obs, *found in zip(*(column.tolist() for column in columns), strict=True):
        spanned = [reward[number], discount[number]]
        while after[number] != next_obs:
            require(
                after[number] == number + ENVS < len(after),
                "a row's next_obs is not from its own episode. At an episode's end it is not the next row's obs.",
            )
            number += ENVS
            spanned = [spanned[0] + spanned[1] * reward[number], spanned[1] * discount[number]]
        require(
            np.allclose(found, spanned, atol=1e-4),
            "a row's reward or discount is not that of the steps from its obs to its next_obs. "
            "The discount is γᵏ over k steps, also at a time limit, and 0 at a termination.",
        )


def seeding(settings: Settings) -> None:
    require(
        not difference(Feeding(settings).batches(), Feeding(settings).batches()),
        "one seed gives different batches. Draw with `self.rng`.",
    )


def saving(settings: Settings) -> None:
    unbroken, resumed = Feeding(settings), Feeding(settings, seed=1)
    unbroken.batches()
    resumed.buffer.load_state_dict(through_checkpoint(unbroken.buffer.state_dict()))
    resumed.given = list(unbroken.given)
    require(
        not difference(unbroken.batches(), resumed.batches()),
        "after saving and loading, it yields other batches. Add what it stores to `super().state_dict()`.",
    )


CHECKS: tuple[Any, ...] = shapes, rows, weights, truncation, seeding, saving
