"""What is checked: the author's choice of parts, in a run made small, on an env of random numbers."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from graftrl import api, checkpoint
from graftrl.algorithm import Algorithm
from graftrl.batch import Batch
from graftrl.errors import GraftError
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.settings import Settings
from graftrl.spaces import MASK, Spaces
from graftrl.testing.verdict import chosen

ACTIONS = ("discrete", "masked", "continuous")
SMALL = {
    "workers": 0,
    "num_envs": 4,
    "rollout_steps": 8,
    "iteration_steps": 32,
    "batch_size": 16,
    "epochs": 2,
    "capacity": 4096,
    "learning_starts": 24,
    "random_steps": 24,
    "target_every": 10,
}
"""The most that each of these settings may be, unless the author gives it."""
WIDEST_LAYER = 32
STEPS, ENVS = 6, 4
"""The size of the rollouts that modules and learners are checked on."""

T = TypeVar("T")


class Noise(gymnasium.Env[Any, Any]):
    """Random observations and rewards, in short episodes that end in both ways."""

    def __init__(self, actions: str = "discrete") -> None:
        self.observation_space = Box(-np.inf, np.inf, (5,), np.float32)
        self.action_space = Box(-1, 3, (2,), np.float32) if actions == "continuous" else Discrete(3)
        self._masked = actions == "masked"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        obs, info = self._observe()
        return obs, self.np_random.normal(1), self.np_random.random() < 0.15, self._steps >= 5, info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        info = {MASK: np.arange(3) != self.np_random.integers(3)} if self._masked else {}
        return self.np_random.normal(size=5).astype(np.float32), info


def for_each_kind(build: Callable[[str], T], actions: Collection[str]) -> dict[str, T]:
    """What `build` gives for each kind of action. A kind that it refuses with a `GraftError` is left out."""
    built, refusals = {}, []
    for kind in chosen(actions, ACTIONS, "kind of action"):
        try:
            built[kind] = build(kind)
        except GraftError as refusal:
            refusals.append(refusal)
    if not built:
        raise refusals[0] if refusals else GraftError(f"`actions` is empty. Choose from: {', '.join(ACTIONS)}.")
    return built


def smaller(settings: Settings, given: Iterable[str]) -> dict[str, Any]:
    """Settings that make a run small, apart from those that were `given`."""
    kept = {name.rpartition(".")[2] for name in given}
    small: dict[str, Any] = {}
    for name, value in settings.dump().items():
        field = name.rpartition(".")[2]
        if field in SMALL.keys() - kept and isinstance(value, int):
            small[name] = min(value, SMALL[field])
        elif field == "hidden" and field not in kept and isinstance(value, tuple):
            small[name] = tuple(min(width, WIDEST_LAYER) for width in value)
    return small


@dataclass(frozen=True)
class Run:
    """Makes the same small run as often as it is asked to."""

    given: dict[str, Any]
    settings: Settings

    @classmethod
    def small(cls, given: Mapping[str, Any], authors: Iterable[str]) -> "Run":
        """`authors` are the names in `given` that the author wrote."""
        chosen: dict[str, Any] = {"seed": 0, "device": "cpu", "accelerate": "off", "quiet": True, **given}
        with api.make(**chosen) as full:
            chosen = smaller(full.settings, authors) | chosen
        with api.make(**chosen) as algorithm:
            return cls(chosen, algorithm.settings)

    def make(self, **changes: Any) -> Algorithm:
        return api.make(**self.given | changes)


def context(seed: int, gamma: float = 0.9) -> Context:
    return Context(gamma, seeds=np.random.SeedSequence(seed))


def play(settings: Settings, seed: int = 0) -> tuple[RLModule, Batch]:
    """A new module, and a `[STEPS, ENVS]` rollout that it has played."""
    sizes = {"num_envs": ENVS, "rollout_steps": STEPS, "episodes": None, "vector": "sync"}
    config = dict(settings.configs["collector"]) | sizes
    with contextlib.closing(settings.classes["collector"](context(seed), **config)) as collector:
        module = new_module(settings, collector.spaces, seed)
        return module, collector.collect(module)


def spaces_of(settings: Settings) -> Spaces:
    with contextlib.closing(settings.build("collector", context(0))) as collector:
        spaces: Spaces = collector.spaces
    return spaces


def new_module(settings: Settings, spaces: Spaces, seed: int) -> RLModule:
    with context(seed).stream("weights"):
        module: RLModule = settings.classes["module"](
            spaces, context(seed), **copy.deepcopy(dict(settings.configs["module"]))
        )
    return module


def through_checkpoint(state: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(Path(folder, "checkpoint"), {"state": state})
        return checkpoint.Checkpoint(Path(folder, "checkpoint"))["state"]
