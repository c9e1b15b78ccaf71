"""Players: each gathers the agents of one policy whose turn it is, across all envs, and acts for them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import graftrl
from graftrl import GraftError, spaces, tree
from graftrl.spaces import MASK
from graftrl_multiagent.ledger import Columns, Ledger
from graftrl_multiagent.lineup import OWN, STATE
from graftrl_multiagent.scripts import Turn

if TYPE_CHECKING:
    from graftrl_multiagent.arena import Table


@dataclass(slots=True, eq=False)
class Seat:
    """An agent, from its first event until its episode ends."""

    agent: Any
    table: "Table"
    player: "Player"
    score: float = 0.0
    state: Any = None
    row: int = -1
    lane: int = -1

    def __str__(self) -> str:
        return f"{self.agent!r} in env {self.table.index}, at step {self.table.game.length:,} of its episode,"


class Player:
    learns = False

    def __init__(self, name: str, past: bool = False) -> None:
        self.name, self.past = name, past
        self.due: list[Seat] = []
        self._seen: list[Any] = []
        self._masks: list[Any] = []

    def wait(self, seat: Seat, obs: Any, info: dict[str, Any]) -> None:
        """Put an agent among those that act next."""
        self.due.append(seat)
        self._seen.append(obs)
        self._masks.append(_mask(obs, info))

    def turn(self, seat: Seat, obs: Any, info: dict[str, Any], reward: float) -> None:
        self.wait(seat, obs, info)

    def end(self, seat: Seat, obs: Any, info: dict[str, Any], outcome: tuple[float, bool, bool]) -> None:
        """An agent's episode is over."""

    def gather(self) -> None:
        """All envs have told their events."""

    def _hand_out(self, actions: list[Any]) -> None:
        for seat, action in zip(self.due, actions, strict=False):
            seat.table.actions[seat.agent] = action
        self.due, self._seen, self._masks = [], [], []


class ScriptedPlayer(Player):
    def __init__(self, name: str, script: Any, rng: np.random.Generator) -> None:
        super().__init__(name)
        self._script, self._rng = script, rng

    def act(self) -> None:
        actions = []
        for seat, obs, mask in zip(self.due, self._seen, self._masks, strict=True):
            space = seat.table.game.env.action_space(seat.agent)
            actions.append(self._script(Turn(seat.agent, obs, mask, space, self._rng)))
            if actions[-1] is None:
                raise GraftError(f"The script of the policy {self.name!r} returned no action.")
        self._hand_out(actions)


class ModulePlayer(Player):
    """Acts through a module, on a number of rows that seldom changes, since a capture holds for one size."""

    def __init__(self, name: str, member: graftrl.Spaces, expected: int, past: bool = False) -> None:
        super().__init__(name, past)
        self.rows = 0
        self.initial_state: Any = None
        """A recurrent module's, as `[1, ...]` arrays."""
        self._expected = expected
        self._masked, self._central, self._wrapped = member.masked, member.extra["central"], member.extra["wrapped"]
        self._nest = spaces.nest(member.observation)
        self._leaves = [(path, leaf.shape, spaces.stored_dtype(leaf)) for path, leaf in tree.items(self._nest)]
        self._layout = spaces.MaskLayout(member.action)
        self._inputs: Columns = {}
        self._now: Columns = {}

    def gather(self) -> None:
        if not self.due:
            return
        seen = list(map(self._with_state, self.due, self._seen)) if self._central else self._seen
        self._now = self._view(self.due, seen, self._masks)
        if self._masked and (stuck := self._layout.dead_ends(self._now[MASK])).any():
            raise GraftError(f"The action mask of {self.due[stuck.argmax()]} allows no action.")

    def _with_state(self, seat: Seat, obs: Any) -> Any:
        return ({OWN: obs} if self._wrapped else obs) | {STATE: seat.table.env_state}

    def _view(self, seats: list[Seat], seen: list[Any], masks: list[Any]) -> Columns:
        arrays = [self._stack(seats, seen, *leaf) for leaf in self._leaves]
        view = {"obs": tree.fill(self._nest, arrays) if isinstance(self._nest, dict | tuple) else arrays[0]}
        if self._masked:
            anything = np.ones(self._layout.size, bool)
            view[MASK] = np.array([anything if mask is None else self._layout.flatten(mask) for mask in masks])
        elif self._layout.size:
            for seat, mask in zip(seats, masks, strict=True):
                if mask is not None:
                    raise GraftError(f"The info of {seat} has an action_mask, but its policy had none at reset.")
        return view

    def _stack(self, seats: list[Seat], seen: list[Any], path: tree.Path, shape: Any, dtype: Any) -> np.ndarray:
        try:
            array = np.array([tree.get(obs, path) for obs in seen] if path else seen, dtype)
            if array.shape[1:] != shape:
                fault = f"has shape {array.shape[1:]}, not its space's {shape}"
            elif dtype is np.float32 and np.count_nonzero(np.isfinite(array)) < array.size:
                fault = "holds NaN or infinity. Nothing has been trained on it"
            else:
                return array
        except (LookupError, TypeError, ValueError) as error:
            fault = f"does not fit its space: {error!r}"
        for seat, obs in zip(seats, seen, strict=True) if len(seats) > 1 else ():
            self._stack([seat], [obs], path, shape, dtype)  # Finds the one at fault.
        raise GraftError(f"The observation{''.join(f'[{key!r}]' for key in path)} of {seats[0]} {fault}.")

    def inputs(self) -> Columns:
        """What the module acts on. Rows past those that are due hold older ones, and are ignored."""
        count = len(self.due)
        if max(count, 1) > self.rows:
            padded = graftrl.bucket(count or self._expected)
            self.rows, self._inputs = min(padded, self._expected) if count <= self._expected else padded, {}
        if not self._inputs:
            blank = [np.zeros((self.rows, *shape), dtype) for _, shape, dtype in self._leaves]
            self._inputs = {"obs": tree.fill(self._nest, blank)}
            if self._masked:
                self._inputs[MASK] = np.ones((self.rows, self._layout.size), bool)
            if self.initial_state is not None:
                self._inputs["state"] = tree.map(lambda first: first.repeat(self.rows, 0), self.initial_state)
        if count:
            if self.initial_state is not None:
                states = [self.initial_state if seat.state is None else seat.state for seat in self.due]
                self._now = self._now | {"state": tree.gather(np.concatenate, states)}
            tree.map(_fill, self._now, self._inputs)
        return self._inputs

    def act(self, columns: Columns) -> None:
        """Hand out what the module chose."""
        actions = columns.pop("env_action")
        if self.initial_state is not None:
            for i, seat in enumerate(self.due):
                seat.state = tree.map(lambda rows, i=i: rows[i : i + 1], columns["next_state"])
        if not isinstance(actions, np.ndarray):
            self._hand_out([tree.map(lambda rows, i=i: rows[i], actions) for i in range(len(self.due))])
        else:
            self._hand_out(actions.tolist() if actions.ndim == 1 and actions.dtype == np.int64 else list(actions))


class LearningPlayer(ModulePlayer):
    """Also keeps its decisions in a ledger."""

    learns = True

    def __init__(self, name: str, member: graftrl.Spaces, expected: int, info_columns: tuple[str, ...]) -> None:
        super().__init__(name, member, expected)
        self.ledger = Ledger(expected)
        self._info_columns = info_columns
        self._ended: tuple[list[Seat], list[Any], list[Any]] = [], [], []

    def turn(self, seat: Seat, obs: Any, info: dict[str, Any], reward: float) -> None:
        ledger = self.ledger
        if seat.row < 0:
            seat.lane = ledger.take_lane()
        else:
            ledger.closed.append((seat.row, seat.lane, reward, False, False, ledger.rows))
            if self._info_columns:
                self._keep_info(seat, info)
        seat.row = ledger.rows
        ledger.rows += 1
        self.wait(seat, obs, info)

    def end(self, seat: Seat, obs: Any, info: dict[str, Any], outcome: tuple[float, bool, bool]) -> None:
        if seat.row < 0:  # It never had a turn.
            return
        seats, seen, masks = self._ended
        self.ledger.closed.append((seat.row, seat.lane, *outcome, seat.row if obs is None else ~len(seats)))
        self.ledger.free_lane(seat.lane)
        if self._info_columns:
            self._keep_info(seat, info)
        if obs is not None:
            mask = _mask(obs, info)
            seats.append(seat)
            seen.append(self._with_state(seat, obs) if self._central else obs)
            masks.append(None if mask is None or not self._masked else self._layout.flatten(mask))

    def _keep_info(self, seat: Seat, info: dict[str, Any]) -> None:
        for name in self._info_columns:
            if name not in info or not np.isfinite(info[name]).all():
                raise GraftError(f"info_columns: the info of {seat} has no finite {name!r}.")
        self.ledger.infos.append({name: np.array(info[name], np.float32) for name in self._info_columns})

    def gather(self) -> None:
        super().gather()
        if self.due:
            self.ledger.views.append(self._now)

    def resume(self) -> None:
        """Like `gather`, for views that the ledger has already."""
        super().gather()

    def act(self, columns: Columns) -> None:
        if count := len(self.due):
            super().act(columns)
            acted = tree.map(lambda column: column[:count], columns) if count < self.rows else columns
            self.ledger.acted.append(acted if self.initial_state is None else acted | {"state": self._now["state"]})

    def cut(self, seats: list[Seat]) -> Columns | None:
        """The rollout so far. Decisions of these `seats` that await their successors carry over to the next."""
        seats = sorted(seats, key=lambda seat: seat.row)
        columns = self.ledger.cut(self._view(*self._ended) if self._ended[0] else None, [seat.row for seat in seats])
        if columns is not None:
            self._ended = [], [], []
            for row, seat in enumerate(seats):
                seat.row = row
        return columns


def _mask(obs: Any, info: dict[str, Any]) -> Any:
    return obs[MASK] if isinstance(obs, dict) and MASK in obs else info.get(MASK)


def _fill(rows: np.ndarray, room: np.ndarray) -> None:
    room[: len(rows)] = rows
