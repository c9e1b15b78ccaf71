"""Writes a policy's episodes as a Minari dataset."""

import collections
import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import graftrl
from graftrl import Batch, GraftError, tree
from graftrl.spaces import MASK, nest
from graftrl_offline.minari_collector import env_settings, optional_env


def record(
    policy: str | Path | Callable[[Any], Any],
    out: str | Path,
    *,
    episodes: int = 100,
    deterministic: bool = True,
    seed: int | None = None,
    **settings: Any,
) -> graftrl.Evaluation:
    """Play whole episodes and write them to the new folder `out`. Returns their scores.

    `policy` is a saved run, with `settings` as for `graftrl.evaluate`; or a function from one observation to
    its action, which needs `env` and must keep no state, since several envs are played at once.
    """
    if callable(policy) and not deterministic:
        raise GraftError("A function's actions are recorded as it gives them, so it cannot be made stochastic.")
    out = Path(out).expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise GraftError(f"{out} already exists, and is never overwritten. Choose another folder.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # The dataset appears whole or not at all.
        with tempfile.TemporaryDirectory(prefix=".recording-", dir=out.parent) as scratch:
            dataset = Path(scratch, out.name)
            dataset.mkdir()
            if callable(policy):
                context = graftrl.Context(seeds=np.random.SeedSequence(seed))
                with contextlib.closing(_Recorder(context, dataset=dataset, **settings)) as recorder:
                    played = recorder.evaluate(_Scripted(recorder.spaces, policy), episodes)
            else:
                settings |= {"collector": _Recorder, "collector.dataset": dataset}
                played = graftrl.evaluate(policy, episodes=episodes, deterministic=deterministic, seed=seed, **settings)
            dataset.replace(out)
    except OSError as error:
        raise GraftError(f"Cannot write {out}: {error}") from None
    return played


class _Scripted(graftrl.RLModule):
    def __init__(self, spaces: graftrl.Spaces, function: Callable[[Any], Any]) -> None:
        super().__init__(spaces)
        self._function = function

    def act(self, batch: Batch, deterministic: bool = False) -> Batch:
        obs = tree.map(torch.Tensor.numpy, batch["obs"])
        actions = [self._function(tree.map(lambda c, i=i: c[i], obs)) for i in range(len(tree.leaves(obs)[0]))]
        return {"action": self.actions.from_env(tree.gather(lambda rows: torch.tensor(np.array(rows)), actions))}


class _Recorder(graftrl.GymCollector):
    """Its evaluation is written down."""

    class Config(graftrl.GymCollector.Config):
        env: Any = None
        dataset: Path

        def __init__(self, env: Any = None, **settings: Any) -> None:
            # A run that was trained on a dataset may have no env of its own.
            super().__init__(env=optional_env(env), **settings)

    config: Config

    @property
    def spaces(self) -> graftrl.Spaces:
        if self.config.env is None:
            raise GraftError("A function needs an env to play in. Give one, as env=ID.")
        return super().spaces

    def evaluate(self, module: graftrl.RLModule, episodes: int, deterministic: bool = True) -> graftrl.Evaluation:
        if module.spaces.policy != graftrl.Spaces.policy:
            raise GraftError("Only a policy that plays a Gymnasium env by itself can be recorded.")
        self.config = self.config.model_copy(
            update=env_settings(module.spaces, self.config.env, self.config.env_kwargs)
        )
        self._module = module
        self._steps: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
        folder, spaces = self.config.dataset, module.spaces
        self._storage = MinariStorage.new(
            folder / "data", spaces.observation, spaces.action, self._spec(), jpeg_encoding=False
        )
        name = re.sub(r"[^-\w]", "_", folder.name)
        self._storage.update_metadata(
            {
                "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "algorithm_name": f"graftrl {type(module).__name__.strip('_')}",
            }
        )
        return super().evaluate(module, episodes, deterministic)

    def _spec(self) -> EnvSpec | None:
        """What makes the env again, where an id and plain arguments do."""
        config = self.config
        env = config.env if config.eval_env is None else config.eval_env
        if config.wrappers or not isinstance(env, str) or env not in gymnasium.registry:
            return None
        spec, kwargs = gymnasium.spec(env), dict(config.env_kwargs)
        limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
        spec = dataclasses.replace(spec, max_episode_steps=limit, kwargs=spec.kwargs | kwargs)
        try:
            spec.to_json()
        except (TypeError, ValueError):
            return None
        return spec

    def watch(self, row: dict[str, Any]) -> None:
        for i in map(int, row["valid"].nonzero()[0]):
            self._steps[i].append(tree.map(lambda column, i=i: column[i].copy(), row))
            if row["terminated"][i] or row["truncated"][i]:
                self._write(tree.gather(np.array, self._steps.pop(i)))

    def _write(self, steps: dict[str, Any]) -> None:
        def with_last(name: str) -> Any:
            return tree.map(lambda seen, after: np.concatenate([seen, after[-1:]]), steps[name], steps[f"next_{name}"])

        module = self._module
        actions = module.actions.to_env(tree.map(lambda a: torch.from_numpy(a).to(module.device), steps["action"]))
        episode = EpisodeBuffer(
            observations=tree.map(
                lambda space, seen: seen.astype(space.dtype), nest(module.spaces.observation), with_last("obs")
            ),
            actions=tree.map(lambda action: action.cpu().numpy(), actions),
            rewards=steps["reward"],
            terminations=steps["terminated"],
            truncations=steps["truncated"],
            infos={MASK: with_last(MASK)} if MASK in steps else {},
        )
        self._storage.update_episodes([episode])
