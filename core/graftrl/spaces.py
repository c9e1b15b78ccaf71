"""Which Gymnasium spaces are served, how their values are stored, and how the spaces are saved."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from graftrl import tree
from graftrl.errors import GraftError

MASK = "action_mask"


@dataclass(frozen=True)
class Spaces:
    """All that a module needs to know of its env. It is saved with the weights."""

    observation: Space[Any]
    action: Space[Any]
    masked: bool = False
    policy: str = "graftrl/gym"
    """The registered part that `load_policy` wraps the module in."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Whatever else a collector tells its modules and policies, as plain data and arrays."""
    assembly: str = "graftrl/single"
    """The registered part that makes the module, learner and buffer."""
    members: dict[str, "Spaces"] = field(default_factory=dict)
    """The spaces of each member of a `MultiRLModule`."""

    def __post_init__(self) -> None:
        nest(self.observation, "observation")
        nest(self.action, "action")

    def check_same(self, found: "Spaces") -> None:
        """Refuse an env that a module built for these spaces does not fit."""
        for name in self.members.keys() & found.members.keys():
            self.members[name].check_same(found.members[name])
        for name in ("observation", "action", "masked"):
            if (mine := getattr(self, name)) != (theirs := getattr(found, name)):
                raise GraftError(f"The policy was made for {name}={mine}, but this env has {name}={theirs}.")

    def dump(self) -> dict[str, Any]:
        members = {name: member.dump() for name, member in self.members.items()}
        return vars(self) | {"observation": _dump(self.observation), "action": _dump(self.action), "members": members}

    @classmethod
    def parse(cls, dumped: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {name: _parse(dumped[name]) for name in ("observation", "action")}
        parsed["members"] = {name: cls.parse(member) for name, member in dumped["members"].items()}
        return cls(**dumped | parsed)


def nest(space: Space[Any], where: str = "space") -> Any:
    """A space as plain dicts and tuples, with Box, Discrete, MultiDiscrete and MultiBinary as the leaves."""
    if isinstance(space, Dict) and space.spaces:
        return {key: nest(inner, f"{where}[{key!r}]") for key, inner in space.spaces.items()}
    if isinstance(space, Tuple) and space.spaces:
        return tuple(nest(inner, f"{where}[{i}]") for i, inner in enumerate(space.spaces))
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary) and 0 not in (space.shape or ()):
        return space
    raise GraftError(
        f"The {where} is {type(space).__name__} ({space!r:.80}), which graftrl cannot serve. It takes Box, "
        "Discrete, MultiDiscrete and MultiBinary, and Dict and Tuple of those, none of them empty."
    )


def stored_dtype(leaf: Space[Any]) -> type[np.generic]:
    """How a batch holds an observation: real numbers as float32, bytes as they are, the rest as int64."""
    if np.issubdtype(leaf.dtype, np.floating):
        return np.float32
    return np.uint8 if isinstance(leaf, Box) and leaf.dtype == np.uint8 else np.int64


def choices(leaf: Space[Any]) -> Any:
    """How many values each entry of a discrete space can take, in the space's shape. None for a Box."""
    if isinstance(leaf, MultiBinary):
        return np.full(leaf.shape, 2)
    if isinstance(leaf, Discrete | MultiDiscrete):
        return np.asarray(leaf.n if isinstance(leaf, Discrete) else leaf.nvec, np.int64)
    return None


class MaskLayout:
    """A mask is one flag for each value of each discrete action, joined in the action space's order."""

    def __init__(self, action_space: Space[Any]) -> None:
        self._leaves = [item for item in tree.items(nest(action_space)) if not isinstance(item[1], Box)]
        sizes = [int(size) for _, leaf in self._leaves for size in choices(leaf).flat]
        self.size = sum(sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])

    def flatten(self, mask: Any) -> np.ndarray:
        """One env's mask, written flat or nested as the action space is."""
        nested = isinstance(mask, dict) or (isinstance(mask, tuple | list) and any(m is None for m in mask))
        try:
            flat = _join([tree.get(mask, path) for path, _ in self._leaves] if nested else mask)
        except (KeyError, IndexError) as error:
            raise GraftError(f"The action mask has no entry {error}, which the action space has.") from None
        if flat.size != self.size:
            raise GraftError(
                f"The action mask has {flat.size} flags, but the discrete actions have {self.size} values."
            )
        return flat

    def dead_ends(self, masks: np.ndarray) -> np.ndarray:
        """Which rows of `[N, size]` leave some action with no value to take."""
        return ~np.asarray(np.logical_or.reduceat(masks, self._starts, axis=1).all(1))

    def check_obeyed(self, masks: np.ndarray, action: Any) -> None:
        """Refuse `[N, ...]` actions, in the module's units, of which the masks forbid one."""
        chosen = [tree.get(action, path).reshape(len(masks), -1) for path, _ in self._leaves]
        places = self._starts + (chosen[0] if len(chosen) == 1 else np.concatenate(chosen, 1))
        allowed = masks[np.arange(len(masks))[:, None], places]
        if not allowed.all() and (~allowed.all(1) & ~self.dead_ends(masks)).any():
            raise GraftError(
                "The module chose an action that the mask forbids. Make its dist with "
                "`self.distribution(logits, batch)`, or apply batch['action_mask'] to the logits yourself."
            )


def to_flags(mask: Any) -> np.ndarray:
    """A boolean copy of a mask of 0s and 1s."""
    given = np.asarray(mask)
    flags = given.astype(bool)
    if given.dtype != bool and (flags != given).any():
        raise GraftError("An action mask must hold 1 (or True) for a legal action and 0 for any other.")
    return flags


def all_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    # Python adds up a few numbers sooner than NumPy starts to.
    return (values.size <= 32 and math.isfinite(sum(values.ravel().tolist()))) or bool(np.isfinite(values).all())


def check_range(leaf: Any, values: np.ndarray, name: str) -> None:
    """Refuse values outside a Discrete or MultiDiscrete space, which would encode as nothing at all."""
    if hasattr(leaf, "start") and ((values < leaf.start) | (values - leaf.start >= choices(leaf))).any():
        raise GraftError(f"The {name} is outside its space, {leaf}.")


def _join(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_join(part) for part in mask])
    return to_flags(mask).ravel()


def _dump(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [(key, _dump(inner)) for key, inner in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [_dump(inner) for inner in space.spaces]}
    if isinstance(space, Box):
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": str(space.dtype)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    assert isinstance(space, Discrete | MultiDiscrete)
    kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
    return {
        "type": kind,
        "n": choices(space).tolist(),
        "start": space.start.tolist(),
        "dtype": str(space.dtype),
    }


def _parse(dumped: dict[str, Any]) -> Space[Any]:
    match dumped["type"]:
        case "Dict":
            return Dict([(key, _parse(inner)) for key, inner in dumped["spaces"]])
        case "Tuple":
            return Tuple([_parse(inner) for inner in dumped["spaces"]])
        case "Box":
            return Box(dumped["low"], dumped["high"], dtype=dumped["dtype"])
        case "MultiBinary":
            return MultiBinary(dumped["n"])
        case "Discrete":
            return Discrete(dumped["n"], start=dumped["start"], dtype=dumped["dtype"])
    return MultiDiscrete(dumped["n"], start=dumped["start"], dtype=dumped["dtype"])
