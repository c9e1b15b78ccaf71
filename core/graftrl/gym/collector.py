"""`GymCollector`: rollouts and evaluation on Gymnasium's vector envs."""

import collections
import contextlib
import copy
import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from graftrl import tree
from graftrl.actor import Actor
from graftrl.batch import COLUMNS, Batch
from graftrl.collector import Collector, Evaluation
from graftrl.config import Count, Listed, Reference
from graftrl.errors import GraftError, notify
from graftrl.gym.making import AnyVectorEnv, EnvSetting, Recipe
from graftrl.gym.stream import EnvStream, check_finite
from graftrl.gym.tracked import MAX_EPISODE_STEPS
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.rollout import finish_rollout
from graftrl.spaces import MASK, Spaces

RECENT_EPISODES = 100
"""`episode_return` and `episode_length` are means over this many of the latest episodes."""


class GymCollector(Collector):
    """Steps Gymnasium envs, for a number of steps or of whole episodes."""

    class Config(Collector.Config):
        env: EnvSetting
        """A Gymnasium id, a function or class that makes an env, or a VectorEnv."""
        env_kwargs: dict[str, Any] = {}
        """Keyword arguments for making the env."""
        wrappers: Annotated[tuple[Reference, ...], Listed] = ()
        """Functions from an env to an env, applied in order."""
        eval_env: EnvSetting | None = None
        """The env to evaluate on, made with the same env_kwargs and wrappers; none means `env`."""
        num_envs: Count = 1
        """Envs stepped side by side."""
        vector: Literal["sync", "subprocess", "native"] = "sync"
        """Where they run: in this process, in a process each, or in the env's own vector implementation."""
        rollout_steps: Count = 256
        """Steps of each env in a rollout."""
        episodes: Count | None = None
        """Collect this many whole episodes for a rollout, in place of rollout_steps."""
        info_columns: Annotated[tuple[str, ...], Listed] = ()
        """Keys of each step's info to keep as float32 columns. One called `weight` weights its row."""

        @pydantic.field_validator("info_columns")
        @classmethod
        def _not_taken(cls, names: tuple[str, ...]) -> tuple[str, ...]:
            if taken := [n for n in names if n in (*COLUMNS, MASK, "state") or n.startswith("next_")]:
                raise ValueError(f"graftrl has its own use for a column called {taken[0]!r}")
            return names

        def unused(self) -> dict[str, str]:
            unused = {"rollout_steps": "rollouts are whole episodes unless episodes=none"} if self.episodes else {}
            if isinstance(self.env, VectorEnv):
                unused |= dict.fromkeys(("num_envs", "vector"), "the env is a vector env already")
                if self.eval_env is None:
                    unused["env_kwargs"] = "the env is made already"
            return unused

    config: Config

    def setup(self) -> None:
        self._random = self.context.stream("acting")
        self._actor: Actor | None = None
        self._state: Any = None
        self._discounted: Any = 0.0
        self._episodes = 0
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=RECENT_EPISODES)
        self._closing = contextlib.ExitStack()

    def observed_info(self) -> tuple[str, ...]:
        """Keys of the info that comes with each observation, a reset's too, to give the actor beside `obs`."""
        return ()

    def make_actor(self, module: RLModule) -> Actor:
        """What chooses the actions of a rollout. Whatever it returns besides `env_action` becomes columns."""
        return Actor(module, self.context.accelerator)

    @functools.cached_property
    def envs(self) -> EnvStream:
        count = min(self.config.num_envs, self.config.episodes or self.config.num_envs)
        kept = self.config.info_columns, self.observed_info()
        recipe = Recipe(self.config.env, self.config.env_kwargs, self.config.wrappers, *kept)
        env = recipe.vector(count, self.config.vector)
        if not isinstance(recipe.env, VectorEnv):  # The caller closes their own.
            self._closing.callback(env.close)
        return EnvStream(env, _seeds(self.context.spawn("envs"), env), *kept)

    @property
    def spaces(self) -> Spaces:
        return self.envs.spaces

    def collect(self, module: RLModule) -> Batch:
        envs = self.envs
        if self._actor is None or self._actor.module is not module:
            self._actor = self.make_actor(module)
            self._initial = self._actor.initial_state(envs.count)
            self._normalizers = [normalizer for _, normalizer in module.observations.normalizers]
        for normalizer in self._normalizers:
            normalizer.commit()
        rows, length = [], None if self.config.episodes else self.config.rollout_steps
        envs.steps = self.steps
        with self._random, self.context.accelerator.steady():
            for row, self._state in _play(envs, self._actor, self._initial, self._state, self.config.episodes):  # noqa: B020
                rows.append(row)
                if len(rows) == length:
                    break
        if envs.finished:
            self.count_episodes(envs.finished)
            envs.finished = []
        return self._assemble(tree.gather(np.array, rows), module)

    def _assemble(self, columns: dict[str, Any], module: RLModule) -> Batch:
        valid = columns["valid"]
        for name in ("reward", *self.config.info_columns):
            check_finite(name, columns[name], valid, self.steps)
        check_finite("observation", columns["next_obs"], valid, self.steps)
        self.envs.check_ranges(columns["obs"])
        rollout, self._discounted = finish_rollout(columns, module, self.context, self._discounted)
        self.steps = self.envs.steps
        return rollout

    def evaluate(self, module: RLModule, episodes: int, deterministic: bool = True) -> Evaluation:
        if episodes < 1:
            raise GraftError(f"An evaluation needs at least one episode, not {episodes}.")
        config, context = self.config, self.context.spawn("evaluation")
        source = config.env if config.eval_env is None else config.eval_env
        if source is config.env and isinstance(source, VectorEnv):
            source = _twin(source)
        native = config.vector == "native" and config.eval_env is None
        recipe = Recipe(source, config.env_kwargs, config.wrappers)
        with context.stream("acting"), contextlib.ExitStack() as closing:
            env = recipe.vector(min(episodes, 16), "native" if native else "sync")
            if source is not config.eval_env or not isinstance(source, VectorEnv):
                closing.callback(env.close)
            envs = EnvStream(env, _seeds(context, env))
            module.spaces.check_same(envs.spaces)
            actor = Actor(module, deterministic=deterministic)
            try:
                for row, _ in _play(envs, actor, actor.initial_state(envs.count), None, episodes):
                    self.watch(row)
            except _EndlessError as error:  # A policy that goes in circles is a result, and must not end the run.
                notify(f"the evaluation was cut short. {error}")
                envs.finished += envs.unfinished()
        return Evaluation([score for score, _ in envs.finished], [length for _, length in envs.finished])

    def watch(self, row: dict[str, Any]) -> None:
        """Sees each step of an evaluation, as `[N]` arrays with a rollout's column names."""

    def count_episodes(self, episodes: list[Any]) -> None:
        self._episodes += len(episodes)
        self._recent.extend(episodes)

    def metrics(self) -> dict[str, Any]:
        means: list[Any] = [statistics.fmean(column) for column in zip(*self._recent, strict=True)] or [None, None]
        return {"episodes": self._episodes, "episode_return": means[0], "episode_length": means[1]}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "random": self._random.state_dict(),
            "envs": self.envs.state_dict(),
            "state": self._state,
            "discounted": self._discounted,
            "episodes": self._episodes,
            "recent": [list(episode) for episode in self._recent],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._random.load_state_dict(state["random"])
        self._episodes = state["episodes"]
        self._recent.clear()
        self._recent.extend((score, length) for score, length in state["recent"])
        self.was_cut = self.steps > 0 and not self.envs.restore(state["envs"])
        if self.was_cut:
            notify("the envs could not be brought back to where they were, so new episodes start.")
            self.envs.reset(_seeds(self.context.spawn(f"envs after {self.steps} steps"), self.envs.env))
            self._state, self._discounted = None, 0.0
        else:
            self._state, self._discounted = state["state"], state["discounted"]

    def close(self) -> None:
        self._closing.close()


class _EndlessError(GraftError):
    pass


def _twin(env: AnyVectorEnv) -> AnyVectorEnv:
    """A vector env like the caller's, to evaluate on without moving theirs."""
    if isinstance(env, AsyncVectorEnv):
        return SyncVectorEnv(env.env_fns)
    if not isinstance(env.unwrapped, AsyncVectorEnv):  # A copy of its pipes would close the real ones.
        with contextlib.suppress(TypeError, copy.Error):
            return copy.deepcopy(env)
    raise GraftError("The training env cannot be copied to evaluate on. Give eval_env.")


def _seeds(context: Context, env: AnyVectorEnv) -> list[int]:
    return [context.seed(f"env {i}") for i in range(env.num_envs)]


def _play(
    envs: EnvStream, actor: Actor, initial: Any, state: Any, episodes: int | None
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each step's row and the recurrent state after it, until `episodes` have ended or for ever."""
    state = initial if state is None else state
    ticks = itertools.count(1)
    if episodes is not None:
        envs.share_out(episodes)
    while episodes is None or not envs.spent:
        envs.check()
        seen = envs.now if state is None else envs.now | {"state": state}
        columns = actor(seen, envs.count)
        outcome = envs.step(columns.pop("env_action"))
        if state is not None:
            restart = outcome["terminated"] | outcome["truncated"] | ~outcome["valid"]
            state = tree.map(np.copy, columns["next_state"])
            tree.map(lambda rows, first, restart=restart: rows.__setitem__(restart, first[restart]), state, initial)
        if episodes is not None and next(ticks) > MAX_EPISODE_STEPS and envs.longest > MAX_EPISODE_STEPS:
            raise _EndlessError(
                f"An episode has gone on for over {MAX_EPISODE_STEPS:,} steps. Give the env a time limit, "
                "with env_kwargs.max_episode_steps=N or Gymnasium's TimeLimit wrapper."
            )
        yield {**seen, **columns, **outcome}, state
