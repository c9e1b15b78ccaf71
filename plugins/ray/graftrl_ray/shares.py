"""How a rollout is shared out among workers, and joined again."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor
from torch.nn import functional

import graftrl
from graftrl import Batch, GraftError, tree


class Share(NamedTuple):
    settings: dict[str, Any]
    """What this worker changes of the collector's settings."""
    start: int | None = None
    """Where its stretch of the rollout's steps begins. None for a worker with seeds of its own."""


def divide(total: int, parts: int) -> list[int]:
    """10 in 3 parts are 4, 3 and 3."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def share_out(collector: graftrl.Collector, config: Any, workers: int) -> list[Share]:
    """The workers of a collector with envs divide them. Those of any other each make a whole rollout."""
    if (steps := collector.steps_in_rollout()) is not None:
        sizes = _one_each(steps, workers, "steps")
        starts = itertools.accumulate(sizes, initial=0)
        return [Share(collector.settings_for(size), start) for size, start in zip(sizes, starts, strict=False)]
    if collector.budget() is not None:
        raise GraftError(
            f"{type(collector).__name__} reads a source of fixed length, which each worker would read again. "
            "Leave out `workers`; `learners` does apply."
        )
    if not hasattr(config, "num_envs"):
        return [Share({})] * workers
    envs = divide(max(config.num_envs, workers), workers)
    if (episodes := getattr(config, "episodes", None)) is not None:
        each = _one_each(episodes, workers, "episodes")
        return [Share({"num_envs": count, "episodes": played}) for count, played in zip(envs, each, strict=True)]
    if config.num_envs < workers:
        graftrl.notify(f"num_envs={config.num_envs} is less than workers={workers}, so there are {workers} envs.")
    return [Share({"num_envs": count}) for count in envs]


def check_divisible(collector: graftrl.Collector, config: Any) -> None:
    many = isinstance(collector, graftrl.GymCollector) and collector.envs.count > 1
    if many or isinstance(getattr(config, "env", None), VectorEnv):
        raise GraftError("A vector env that is made already cannot be shared out. Give the workers a single env.")


def _one_each(total: int, workers: int, unit: str) -> list[int]:
    if total < workers:
        raise GraftError(f"A rollout has {total} {unit}, which cannot be shared among workers={workers}.")
    return divide(total, workers)


def join(rollouts: Sequence[Batch]) -> Batch:
    """`[T, N]` rollouts side by side, or those of each policy. The shorter are padded."""
    if not any("valid" in rollout for rollout in rollouts):
        names = dict.fromkeys(name for rollout in rollouts for name in rollout)
        if not all(isinstance(own, dict) for rollout in rollouts for own in rollout.values()):
            raise GraftError("Workers' rollouts can be joined only if they have a `valid` column, of shape [T, N].")
        return {name: join([rollout[name] for rollout in rollouts if name in rollout]) for name in names}
    length = max(len(rollout["valid"]) for rollout in rollouts)
    joined: Batch = tree.gather(_side_by_side, [_lengthened(rollout, length) for rollout in rollouts])
    return joined


def _lengthened(rollout: Batch, length: int) -> Batch:
    steps, width = rollout["valid"].shape
    if steps == length:
        return rollout
    real = divmod(int(rollout["valid"].flatten().byte().argmax()), width)

    def lengthen(column: Tensor) -> Tensor:
        return torch.cat([column, column[real].expand(length - steps, *column.shape[1:])])

    longer: Batch = tree.map(lengthen, rollout)
    longer["valid"][steps:] = False
    longer["weight"][steps:] = 0
    return longer


def _side_by_side(columns: list[Tensor]) -> Tensor:
    if len({column.shape[2:] for column in columns}) > 1:  # Rows of tokens differ in length.
        longest = max(column.shape[-1] for column in columns)
        columns = [functional.pad(column, (0, longest - column.shape[-1])) for column in columns]
    return torch.cat(columns, 1)
