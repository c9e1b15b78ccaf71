"""What `data=...` implies for a new run's other settings."""

import os
from pathlib import Path
from typing import Any

import graftrl
from graftrl.settings import find_class
from graftrl_offline.bc import BC
from graftrl_offline.log_collector import LogCollector
from graftrl_offline.table_collector import TableCollector
from graftrl_reinforce import Reinforce

EXPLORING = "0.2..0.01"
"""An action's gradient under importance ratios fades with its probability. Without this entropy bonus, a policy
settles early on whatever is good on average, and no amount of further data moves it."""


def choose_for_data(settings: dict[str, Any]) -> None:
    def given(kind: str, name: str) -> bool:
        return name in settings or f"{kind}.{name}" in settings

    def default(kind: str, name: str, value: Any) -> None:
        if not given(kind, name):
            settings[name if kind == "algorithm" else f"{kind}.{name}"] = value

    algorithm = find_class("algorithm", settings.get("algorithm"))
    if "collector.type" not in settings and _has_no_use_for_data(algorithm):
        data = settings.get("data", settings.get("collector.data"))
        has_columns = any(given("collector", name) for name in ("action", "reward", "features"))
        settings["collector.type"] = f"graftrl-offline/{'table' if has_columns or _is_table(data) else 'minari'}"
    if "collector.type" not in settings:
        return
    if not issubclass(collector := find_class("collector", settings["collector.type"]), LogCollector):
        return
    table = issubclass(collector, TableCollector)

    if "epochs" in settings:  # Passes over the log, rather than the buffer's over each rollout.
        if "steps" in settings:
            raise graftrl.GraftError("steps and epochs both say how long to train. Give one of them.")
        settings["collector.epochs"] = settings.pop("epochs")
    if table and settings.get("init_from") not in (None, "none"):
        default("collector", "encoding_from", settings["init_from"])
    if not issubclass(algorithm, BC | Reinforce):
        return
    default("algorithm", "checkpoint_every", 5_000_000)
    if not given("buffer", "type"):
        default("buffer", "batch_size", 256)
    if table and not given("module", "encoder") and not given("module", "memory"):
        default("module", "type", "graftrl-offline/scorer")
    propensities = str(settings.get("propensity", settings.get("collector.propensity"))).lower() != "none"
    if table and issubclass(algorithm, BC) and not (propensities or given("collector", "keep_negatives")):
        default("collector", "reward", None)
    # The bonus is in the units of scaled returns.
    usual = not any(given("learner", name) for name in ("type", "scale_returns", "off_policy"))
    if issubclass(algorithm, Reinforce) and propensities and usual:
        default("learner", "entropy", EXPLORING)


def _has_no_use_for_data(algorithm: type[graftrl.Algorithm]) -> bool:
    """Another plugin's algorithm may make its own collectors, or have one that takes `data` for something else."""
    if "collector" not in algorithm.kinds:
        return False
    choices = (vars(base).get("defaults", {}).get("collector") for base in algorithm.__mro__)
    usual = find_class("collector", next(filter(None, choices)))
    return issubclass(usual, LogCollector) or "data" not in usual.Config.model_fields


def _is_table(data: Any) -> bool:
    """A dataset is a folder, an id such as `door/human-v2`, or Minari's own object."""
    if not isinstance(data, str | os.PathLike):
        return not hasattr(data, "iterate_episodes")
    path = Path(data).expanduser()
    return path.is_file() or (bool(path.suffix) and not path.is_dir())
