"""A vector env as a stream of true transitions, whatever its autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from graftrl import spaces, tree
from graftrl.errors import GraftError
from graftrl.gym.in_process import InProcess
from graftrl.gym.making import AnyVectorEnv
from graftrl.gym.scores import Scores
from graftrl.gym.workers import Workers
from graftrl.spaces import MASK


class EnvStream:
    """`now` is what the policy sees: `obs`, and `action_mask` if there is one. `step` gives the rest of a row."""

    def __init__(
        self,
        env: AnyVectorEnv,
        seeds: Sequence[int],
        info_columns: Sequence[str] = (),
        observed_info: Sequence[str] = (),
    ) -> None:
        self.env = env
        self.count = env.num_envs
        self.tracked = isinstance(env, InProcess | Workers)
        if "autoreset_mode" not in env.metadata:
            raise GraftError("The vector env must say how it resets, in metadata['autoreset_mode'].")
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._info_columns, self._observed_info = info_columns, observed_info
        self._leaves = spaces.nest(env.single_observation_space, "observation")
        self._dtypes = tree.map(lambda leaf: np.dtype(spaces.stored_dtype(leaf)), self._leaves)
        self._nested = isinstance(self._leaves, dict | tuple)
        self._ranged = [(path, leaf) for path, leaf in tree.items(self._leaves) if hasattr(leaf, "start")]
        self._layout = spaces.MaskLayout(env.single_action_space)
        self._mask_in_obs = isinstance(self._leaves, dict) and MASK in self._leaves
        self._mask_method = None if self.tracked else _mask_method(env)
        self._masked: bool | None = None
        self._everyone = np.ones(self.count, bool)
        self.steps = 0
        """The transitions so far, by which errors name a step."""
        self._episodes_left: np.ndarray | None = None
        self.finished: list[tuple[float, int]] = []
        """The return and length of each episode that has ended, until someone clears the list."""
        self.reset(seeds)
        self.spaces = spaces.Spaces(env.single_observation_space, env.single_action_space, bool(self._masked))

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        one_each = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        obs, info = self.env.reset(seed=seeds if seeds is None or one_each else seeds[0])  # type: ignore[arg-type]
        if self._masked is None:
            self._masked = self._mask_in_obs or MASK in info or self._mask_method is not None
        self.now = self._view(obs, info, needed=self._everyone)
        self._scores = Scores(np.zeros(self.count), np.zeros(self.count, np.int64))
        self._live = self._everyone
        self._fresh = True

    def share_out(self, episodes: int) -> None:
        """Give each env its share of whole episodes. Taking the first to end would favour short ones."""
        if not self.tracked and not self._fresh:
            self.reset()
        self._episodes_left = (episodes + np.arange(self.count)[::-1]) // self.count
        self._live = self._episodes_left > 0
        if self.tracked:
            self.env.set_attr("episodes_left", self._episodes_left.tolist())  # type: ignore[attr-defined]

    @property
    def spent(self) -> bool:
        return self._episodes_left is not None and not np.count_nonzero(self._episodes_left)

    @property
    def longest(self) -> int:
        """The steps so far of the longest episode in progress."""
        return int(self._scores.totals()[1].max())

    def unfinished(self) -> list[tuple[float, int]]:
        """The return and length so far of each episode that is still being played."""
        returns, lengths = self._scores.totals()
        return list(zip(returns[self._live].tolist(), lengths[self._live].tolist(), strict=True))

    def step(self, actions: Any) -> dict[str, Any]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        valid = self._live
        if not self.tracked:  # Another's vector env may reuse its arrays, and pay on a step that is no transition.
            reward = np.where(valid, reward, 0).astype(np.float64)
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        row = {"reward": reward, "terminated": terminated, "truncated": truncated, "valid": valid}
        done = terminated | truncated if _any(terminated) or _any(truncated) else None
        self._fresh = False
        self._scores.add(reward, valid)
        self.steps += self.count if valid is self._everyone else int(np.count_nonzero(valid))
        for name in self._info_columns:
            row[name] = self._info_column(name, info, valid, done)
        after = self.now = self._view(obs, info, needed=self._everyone if done is None else ~done)
        if self._resets_next_step:
            self._live = self._everyone if self._episodes_left is None else self._episodes_left > 0
        if done is not None:
            after = self._end_episodes(done, info, valid)
        row["next_obs"] = after["obs"]
        if self._masked:
            row["next_" + MASK] = after[MASK]
        return row

    def _end_episodes(self, done: np.ndarray, info: dict[str, Any], valid: np.ndarray) -> dict[str, Any]:
        """Part the last view of the episodes that ended, which is returned, from the first of the next."""
        after = tree.map(np.ndarray.copy, self.now)
        ended = done & valid
        self.finished += self._scores.end(ended)
        if self._episodes_left is not None:
            self._episodes_left -= ended
            self._live = self._episodes_left > 0
        if self._mode is AutoresetMode.SAME_STEP:
            for i in done.nonzero()[0]:
                final = info["final_obs"][i]
                tree.map(lambda rows, value, i=i: rows.__setitem__(i, value), after["obs"], final)
                if self._masked:
                    mask = final[MASK] if self._mask_in_obs else _of_env(info.get("final_info", {}), MASK, i)
                    after[MASK][i] = True if mask is None else self._layout.flatten(mask)
        elif self._mode is AutoresetMode.DISABLED:
            first = self._view(*self.env.reset(options={"reset_mask": done.copy()}), needed=done)
            tree.map(lambda rows, new: rows.__setitem__(done, new[done]), self.now, first)
        else:
            self._live = self._live & ~done  # Their next step is the reset, which is no transition.
            if self._masked:
                self.now[MASK][done] = True
        return after  # type: ignore[no-any-return]

    def _stored(self, obs: Any) -> Any:
        return tree.map(_copy_as, self._dtypes, obs) if self._nested else np.array(obs, self._dtypes)

    def _view(self, obs: Any, info: dict[str, Any], needed: np.ndarray) -> dict[str, Any]:
        view = {"obs": self._stored(obs)}
        for name in self._observed_info:
            view[name] = self._observed(name, info, needed)
        if not self._masked:
            if MASK in info:
                raise GraftError("The env's info has an action_mask now, but had none at reset.")
            return view
        if self._mask_in_obs:
            info = {MASK: obs[MASK]}
        elif MASK not in info and self._mask_method is not None:
            info = {MASK: np.array([self._layout.flatten(mask) for mask in self._mask_method()])}
        masks = info.get(MASK)
        given = info.get("_" + MASK, self._everyone) if masks is not None else ~self._everyone
        if (missing := needed & ~given).any():
            raise GraftError(f"Env {missing.argmax()} gave no action_mask in its info, as it did at first.")
        if isinstance(masks, np.ndarray) and masks.dtype != object and masks[0].size == self._layout.size:
            view[MASK] = spaces.to_flags(masks).reshape(self.count, -1)
        else:
            view[MASK] = np.ones((self.count, self._layout.size), bool)
            for i in given.nonzero()[0]:
                view[MASK][i] = self._layout.flatten(_of_env(info, MASK, i))
        view[MASK][~given] = True
        return view

    def _observed(self, name: str, info: dict[str, Any], needed: np.ndarray) -> Any:
        values = [_of_env(info, name, i) for i in range(self.count)]
        for i, value in enumerate(values):
            if value is None and needed[i]:
                raise GraftError(f"Env {i} gave no {name!r} in its info. Each reset and each step must give one.")
            if value is None:  # Nothing will act on this observation.
                values[i] = _of_env(self.now, name, i)
        return tree.gather(np.array, values)

    def _info_column(self, name: str, info: dict[str, Any], valid: np.ndarray, done: np.ndarray | None) -> np.ndarray:
        final = set(done.nonzero()[0]) if done is not None and self._mode is AutoresetMode.SAME_STEP else ()
        values = [_of_env(info.get("final_info", {}) if i in final else info, name, i) for i in range(self.count)]
        for i in valid.nonzero()[0]:
            if values[i] is None:
                raise GraftError(f"info_columns: env {i} gave no {name!r} in the info of a step.")
        filler = next((value for value in values if value is not None), None)
        return np.array([filler if value is None else value for value in values], np.float32)

    def check(self) -> None:
        """Refuse to act on a non-finite observation, or under a mask that allows nothing."""
        check_finite("observation", self.now["obs"], self._live, self.steps)
        if self._masked and (stuck := self._layout.dead_ends(self.now[MASK]) & self._live).any():
            raise GraftError(
                f"The action mask of env {stuck.argmax()} allows no action at step {self.steps:,}, "
                "though its episode has not ended."
            )

    def check_ranges(self, obs: Any) -> None:
        for path, leaf in self._ranged:
            spaces.check_range(leaf, tree.get(obs, path), "env's observation")

    def state_dict(self) -> dict[str, Any]:
        gone = isinstance(self.env, Workers) and self.env.closed
        histories = list(self.env.call("history")) if self.tracked and not gone else []  # type: ignore[attr-defined]
        returns, lengths = self._scores.totals()
        return {"histories": histories, "now": self.now, "returns": returns.copy(), "lengths": lengths.copy()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Bring the envs back by replaying their episodes. Returns whether each arrived where it had been."""
        if not self.tracked or len(state["histories"]) != self.count:
            return False
        self.env.set_attr("history_to_replay", state["histories"])  # type: ignore[attr-defined]
        reached = self.env.call("replay")  # type: ignore[attr-defined]
        if any(end is None for end in reached) or [score for _, score in reached] != state["returns"].tolist():
            return False
        obs = tree.gather(np.stack, [self._stored(obs) for obs, _ in reached])
        if not all(tree.leaves(tree.map(np.array_equal, obs, state["now"]["obs"]))):
            return False
        self.now, self._scores = state["now"], Scores(state["returns"].copy(), state["lengths"].copy())
        return True


def check_finite(what: str, values: Any, valid: np.ndarray, steps: int) -> None:
    """`valid` is `[N]` or `[T, N]`, and `steps` is the number of steps taken before its first row."""
    for leaf in [values] if isinstance(values, np.ndarray) else tree.leaves(values):
        if not spaces.all_finite(leaf):
            bad = (~np.isfinite(leaf).reshape(*valid.shape, -1).all(-1) & valid).ravel()
            if bad.any():
                row = int(bad.argmax())
                raise GraftError(
                    f"Env {row % valid.shape[-1]} gave a NaN or infinite {what} at step "
                    f"{steps + int(valid.ravel()[:row].sum()) + 1:,} of the run. Nothing has been trained on it."
                )


def _any(flags: np.ndarray) -> bool:
    """On a few flags, a search of their bytes takes a tenth of the time of `flags.any()`."""
    return True in flags.tobytes()


def _copy_as(dtype: Any, values: Any) -> np.ndarray:
    return np.array(values, dtype)


def _of_env(info: dict[str, Any], name: str, i: Any) -> Any:
    """One env's entry of a vector env's info, or None."""
    if name not in info or ("_" + name in info and not info["_" + name][i]):
        return None
    return tree.map(lambda rows: rows[i], info[name])


def _mask_method(env: Any) -> Any:
    if hasattr(env, "action_masks"):
        return env.action_masks
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return (lambda: inner.call("action_masks")) if all(inner.call("has_wrapper_attr", "action_masks")) else None
    return getattr(inner, "action_masks", None)
