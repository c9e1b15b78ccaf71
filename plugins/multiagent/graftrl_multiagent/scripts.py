"""Scripted policies: functions from a `Turn` to an action in the env's units."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space

import graftrl
from graftrl import spaces, tree


class Turn(NamedTuple):
    """What a script is given. If it draws only from `rng`, the run repeats and resumes exactly."""

    agent: Any
    obs: Any
    mask: Any
    """As the env gave it, or None."""
    action_space: Space[Any]
    rng: np.random.Generator


def random_action(turn: Turn) -> Any:
    """Any legal action, each as likely as any other."""
    layout = spaces.MaskLayout(turn.action_space)
    flags = np.ones(layout.size, bool) if turn.mask is None else layout.flatten(turn.mask)

    def choose(count: int) -> int:
        nonlocal flags
        legal, flags = flags[:count].nonzero()[0], flags[count:]
        if not len(legal):
            raise graftrl.GraftError(f"The action mask of {turn.agent!r} allows no action on its turn.")
        return int(legal[turn.rng.integers(len(legal))])

    def draw(leaf: Space[Any]) -> Any:
        if isinstance(leaf, Box):
            return Box(leaf.low, leaf.high, dtype=leaf.dtype.type, seed=turn.rng).sample()
        counts = spaces.choices(leaf)
        chosen = np.reshape([choose(count) for count in counts.flat], counts.shape)
        return np.asarray(chosen + getattr(leaf, "start", 0), leaf.dtype)[()]

    return tree.map(draw, spaces.nest(turn.action_space))
