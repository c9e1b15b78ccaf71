"""Tiny envs, each of which needs one thing more than the last. The first that is not learned names the fault."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from graftrl.policy import Policy
from graftrl.settings import flatten
from graftrl.testing.subject import Run, context, for_each_kind
from graftrl.testing.verdict import CheckFailed, chosen

__tracebackhide__ = True

STATES = 3
PASS_MARK = 0.75
"""The share of sampled actions that must be right, in every state where the choice matters."""
UPDATES, STEPS = 300, 4000
"""Training ends at whichever comes first."""
QUICK = {"lr": 1e-2, "tau": 0.1}
"""The least that each of these settings may be, unless the author gives it."""


class Move(NamedTuple):
    reward: float
    to: int
    terminated: bool = True


@dataclass(frozen=True)
class Probe:
    """For each state, what the choices 0 and 1 lead to. Episodes begin in any of the `starts`."""

    moves: dict[int, tuple[Move, Move]]
    right: dict[int, int]
    """The right choice, in the states where there is one."""
    meaning: str
    starts: tuple[int, ...] = (0,)
    gamma: float = 0.9


def _either(reward: float) -> tuple[Move, Move]:
    return Move(reward, 2), Move(reward, 2)


PROBES = {
    "reward": Probe(
        {0: (Move(-1, 2), Move(1, 2))},
        {0: 1},
        "It does not learn to take the one action that pays. Check the sign of the loss, that the gradient reaches "
        "the policy, and that the optimiser has the policy's parameters.",
    ),
    "observation": Probe(
        {0: (Move(-1, 2), Move(1, 2)), 1: (Move(1, 2), Move(-1, 2))},
        {0: 1, 1: 0},
        "It does not learn an action that depends on the observation. Check that the module reads `obs`, and that "
        "each observation stays with its own action and reward.",
        starts=(0, 1),
    ),
    "delay": Probe(
        {0: (Move(0.5, 1, False), Move(0, 2, False)), 1: _either(-2), 2: _either(2)},
        {0: 1},
        "It does not learn an action that pays a step later. Check that returns run backwards in time, or that the "
        "target takes the successor's value and the target network moves.",
    ),
    "discount": Probe(
        {0: (Move(0, 1, False), Move(2, 2)), 1: _either(4)},
        {0: 1},
        "It waits for a later reward that gamma makes the smaller one. Check that `self.gamma` or the column "
        "`discount` is used.",
        gamma=0.1,
    ),
    "termination": Probe(
        {0: (Move(-1, 1), Move(1, 2)), 1: _either(2), 2: _either(-2)},
        {0: 1},
        "It counts on rewards after the episode has terminated. Multiply the successor's value by the column "
        "`discount`, and end returns with their episode.",
        starts=(0, 0, 1, 2),
    ),
}


class ProbeEnv(gymnasium.Env[Any, Any]):
    """The state is shown one-hot. A continuous action from −1 to 1 is the chance, from 0 to 1, of the choice 1."""

    def __init__(self, name: str, actions: str = "discrete") -> None:
        self._probe = PROBES[name]
        self.observation_space = Box(0, 1, (STATES,), np.float32)
        self.action_space = Box(-1, 1, (1,), np.float32) if actions == "continuous" else Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._probe.starts[self.np_random.integers(len(self._probe.starts))]
        return _shown(self._state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        choice = int(self.np_random.random() < _chance_of_one(action))
        reward, self._state, terminated = self._probe.moves[self._state][choice]
        return _shown(self._state), reward, terminated, False, {}


def probe(
    algorithm: Any,
    *,
    actions: Collection[str] = ("discrete", "continuous"),
    only: Collection[str] = tuple(PROBES),
    **settings: Any,
) -> dict[str, float]:
    """Train on each probe in turn, with the first kind of `actions` that the algorithm takes.

    Raises `CheckFailed` at the first that it does not learn. Returns the share of right actions on each.
    """
    scores = {}
    for name in chosen(only, PROBES, "probe"):

        def small(kind: str, name: str = name) -> Run:
            ours = {"env": ProbeEnv, "env_kwargs": {"name": name, "actions": kind}, "gamma": PROBES[name].gamma}
            return Run.small({"algorithm": algorithm, "steps": STEPS} | settings | ours, flatten(settings))

        scores[name] = _score(next(iter(for_each_kind(small, actions).values())), PROBES[name], flatten(settings))
        if scores[name] < PASS_MARK:
            raise CheckFailed({name: f"{scores[name]:.0%} of its actions are right. {PROBES[name].meaning}"})
    return scores


def _score(run: Run, probe: Probe, authors: Collection[str]) -> float:
    given, present = {name.rpartition(".")[2] for name in authors}, run.settings.dump()
    quick = {
        name: max(value, least)
        for setting, least in QUICK.items()
        if setting not in given and isinstance(value := present.get(name := f"learner.{setting}"), float)
    }
    with run.make(**quick) as algorithm:
        if "steps" not in given:
            algorithm.callbacks.append(lambda *_: algorithm.stop() if algorithm.learner.updates >= UPDATES else None)
        policy = Policy(algorithm.train().module)
    shares = []
    for state, right in probe.right.items():
        with context(0).stream("acting"):
            acted = policy.act(np.stack([_shown(state)] * 1000), deterministic=False)
        chance = _chance_of_one(acted[0] if policy.recurrent else acted)
        shares.append(chance if right else 1 - chance)
    return min(shares)


def _shown(state: int) -> np.ndarray:
    return np.asarray(np.arange(STATES) == state, np.float32)


def _chance_of_one(actions: Any) -> float:
    actions = np.asarray(actions)
    return float(((actions + 1) / 2 if actions.dtype.kind == "f" else actions).mean())
