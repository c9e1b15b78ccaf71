"""A trained module as a function from the env's observations to the env's actions."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from graftrl import spaces, tree
from graftrl.batch import Batch
from graftrl.errors import GraftError
from graftrl.module import RLModule
from graftrl.spaces import MASK


class Policy:
    """Needs no env and holds no state of its own, so threads can share it."""

    def __init__(self, module: RLModule) -> None:
        self.module = module.eval()
        self._nest = spaces.nest(module.spaces.observation)
        self._nested = isinstance(self._nest, dict | tuple)
        unseen = [(key,) for key in (*module.config.critic_only, MASK)]
        self._leaves = [
            (path, leaf, leaf.shape, np.dtype(spaces.stored_dtype(leaf)), path[:1] not in unseen, _name(path))
            for path, leaf in tree.items(self._nest)
        ]
        self._action_nest, self._to_env = spaces.nest(module.spaces.action), module.actions.to_env
        self._layout = spaces.MaskLayout(module.spaces.action)
        on_cpu = module.device.type == "cpu"
        self._to_tensor = torch.from_numpy if on_cpu else functools.partial(torch.as_tensor, device=module.device)
        self._to_array = Tensor.numpy if on_cpu else functools.partial(Tensor.numpy, force=True)
        self.recurrent = module.initial_state() is not None

    def act(self, obs: Any, mask: Any = None, state: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation, or the actions for a batch, given as arrays or lists.

        A recurrent policy returns `(action, state)`. Pass that state to the next call, and None when an
        episode begins.
        """
        if self._nested:
            obs = self._as_one_nest(obs)
        if mask is None and isinstance(obs, dict):
            mask = obs.get(MASK)
        arrays, rows = self._observations(obs)
        batch: Batch = {"obs": arrays}
        if mask is not None or self.module.spaces.masked:
            batch[MASK] = self._masks(mask, rows)
        if self.recurrent:
            batch["state"] = self._states(state, rows)
        elif state is not None:
            raise GraftError("This policy is not recurrent, so it takes no state.")

        with torch.inference_mode():
            columns = self.module.act(tree.map(self._to_tensor, batch), deterministic)
            action = tree.map(self._to_array, self._to_env(columns["action"]))
        if MASK in batch:
            self._layout.check_obeyed(batch[MASK], tree.map(self._to_array, columns["action"]))
        if rows is None:
            action = tree.map(_single, self._action_nest, action)
        if not self.recurrent:
            return action
        state = tree.map(self._to_array, columns["next_state"])
        return action, tree.map(lambda part: part[0, ...], state) if rows is None else state

    def _as_one_nest(self, obs: Any) -> Any:
        if isinstance(obs, list) and obs and self._is_nested_like_the_space(obs[0]):
            obs = tree.gather(list, obs)
        if isinstance(self._nest, tuple) and isinstance(obs, tuple | list) and len(obs) != len(self._nest):
            raise GraftError(
                f"The observation has {len(obs)} parts, not {len(self._nest)}. A batch is a list of tuples."
            )
        return obs

    def _is_nested_like_the_space(self, obs: Any) -> bool:
        """Whether the first item of a list is a whole observation, rather than the first part of one."""
        nest = self._nest
        while isinstance(nest, tuple) and isinstance(obs, tuple) and len(obs) == len(nest):
            nest, obs = nest[0], obs[0]
        if isinstance(nest, dict):
            return isinstance(obs, dict)
        return nest is not self._nest and not isinstance(nest, tuple)

    def _observations(self, obs: Any) -> tuple[Any, int | None]:
        """The leaves as arrays with a row dimension, and the number of rows: None for one observation."""
        arrays: list[np.ndarray | None] = []
        counts = set()
        for path, leaf, shape, dtype, seen, name in self._leaves:
            if not seen:
                arrays.append(None)
                continue
            try:
                array = np.array(tree.get(obs, path), dtype)
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                raise GraftError(f"Cannot read the {name} as {leaf}: {error!r}") from None
            if not (single := array.shape == shape) and array.shape[1:] != shape:
                raise GraftError(f"The {name} has shape {array.shape}, not {shape} or a batch of that.")
            if not spaces.all_finite(array):
                raise GraftError(f"The {name} holds NaN or infinity.")
            spaces.check_range(leaf, array, name)
            counts.add(None if single else len(array))
            arrays.append(array[None] if single else array)
        if len(counts) > 1:
            raise GraftError("The parts of the observation have different numbers of rows.")
        rows = counts.pop()
        if not self._nested:
            return arrays[0], rows
        # What only the critic sees need not be given. Zeros stand in, for a module that reads it anyway.
        filled = [
            np.zeros((_count(rows), *shape), dtype) if array is None else array
            for array, (_, _, shape, dtype, _, _) in zip(arrays, self._leaves, strict=True)
        ]
        return tree.fill(self._nest, filled), rows

    def _masks(self, mask: Any, rows: int | None) -> np.ndarray:
        if mask is None:
            raise GraftError("This policy was trained with action masks. Give one, as act(obs, mask=...).")
        if rows is None:
            mask = [mask]
        elif isinstance(mask, dict):
            mask = [tree.map(lambda part, i=i: part[i], mask) for i in range(rows)]
        if len(mask) != _count(rows):
            raise GraftError(f"There are {rows} observations, but {len(mask)} masks.")
        masks = np.array([self._layout.flatten(row) for row in mask], bool).reshape(len(mask), self._layout.size)
        if self._layout.dead_ends(masks).any():
            raise GraftError("The mask allows no action.")
        return masks

    def _states(self, state: Any, rows: int | None) -> Any:
        def shaped(first: np.ndarray, given: Any) -> np.ndarray:
            array = np.array(given, first.dtype)
            wanted = first.shape if rows is None or state is None else (rows, *first.shape)
            if array.shape != wanted:
                raise GraftError(f"The state has shape {array.shape}, not {wanted}. Pass what `act` returned.")
            return np.broadcast_to(array, (_count(rows), *first.shape)).copy()

        initial = tree.map(lambda part: part.detach().cpu().numpy(), self.module.initial_state())
        return tree.map(shaped, initial, initial if state is None else state)


def _count(rows: int | None) -> int:
    return 1 if rows is None else rows


def _single(leaf: Any, action: np.ndarray) -> Any:
    return action.item() if isinstance(leaf, Discrete) else action[0, ...]


def _name(path: tree.Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)
