"""Several envs played side by side, with each policy acting once a step for all its agents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import graftrl
from graftrl import GraftError, tree
from graftrl_multiagent.game import Game
from graftrl_multiagent.ledger import Columns
from graftrl_multiagent.lineup import Lineup, prefix
from graftrl_multiagent.players import LearningPlayer, ModulePlayer, Player, ScriptedPlayer, Seat
from graftrl_multiagent.scripts import random_action


class Episode(NamedTuple):
    combined: float
    """The sum of the returns of the agents whose policies are trained, or of all if there is none."""
    length: int
    policies: dict[str, float]
    """The mean return of each policy's agents."""


@dataclass(eq=False)
class Table:
    """One env and the episode that it is in."""

    index: int
    game: Game
    rng: np.random.Generator
    playing: bool = False
    episodes_left: float = math.inf
    seats: dict[Any, Seat] = field(default_factory=dict)
    actions: dict[Any, Any] = field(default_factory=dict)
    scores: dict[str, list[float]] = field(default_factory=dict)
    """For each policy, the sum of the returns of its agents that have finished, and their number."""
    side: tuple[str, bool] | None = None
    """Against a past version: the name that plays the present one, and whether it is a prefix or an agent's."""
    env_state: Any = None


class Arena:
    """With `info_columns` of None nothing is recorded, as in an evaluation."""

    def __init__(
        self, games: Sequence[Game], lineup: Lineup, context: graftrl.Context, info_columns: tuple[str, ...] | None
    ) -> None:
        self.steps = 0
        self.finished: list[Episode] = []
        self.past_share = 0.0
        self._lineup = lineup
        self._rng = np.random.default_rng(context.seed("players"))
        self._tables = [Table(i, game, np.random.default_rng(context.seed(f"env {i}"))) for i, game in enumerate(games)]
        self._central = any(member.extra["central"] for member in lineup.members.values())
        self._trained = [name for name in lineup.members if not lineup.settings[name].frozen]
        self._players: dict[tuple[str, bool], Player] = {}
        for name, own in lineup.settings.items():
            expected, member = len(games) * max(lineup.starting[name], 1), lineup.members.get(name)
            if member is None:
                script = own.script if callable(own.script) else random_action
                self._players[name, False] = ScriptedPlayer(name, script, self._rng)
            elif own.frozen or info_columns is None:
                self._players[name, False] = ModulePlayer(name, member, expected)
            else:
                self._players[name, False] = LearningPlayer(name, member, expected, info_columns)
                self._players[name, True] = ModulePlayer(name, member, expected, past=True)
        self._scripted = [player for player in self._players.values() if isinstance(player, ScriptedPlayer)]
        self.learning = {p.name: p for p in self._players.values() if isinstance(p, LearningPlayer)}
        self._casts: dict[bool, tuple[graftrl.MultiRLModule, list[tuple[graftrl.Actor, list[ModulePlayer]]]]] = {}

    def cast(
        self, module: graftrl.MultiRLModule, accelerator: Any = None, deterministic: bool = False, past: bool = False
    ) -> None:
        """Let `module` play the policies, or their past versions. Call it again when its weights have changed."""
        players = [p for p in self._players.values() if isinstance(p, ModulePlayer) and p.past == past]
        if past not in self._casts or self._casts[past][0] is not module:
            together = type(module).share is not graftrl.MultiRLModule.share
            groups = [players] if together else [[player] for player in players]
            names = ["acting" if together else f"acting as {group[0].name}" for group in groups]
            actors = [graftrl.Actor(module, accelerator, deterministic, name) for name in names]
            self._casts[past] = module, list(zip(actors, groups, strict=True))
        for player in players:
            state = module[player.name].initial_state()
            player.initial_state = None if state is None else tree.map(lambda s: s.numpy(force=True)[None], state)

    def play(self, steps: int | None = None, episodes: int | None = None) -> None:
        """Take `steps` in each env, or give each its share of whole `episodes`, so that short ones are not favoured."""
        tables = self._tables
        for table in tables:
            table.episodes_left = math.inf if episodes is None else len(range(table.index, episodes, len(tables)))
        if not any(table.playing for table in tables):
            for table in tables:
                self._begin(table)
            self._gather()
        groups = [group for _, cast in self._casts.values() for group in cast]
        while steps != 0 and (tables := [table for table in tables if table.playing]):
            self._act(groups)
            for table in tables:
                actions, table.actions = table.actions, {}
                table.game.step(actions)
                if not self._hear(table):
                    self._finish(table)
                    self._begin(table)
                elif episodes is not None and table.game.length > graftrl.MAX_EPISODE_STEPS:
                    raise GraftError(
                        f"An episode has gone on for over {graftrl.MAX_EPISODE_STEPS:,} steps. "
                        "Give the env a time limit, such as env_kwargs.max_cycles=N."
                    )
            self._gather()
            self.steps += len(tables)
            steps = None if steps is None else steps - 1

    def _act(self, groups: list[tuple[graftrl.Actor, list[ModulePlayer]]]) -> None:
        for actor, players in groups:
            if any([player.due for player in players]):  # noqa: C419 - a list is quicker than a generator here
                inputs = {player.name: player.inputs() for player in players}
                columns = actor(inputs, tuple([player.rows for player in players]))
                for player in players:
                    player.act(columns[player.name])
        for scripted in self._scripted:
            scripted.act()

    def _gather(self) -> None:
        for player in self._players.values():
            if player.due:
                player.gather()

    def _begin(self, table: Table) -> None:
        table.playing = table.episodes_left > 0
        if not table.playing:
            return
        table.game.reset(int(table.rng.integers(2**31)))
        table.side = None
        if self.past_share and self._rng.random() < self.past_share:
            env = table.game.env
            agents = [agent for agent in env.agents if self._lineup.policy_of(env, agent) in self._trained]
            teams = list(dict.fromkeys(map(prefix, agents)))
            sides = teams if len(teams) > 1 else list(map(str, agents))
            table.side = (sides[self._rng.integers(len(sides))], sides is teams) if sides else None
        self._hear(table)

    def _hear(self, table: Table) -> bool:
        """Pass an env's events to the players. Returns whether anyone is to act."""
        if self._central:
            table.env_state = tree.map(np.array, table.game.env.state())
        seats, goes_on = table.seats, False
        for agent, obs, info, reward, terminated, truncated in table.game.events:
            seat = seats.get(agent) or self._seat(table, agent)
            reward = float(reward)
            if not math.isfinite(reward):
                raise GraftError(f"The reward of {seat} is {reward}. Nothing has been trained on it.")
            seat.score += reward
            if terminated or truncated:
                seat.player.end(seat, obs, info, (reward, terminated, truncated))
                del seats[agent]
                if not seat.player.past:
                    total, count = table.scores.get(seat.player.name, (0.0, 0))
                    table.scores[seat.player.name] = [total + seat.score, count + 1]
            elif obs is None:
                raise GraftError(f"The agent {seat} is to act, but has no observation.")
            else:
                seat.player.turn(seat, obs, info, reward)
                goes_on = True
        return goes_on

    def _seat(self, table: Table, agent: Any) -> Seat:
        name, past = self._lineup.policy_of(table.game.env, agent), False
        if table.side is not None and name in self._trained:
            past = (prefix(agent) if table.side[1] else str(agent)) != table.side[0]
        seat = table.seats[agent] = Seat(agent, table, self._players[name, past])
        return seat

    def _finish(self, table: Table) -> None:
        scores, table.scores = table.scores, {}
        counted = [name for name in self._trained if name in scores] or scores
        means = {name: total / count for name, (total, count) in scores.items()}
        self.finished.append(Episode(sum(scores[name][0] for name in counted), table.game.length, means))
        table.episodes_left -= 1

    def cut(self) -> dict[str, Columns]:
        """The arrays of a rollout for each policy that has closed any decision."""
        waiting: dict[str, list[Seat]] = {name: [] for name in self.learning}
        for table in self._tables:
            for seat in table.seats.values():
                if seat.player.learns:
                    waiting[seat.player.name].append(seat)
        cuts = {name: player.cut(waiting[name]) for name, player in self.learning.items()}
        return {name: columns for name, columns in cuts.items() if columns is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "tables": [self._table_state(table) for table in self._tables],
            "ledgers": {name: player.ledger.state_dict() for name, player in self.learning.items()},
            "rows": {key: player.rows for key, player in self._players.items() if isinstance(player, ModulePlayer)},
        }

    def _table_state(self, table: Table) -> dict[str, Any]:
        state: dict[str, Any] = {"rng": table.rng.bit_generator.state, "playing": table.playing}
        if table.playing:
            state |= {"history": table.game.history(), "scores": dict(table.scores), "side": table.side}
            state["seats"] = {
                str(agent): (seat.player.name, seat.player.past, seat.score, seat.state, seat.row, seat.lane)
                for agent, seat in table.seats.items()
            }
        return state

    def restore(self, state: dict[str, Any], with_past: bool, whole_episodes: bool) -> bool:
        """Bring a new arena to a saved state by replaying the episodes. If that fails, the arena is of no use."""
        if len(state["tables"]) != len(self._tables) or state["ledgers"].keys() != self.learning.keys():
            return False
        self._rng.bit_generator.state = state["rng"]
        for name, ledger in state["ledgers"].items():
            self.learning[name].ledger.load_state_dict(ledger)
        for table, saved in zip(self._tables, state["tables"], strict=True):
            table.rng.bit_generator.state = saved["rng"]
            if saved["playing"] and (whole_episodes or not self._restore_table(table, saved, with_past)):
                return False
        for key, player in self._players.items():
            if isinstance(player, ModulePlayer):
                player.rows = state["rows"].get(key, 0)
                player.resume() if isinstance(player, LearningPlayer) else player.gather()
        return True

    def _restore_table(self, table: Table, saved: dict[str, Any], with_past: bool) -> bool:
        if (saved["side"] is not None and not with_past) or not table.game.replay(saved["history"]):
            return False
        env = table.game.env
        table.playing, table.scores, table.side = True, dict(saved["scores"]), saved["side"]
        table.env_state = tree.map(np.array, env.state()) if self._central else None
        agents = {str(agent): agent for agent in env.agents}
        for written, (name, past, *rest) in saved["seats"].items():
            if written not in agents or name != self._lineup.policy_of(env, agents[written]):
                return False
            table.seats[agents[written]] = Seat(agents[written], table, self._players[name, past], *rest)
        for agent, obs, info, *_ in table.game.due():
            table.seats[agent].player.wait(table.seats[agent], obs, info)
        return True
