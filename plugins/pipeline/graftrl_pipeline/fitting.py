"""Whether a stage's env fits the run's module."""

import dataclasses
from typing import Any

from gymnasium.spaces import Box, Dict, Space, Tuple

import graftrl


def check_fit(spaces: graftrl.Spaces, found: graftrl.Spaces) -> None:
    """Refuse an env that the module does not fit. A curriculum may move the bounds of its observations."""
    if _shapes(found.observation) == _shapes(spaces.observation):
        found = dataclasses.replace(found, observation=spaces.observation)
    spaces.check_same(found)


def _shapes(space: Space[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _shapes(inner) for key, inner in space.spaces.items()}
    if isinstance(space, Tuple):
        return [_shapes(inner) for inner in space.spaces]
    return (space.shape, space.dtype) if isinstance(space, Box) else space
