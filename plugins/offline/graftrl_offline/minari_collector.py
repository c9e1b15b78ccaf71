"""Rollouts from a Minari dataset, and evaluation on the env that it came from."""

import contextlib
import functools
import json
import os
import zlib
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import minari
import numpy as np
import pydantic
from gymnasium.spaces import Box, Discrete, Space
from minari.dataset.minari_storage import MinariStorage

import graftrl
from graftrl import GraftError, tree
from graftrl.spaces import MASK, MaskLayout, choices, nest, stored_dtype
from graftrl_offline.log_collector import LogCollector
from graftrl_offline.store import Columns, EpisodeStore, select

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AssertionError, NotImplementedError)


def _dataset_folder(written: Any) -> Any:
    """The folder that a path, the id of a local dataset, or a whole `MinariDataset` stands for."""
    if isinstance(written, minari.MinariDataset):
        whole = np.array_equal(written.episode_indices, np.arange(written.storage.total_episodes))
        return written.storage.data_path if whole else written
    if not isinstance(written, str | os.PathLike):
        raise ValueError("expected the folder or the id of a Minari dataset")
    path = Path(written).expanduser()
    by_id = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser() / path
    return by_id if not path.exists() and by_id.exists() else path


def optional_env(env: Any) -> Any:
    """The setting `env` as the Gymnasium collector takes it, or None."""
    return None if env in (None, "none") else graftrl.GymCollector.Config.checked({"env": env}).env


class MinariCollector(LogCollector):
    """Whole episodes from a Minari dataset, which is held in memory."""

    class Config(LogCollector.Config):
        data: Annotated[Any, pydantic.BeforeValidator(_dataset_folder)]
        """A dataset's folder, the id of one that is on this machine, or a MinariDataset."""
        env: Any = None
        """The env to evaluate on; none means the dataset's own, if Gymnasium has it registered."""
        env_kwargs: dict[str, Any] = {}
        """Keyword arguments for making that env."""
        wrappers: Annotated[tuple[graftrl.Reference, ...], graftrl.Listed] = ()
        """Functions from an env to an env, applied in order."""

        @pydantic.field_validator("env")
        @classmethod
        def _as_gym_takes_it(cls, env: Any) -> Any:
            return optional_env(env)

    config: Config

    @functools.cached_property
    def _dataset(self) -> minari.MinariDataset:
        if isinstance(path := self.config.data, minari.MinariDataset):
            return path
        folder = path / "data" if (path / "data").is_dir() else path
        if not (folder / "metadata.json").is_file():
            raise GraftError(f"There is no table or Minari dataset at {path}. Nothing is downloaded.")
        try:
            # Without them Minari makes the env, which imports whatever code the dataset names.
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise ValueError("its metadata does not state its spaces")
            return minari.MinariDataset(folder)
        except _UNREADABLE as error:
            raise GraftError(f"Cannot read the Minari dataset {path}: {error!r}") from None

    @functools.cached_property
    def _rows(self) -> Columns:
        dataset, episodes = self._dataset, []
        name = dataset.storage.data_path
        try:
            for episode in dataset.iterate_episodes():
                episodes.append(_transitions(episode, dataset, f"{name}, episode {episode.id}"))
                if episodes[-1].keys() != episodes[0].keys():
                    raise GraftError(f"{name}, episode {episode.id}: only some episodes have an {MASK}.")
        except _UNREADABLE as error:
            raise GraftError(f"Cannot read episode {len(episodes)} of {name}: {error!r}") from None
        if not episodes:
            raise GraftError(f"{name} has no episodes.")
        rows: Columns = tree.gather(np.concatenate, episodes)
        return rows

    @property
    def spaces(self) -> graftrl.Spaces:
        dataset, spec = self._dataset, self._dataset.env_spec
        extra = {}
        if spec is not None and not spec.additional_wrappers:
            kwargs = json.loads(spec.to_json())["kwargs"] | {"max_episode_steps": spec.max_episode_steps}
            kwargs.pop("render_mode", None)
            extra = {"env": spec.id, "env_kwargs": kwargs}
        return graftrl.Spaces(dataset.observation_space, dataset.action_space, MASK in self._rows, extra=extra)

    def load(self) -> EpisodeStore:
        return EpisodeStore(self._rows)

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        columns = tree.leaves((self._rows["action"], self._rows["reward"]))
        return "-".join(f"{zlib.crc32(column.tobytes()):x}" for column in columns)

    def evaluate(self, module: graftrl.RLModule, episodes: int, deterministic: bool = True) -> graftrl.Evaluation:
        config = self.config
        settings = env_settings(module.spaces, config.env, config.env_kwargs)
        with contextlib.closing(graftrl.GymCollector(self.context, wrappers=config.wrappers, **settings)) as envs:
            return envs.evaluate(module, episodes, deterministic)


def env_settings(spaces: graftrl.Spaces, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The env that was given, or else the dataset's. Only a registered id is followed: it imports nothing new."""
    if env is not None:
        return {"env": env, "env_kwargs": kwargs}
    if spaces.extra.get("env") not in gymnasium.registry:
        raise GraftError("The dataset does not name a registered env without wrappers. Give one, as env=ID.")
    return {"env": spaces.extra["env"], "env_kwargs": spaces.extra["env_kwargs"] | kwargs}


def _transitions(episode: Any, dataset: minari.MinariDataset, where: str) -> Columns:
    steps = len(episode.rewards)

    def checked(what: str, count: int, space: Any, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if len(array) != count:
            last = " (one more than actions, for what the last action led to)" * (count > steps)
            raise GraftError(f"{where}: it has {steps} steps and {len(array)} {what}s, but needs {count}{last}.")
        if array.shape[1:] != space.shape:
            raise GraftError(f"{where}: each {what} has shape {array.shape[1:]}, not {space.shape}.")
        with np.errstate(over="ignore"):
            good = np.isfinite(array.astype(np.float32))
        if not isinstance(space, Box):
            offset = array - getattr(space, "start", 0)
            good &= (offset >= 0) & (offset < choices(space)) & (offset % 1 == 0)
        if not good.all():
            step = int(good.reshape(count, -1).all(1).argmin())
            raise GraftError(f"{where}, step {step}: the {what} is not finite, or not in {space}.")
        return array.astype(stored_dtype(space))

    def nested(what: str, count: int, space: Space[Any], values: Any) -> Any:
        return tree.map(functools.partial(checked, what, count), nest(space), values)

    if not steps:
        raise GraftError(f"{where}: it has no steps.")
    number = Box(-np.inf, np.inf, ())
    seen = {"obs": nested("observation", steps + 1, dataset.observation_space, episode.observations)}
    holders = [holder for holder in (seen["obs"], episode.infos) if isinstance(holder, dict) and MASK in holder]
    if holders:
        layout, masks = MaskLayout(dataset.action_space), np.asarray(holders[0][MASK])
        seen[MASK] = checked("mask", steps + 1, Box(0, 1, (layout.size,)), masks.reshape(len(masks), -1)) != 0
    rows = select(seen, slice(-1)) | {f"next_{name}": column for name, column in select(seen, slice(1, None)).items()}
    rows |= {
        "action": nested("action", steps, dataset.action_space, episode.actions),
        "reward": checked("reward", steps, number, episode.rewards),
        "terminated": checked("termination", steps, number, episode.terminations) != 0,
        "truncated": checked("truncation", steps, number, episode.truncations) != 0,
        "weight": np.ones(steps, np.float32),
    }
    rows["truncated"][-1] |= ~rows["terminated"][-1]  # A recording that just stops was cut short.
    if holders and isinstance(space := dataset.action_space, Discrete):
        allowed = rows[MASK][np.arange(steps), rows["action"] - space.start]
        if not allowed.all():
            raise GraftError(f"{where}, step {allowed.argmin()}: the mask does not allow the action that was taken.")
    return rows
