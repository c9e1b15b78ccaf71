"""The checks of a `Learner`. Each changes a rollout in a way that must not matter, and compares the gradients."""

import copy
from typing import Any

import torch
from torch import Tensor

from graftrl import tree
from graftrl.batch import Batch, to_rows
from graftrl.learner import Learner
from graftrl.loss import Loss
from graftrl.settings import Settings
from graftrl.testing.subject import ENVS, STEPS, context, play
from graftrl.testing.verdict import difference, require

TOLERANCE = 1e-3


class Trial:
    """A rollout, and what a new learner makes of it or of any other. Each learner starts alike."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._module, self.rollout = play(settings)

    def learner(self, gamma: float = 0.9) -> Learner:
        with context(0).stream("learner"):
            learner: Learner = self.settings.build("learner", copy.deepcopy(self._module), context(0, gamma))
        return learner

    def prepared(self, rollout: Batch, learner: Learner | None = None, seed: int = 0) -> Batch:
        learner = self.learner() if learner is None else learner
        with torch.no_grad(), context(seed).stream("prepare"):
            prepared = learner.eval().prepare(copy.deepcopy(rollout))
        require(isinstance(prepared, dict), "prepare must return the rollout with its columns: `rollout | {...}`.")
        return prepared

    def gradients(self, rollout: Batch, seed: int = 0, gamma: float = 0.9) -> Any:
        learner = self.learner(gamma)
        batch = _for_loss(self.prepared(rollout, learner, seed))
        gradients = []
        with context(seed).stream("loss"):
            for objective in learner.train().objectives():
                loss = objective.loss(batch)
                total = (loss if isinstance(loss, Loss) else Loss(loss)).reduce(batch["weight"])["loss"]
                trained = [p for group in objective.optimizer.param_groups for p in group["params"] if p.requires_grad]
                gradients.append(torch.autograd.grad(total, trained, allow_unused=True) if trained else ())
        return gradients

    def same(self, first: Batch, second: Batch) -> bool:
        return not difference(self.gradients(first), self.gradients(second), TOLERANCE)


def shapes(settings: Settings) -> None:
    trial = Trial(settings)
    learner = trial.learner()
    prepared = trial.prepared(trial.rollout, learner)
    for name in trial.rollout.keys() & {"valid", "weight"}:
        require(name in prepared, f"prepare drops the column {name!r}. Return `rollout | {{...}}`.")
    for path, column in tree.items(prepared):
        require(
            isinstance(column, Tensor) and column.shape[:2] == (STEPS, ENVS),
            f"prepare gives a column {path[0]!r} that is not a tensor of shape [T, N, ...].",
        )
    before = copy.deepcopy(dict(learner.named_parameters()))
    with context(0).stream("loss"):
        learner.update(_for_loss(prepared))
    require("skipped_updates" not in str(learner.metrics()), "the gradient of the loss is NaN or infinite.")
    require(difference(before, dict(learner.named_parameters())), "an update moves no parameter.")


def inputs(settings: Settings) -> None:
    trial = Trial(settings)
    learner = trial.learner()
    batch = _for_loss(trial.prepared(trial.rollout, learner))
    given = copy.deepcopy(batch)
    for objective in learner.train().objectives():
        objective.loss(dict(given))
    changed = difference(batch, given)
    require(not changed, f"the loss writes into the column {changed!r}, which a buffer may give again.")


def weights(settings: Settings) -> None:
    trial = Trial(settings)
    rollout = trial.rollout
    advice = "Take statistics with graftrl.mean, std and standardize, which count each row by its weight."
    require(
        trial.same(_envs(rollout, [0, 1, 2], [1, 2, 0]), _envs(rollout, [0, 1, 3], [1, 2, 0])),
        f"rows of weight 0 change the gradient. {advice}",
    )
    require(
        trial.same(_padded(rollout, like=0), _padded(rollout, like=1)),
        "padding changes the gradient. Skip the rows that are not `valid`, as graftrl.returns does.",
    )
    require(
        trial.same(_envs(rollout, [0, 1, 2], [1, 2, 1]), _envs(rollout, [0, 1, 2], [3, 6, 3])),
        "tripling every weight changes the gradient. The base class applies the weights, so the loss must not.",
    )
    if not difference(trial.gradients(rollout), trial.gradients(rollout, seed=1)):  # Else each copy has its own noise.
        require(
            trial.same(_envs(rollout, [0, 1, 2], [1, 2, 1]), _envs(rollout, [0, 1, 1, 2], [1, 1, 1, 1])),
            f"a row of weight 2 does not count as that row twice. {advice}",
        )


def truncation(settings: Settings) -> None:
    trial, half = Trial(settings), STEPS // 2
    for end in ("terminated", "truncated"):
        # The same episodes in another order: statistics of the whole rollout stay as they are.
        rollout = _ending(trial.rollout, end, at=half - 1)
        swapped = tree.map(lambda column: torch.cat([column[:half], column[half:].roll(1, 1)]), rollout)
        firsts = [tree.map(lambda column: column[:half], trial.prepared(each)) for each in (rollout, swapped)]
        leaked = difference(firsts[0], firsts[1], TOLERANCE)
        require(not leaked, f"in an episode that is {end}, {leaked!r} depends on the episode after it.")

    step = tree.map(lambda column: column[:1], trial.rollout)
    terminated = _ending(step, "terminated")
    require(
        not difference(trial.gradients(terminated), trial.gradients(terminated, gamma=0.5), TOLERANCE),
        "it adds the successor's value where the episode has terminated. Multiply that by the column `discount`.",
    )
    require(
        trial.same(_ending(step, None), _ending(step, "truncated")),
        "it takes a time limit for an end. A truncated row's successor has a value: only `terminated` has none, "
        "as the column `discount` says.",
    )


def _for_loss(prepared: Batch) -> Batch:
    return prepared if "state" in prepared else to_rows(prepared)


def _envs(rollout: Batch, envs: list[int], weights: list[float]) -> Batch:
    """Some of the rollout's envs, each with a weight for all its rows."""
    chosen: Batch = tree.map(lambda column: column[:, envs], rollout)
    return chosen | {"weight": chosen["weight"] * torch.tensor(weights)}


def _padded(rollout: Batch, like: int) -> Batch:
    """The rollout with two more steps of padding, which has the contents of the step `like`."""
    padded: Batch = tree.map(lambda column: torch.cat([column, column[[like, like]]]), _ending(rollout, None))
    padded["valid"][STEPS:], padded["weight"][STEPS:] = False, 0
    return padded


def _ending(rollout: Batch, end: str | None, at: int = 0) -> Batch:
    """The rollout with no ends of episodes but one, of the kind `end`, at the step `at` of every env."""
    flags = {name: torch.zeros_like(rollout[name]) for name in ("terminated", "truncated")}
    if end is not None:
        flags[end][at] = True
    return rollout | flags | {"discount": context(0).gamma * ~flags["terminated"]}


CHECKS: tuple[Any, ...] = shapes, inputs, weights, truncation
