"""What `data=...` implies for a new run's other settings."""

import os
from pathlib import Path
from typing import Any

import graftrl
from graftrl_offline.bc import BC
from graftrl_reinforce import Reinforce


def choose_for_data(settings: dict[str, Any]) -> None:
    def given(kind: str, name: str) -> bool:
        return name in settings or f"{kind}.{name}" in settings

    def default(kind: str, name: str, value: Any) -> None:
        if not given(kind, name):
            settings[name if kind == "algorithm" else f"{kind}.{name}"] = value

    data = settings.get("data", settings.get("collector.data"))
    collector = settings.setdefault("collector.type", f"graftrl-offline/{'table' if _is_table(data) else 'minari'}")
    table = _is(collector, "table")
    if not table and not _is(collector, "minari"):
        return
    if "epochs" in settings:  # Passes over the log, rather than the buffer's over each rollout.
        if "steps" in settings:
            raise graftrl.GraftError("steps and epochs both say how long to train. Give one of them.")
        settings["collector.epochs"] = settings.pop("epochs")
    if table and settings.get("init_from") not in (None, "none"):
        default("collector", "encoding_from", settings["init_from"])

    algorithm = settings.get("algorithm")
    cloning = _is(algorithm, "bc", BC)
    if cloning or _is(algorithm, "reinforce", Reinforce):
        default("algorithm", "checkpoint_every", 5_000_000)
        if not given("buffer", "type"):
            default("buffer", "batch_size", 256)
        if table and not given("module", "encoder") and not given("module", "memory"):
            default("module", "type", "graftrl-offline/scorer")
        if table and cloning and not given("collector", "propensity") and not given("collector", "keep_negatives"):
            default("collector", "reward", None)


def _is(choice: Any, name: str, base: type | None = None) -> bool:
    if base is not None and isinstance(choice, str) and ":" in choice:
        choice = graftrl.references.resolve(choice)
    if isinstance(choice, type):
        return base is not None and issubclass(choice, base)
    return str(choice).lower().rpartition("/")[2] == name


def _is_table(data: Any) -> bool:
    """A dataset is a folder, an id such as `door/human-v2`, or Minari's own object."""
    if not isinstance(data, str | os.PathLike):
        return not hasattr(data, "iterate_episodes")
    path = Path(data).expanduser()
    return path.is_file() or (bool(path.suffix) and not path.is_dir())
