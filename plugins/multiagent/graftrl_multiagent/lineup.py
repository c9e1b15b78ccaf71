"""Which policy plays each agent, and the spaces that each policy's module is built for."""

import collections
import re
from typing import Any

from gymnasium.spaces import Dict, Space
from torch import nn

import graftrl
from graftrl import GraftError, Spaces
from graftrl.spaces import MASK
from graftrl_multiagent.config import AgentsConfig
from graftrl_multiagent.game import Game

OWN, STATE = "observation", "env_state"
"""With a central critic an observation is a Dict, with the env's state under the second key. One that was not a
Dict is under the first."""
_TAKEN = frozenset(dir(nn.ModuleDict()))


def prefix(agent: Any) -> str:
    """A name without its last number: `adversary` for `adversary_0`."""
    return re.sub(r"[\W_]*\d+$", "", str(agent)) or "agent"


class Lineup:
    """The policies are those of the env's `possible_agents`, or without that list, of its first agents."""

    def __init__(self, game: Game, config: AgentsConfig, seed: int, evaluating: bool = False) -> None:
        self._config, self._env = config, game.env
        game.reset(seed)
        agents = [*getattr(game.env, "possible_agents", ()), *game.env.agents]
        self._known = {agent: self._name(agent) for agent in agents}
        self.starting = collections.Counter(self._known[agent] for agent in game.env.agents)
        """How many agents each policy has as an episode begins."""
        self.settings = {name: config.policy(name) for name in self._known.values()}
        if hasattr(game.env, "possible_agents") and not (evaluating and config.eval_env):
            self._refuse_empty_seats()
        for name in () if evaluating else config.policies.keys() - self.settings.keys():
            raise GraftError(f"policies: no agent has the policy {name!r}. {graftrl.suggest(name, self.settings)}")
        self._first: dict[str, tuple[Any, Space[Any], Space[Any]]] = {}
        for agent, name in self._known.items():
            self._check_spaces(game.env, agent, name)
        masks = {self._known[event[0]]: MASK in event[2] for event in sorted(game.due(), key=lambda e: MASK in e[2])}
        self.members = {name: self._member(name, masks.get(name, any(masks.values()))) for name in self._first}
        """The spaces of each policy that is not scripted."""

    def spaces(self) -> Spaces:
        if all(self.settings[name].frozen for name in self.members):
            raise GraftError("Every policy is frozen or scripted, so there is nothing to train.")
        observation = Dict([(name, member.observation) for name, member in self.members.items()])
        action = Dict([(name, member.action) for name, member in self.members.items()])
        return Spaces(observation, action, assembly="graftrl/policies", members=self.members)

    def policy_of(self, env: Any, agent: Any) -> str:
        if agent in self._known:
            return self._known[agent]
        name = self._name(agent)  # Not remembered, since an env may never use a name twice.
        if name not in self.settings:
            raise GraftError(
                f"The agent {agent!r} has joined, and maps to {name!r}, which is none of the run's policies "
                f"({', '.join(self.settings)}). List it in the env's possible_agents, or change the mapping."
            )
        self._check_spaces(env, agent, name)
        return name

    def _name(self, agent: Any) -> str:
        mapping, seats = self._config.mapping, self._config.seats
        if matches := [start for start in seats if _begins(agent, start)]:
            name = seats[max(matches, key=len)]
        elif callable(mapping):
            name = mapping(agent)
            if not isinstance(name, str):
                raise GraftError(f"The mapping must give a policy's name, but for {agent!r} it gave {name!r:.80}.")
        else:
            name = "all" if mapping == "one" else prefix(agent) if mapping == "prefix" else str(agent)
        name = re.sub(r"[./]", "_", name)  # These part a policy's name from a setting's or a metric's.
        if not name or name in _TAKEN:
            raise GraftError(f"A policy cannot be called {name!r}. Choose another name with seats.{agent}=NAME.")
        return name

    def _refuse_empty_seats(self) -> None:
        for start in self._config.seats:
            if not any(_begins(agent, start) for agent in self._known):
                advice = graftrl.suggest(start, map(str, self._known))
                raise GraftError(f"seats: no agent's name begins with {start!r}. {advice}")

    def _check_spaces(self, env: Any, agent: Any, name: str) -> None:
        if self.settings[name].script is not None:
            return
        mine = env.observation_space(agent), env.action_space(agent)
        other, *theirs = self._first.setdefault(name, (agent, *mine))
        for kind, one, another in zip(("observation", "action"), theirs, mine, strict=True):
            if one is not another and one != another:
                raise GraftError(
                    f"The agents {other!r} and {agent!r} share the policy {name!r}, but their {kind} spaces are "
                    f"{one} and {another}. Part them, with mapping=each or seats.{agent}=NAME."
                )

    def _member(self, name: str, mask_in_info: bool) -> Spaces:
        _, observation, action = self._first[name]
        config, own = self._config, self.settings[name]
        keyed = isinstance(observation, Dict)
        parts = dict(observation.spaces) if isinstance(observation, Dict) else {OWN: observation}
        central = config.central_critic and own.central_critic
        if central:
            if not hasattr(self._env, "state_space"):
                raise GraftError("central_critic needs an env with state() and state_space, and this has none.")
            if STATE in parts:
                raise GraftError(f"central_critic needs the key {STATE!r}, which the observation already has.")
            observation = Dict([*parts.items(), (STATE, self._env.state_space)])
        masked = (MASK in parts or mask_in_info) and graftrl.spaces.MaskLayout(action).size > 0
        extra = {
            "central": central,
            "wrapped": central and not keyed,
            "shared_size": config.shared_size if config.shared_encoder and own.shared_encoder else None,
        }
        return Spaces(observation, action, masked, "graftrl/agent", extra)


def _begins(agent: Any, start: str) -> bool:
    """`player_1` begins `player_1_left`, but not `player_10`."""
    name = str(agent)
    return name.startswith(start) and not (start[-1:].isdigit() and name[len(start) :][:1].isdigit())
