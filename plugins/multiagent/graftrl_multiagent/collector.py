"""`PettingZooCollector`: a rollout for each policy, and evaluation."""

import collections
import contextlib
import functools
import statistics
from dataclasses import dataclass
from typing import Any

import graftrl
from graftrl import GraftError
from graftrl_multiagent.arena import Arena, Episode
from graftrl_multiagent.config import AgentsConfig
from graftrl_multiagent.game import Game
from graftrl_multiagent.lineup import Lineup
from graftrl_multiagent.making import make_game
from graftrl_multiagent.pool import Pool


@dataclass(frozen=True)
class MultiEvaluation(graftrl.Evaluation):
    """`returns` are combined over the agents of the trained policies."""

    policies: dict[str, list[float]]
    """For each policy, the mean return of its agents in each episode that it had any in."""

    def __str__(self) -> str:
        each = [f"\n  {name}: {statistics.fmean(scores):,.2f} for each agent" for name, scores in self.policies.items()]
        return super().__str__() + "".join(each)


class PettingZooCollector(graftrl.Collector):
    """Steps PettingZoo envs, parallel or turn-based. A step is all agents' actions, or one agent's move."""

    class Config(AgentsConfig):
        pass

    config: Config

    def setup(self) -> None:
        config = self.config
        self._random = self.context.stream("acting")
        self._pool = Pool(config.pool_size, config.pool_every, self.context.seed("pool"))
        self._position = 0, 1
        self._episodes = 0
        self._recent: collections.deque[Episode] = collections.deque(maxlen=graftrl.RECENT_EPISODES)
        self._closing = contextlib.ExitStack()

    def _make(self, source: Any, count: int, closing: contextlib.ExitStack) -> list[Game]:
        games = []
        for _ in range(count):
            games.append(make_game(source, self.config.env_kwargs, self.config.wrappers))
            closing.callback(games[-1].env.close)
        if len({id(game.env.unwrapped) for game in games}) < count:
            raise GraftError("The env's function must make a new env at each call, but it gave the same one twice.")
        return games

    @functools.cached_property
    def games(self) -> list[Game]:
        config = self.config
        return self._make(config.env, min(config.num_envs, config.episodes or config.num_envs), self._closing)

    @functools.cached_property
    def _lineup(self) -> Lineup:
        return Lineup(self.games[0], self.config, self.context.seed("lineup"))

    @functools.cached_property
    def _arena(self) -> Arena:
        return self._new_arena("envs")

    def _new_arena(self, seeds: str) -> Arena:
        return Arena(self.games, self._lineup, self.context.spawn(seeds), self.config.info_columns)

    @property
    def spaces(self) -> graftrl.Spaces:
        return self._lineup.spaces()

    def advance(self, step: int, steps: int) -> None:
        super().advance(step, steps)
        self._position = step, steps

    def collect(self, module: graftrl.RLModule) -> graftrl.Batch:
        """A `[T, N]` rollout under the name of each trained policy that has any finished decision."""
        assert isinstance(module, graftrl.MultiRLModule)
        config, arena, accelerator = self.config, self._arena, self.context.accelerator
        for name in arena.learning:
            for _, normalizer in module[name].observations.normalizers:
                normalizer.commit()
        arena.cast(module, accelerator)
        if config.pool_size:
            self._pool.offer(module, self.steps)
            opponent = self._pool.draw(module)
            opponent.advance(*self._position)
            arena.cast(opponent, accelerator, past=True)
            arena.past_share = float(config.pool_share)
        before = arena.steps
        with self._random, accelerator.steady():
            arena.play(None if config.episodes else config.rollout_steps, config.episodes)
        rollouts = {}
        for name, columns in arena.cut().items():
            ledger = arena.learning[name].ledger
            rollouts[name], ledger.discounted = graftrl.finish_rollout(
                columns, module[name], self.context, ledger.discounted
            )
        self.steps += arena.steps - before
        self.count_episodes(arena.finished)
        arena.finished.clear()
        return rollouts

    def evaluate(self, module: graftrl.RLModule, episodes: int, deterministic: bool = True) -> MultiEvaluation:
        assert isinstance(module, graftrl.MultiRLModule)
        if episodes < 1:
            raise GraftError(f"An evaluation needs at least one episode, not {episodes}.")
        config, context = self.config, self.context.spawn("evaluation")
        with context.stream("acting"), contextlib.ExitStack() as closing:
            games = self._make(config.eval_env or config.env, min(episodes, 16), closing)
            lineup = Lineup(games[0], config, context.seed("lineup"), evaluating=True)
            for name, member in lineup.members.items():
                module[name].spaces.check_same(member)
            arena = Arena(games, lineup, context, info_columns=None)
            arena.cast(module, deterministic=deterministic)
            arena.play(episodes=episodes)
        played = arena.finished
        return MultiEvaluation([e.combined for e in played], [e.length for e in played], _by_policy(played))

    def count_episodes(self, episodes: list[Episode]) -> None:
        self._episodes += len(episodes)
        self._recent.extend(episodes)

    def inherit(self, state: dict[str, Any]) -> None:
        # Not the generator, or all workers would draw the same opponents.
        self._pool.load_state_dict(state["pool"] | {"rng": self._pool.state_dict()["rng"]})

    def metrics(self) -> dict[str, Any]:
        recent = self._recent
        means: dict[str, Any] = {
            "episode_return": [e.combined for e in recent],
            "episode_length": [e.length for e in recent],
        }
        each = dict.fromkeys(self._lineup.settings, ()) | _by_policy(recent)
        means |= {f"{name}/episode_return": scores for name, scores in each.items()}
        return {"episodes": self._episodes} | {k: statistics.fmean(v) if v else None for k, v in means.items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "random": self._random.state_dict(),
            "arena": self._arena.state_dict(),
            "pool": self._pool.state_dict(),
            "episodes": self._episodes,
            "recent": [list(episode) for episode in self._recent],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._random.load_state_dict(state["random"])
        self._pool.load_state_dict(state["pool"])
        self._episodes = state["episodes"]
        self._recent.clear()
        self._recent.extend(Episode(*episode) for episode in state["recent"])
        self._arena = self._new_arena("envs")
        restored = self._arena.restore(state["arena"], self.config.pool_size > 0, self.config.episodes is not None)
        self.was_cut = self.steps > 0 and not restored
        if self.was_cut:
            graftrl.notify("the envs could not be brought back to where they were, so new episodes start.")
        if not restored:
            self._arena = self._new_arena(f"envs after {self.steps} steps" if self.steps else "envs")

    def close(self) -> None:
        self._closing.close()


def _by_policy(episodes: Any) -> dict[str, Any]:
    scores = collections.defaultdict(list)
    for episode in episodes:
        for name, score in episode.policies.items():
            scores[name].append(score)
    return dict(sorted(scores.items()))
