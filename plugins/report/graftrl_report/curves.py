"""From run folders to learning curves: one for each set of runs that differ only in their seed."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import graftrl
from graftrl import GraftError

METRICS, CONFIG = "metrics.jsonl", "config.toml"
INCIDENTAL = {"seed", "device", "accelerate", "threads", "checkpoint_every", "keep_checkpoints", "eval_every"}
"""Settings that do not change what is learned, beyond chance."""
POINTS = 1000
"""Several runs are averaged at no more than this many places."""
NAMED_SETTINGS = 3
"""A label with more settings than this is the runs' folder instead."""


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Curve:
    """The mean and the standard deviation of some runs, over the stretch that they all cover."""

    label: str
    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def curves(folders: Iterable[str | Path], metric: str, x: str) -> dict[str, list[Curve]]:
    """The curves for each env."""
    names: set[str] = set()
    runs = [_read(folder, metric, x, names) for folder in _runs_in(folders)]
    if not names:
        raise GraftError("No run has finished an iteration yet.")
    for name in (x, metric):
        if name not in names:
            raise GraftError(f"No run has a value of {name!r}. {graftrl.suggest(name, names)}")
    groups: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        if len(run.x):
            by_settings = groups.setdefault(_env(run.settings), {})
            by_settings.setdefault(repr(sorted(run.settings.items())), []).append(run)
        else:
            graftrl.notify(f"{run.folder} has no {metric}, and is left out.")
    if not groups:
        raise GraftError(f"No iteration has both {metric!r} and {x!r}.")
    return {env: _curves(list(by_settings.values())) for env, by_settings in groups.items()}


def _runs_in(folders: Iterable[str | Path]) -> list[Path]:
    found: dict[Path, None] = {}
    for folder in (Path(given).expanduser() for given in folders):
        runs = [folder] if (folder / METRICS).is_file() else sorted(f.parent for f in folder.rglob(METRICS))
        if not runs:
            raise GraftError(f"There is no run in {folder}." if folder.is_dir() else f"There is no folder {folder}.")
        found |= dict.fromkeys(run.resolve() for run in runs)
    if not found:
        raise GraftError("Give at least one run to plot.")
    return list(found)


def _read(folder: Path, metric: str, x: str, names: set[str]) -> Run:
    settings: dict[str, Any] = {}
    for name, value in graftrl.config_file.read(folder / CONFIG).items():
        settings |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    points = []
    for line in _lines(folder / METRICS):
        numbers = {name: v for name, v in line.items() if isinstance(v, int | float) and math.isfinite(v)}
        names.update(numbers)
        if metric in numbers and x in numbers:
            points.append((numbers[x], numbers[metric]))
    table = np.array(points, float).reshape(-1, 2)
    table = table[table[:, 0].argsort(kind="stable")]
    return Run(folder, {name: value for name, value in settings.items() if name not in INCIDENTAL}, *table.T)


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield dict(json.loads(line).items()) if line.strip() else {}
                except (ValueError, AttributeError, RecursionError):
                    if line.endswith("\n"):  # A run that is still going may have written half of its last line.
                        raise GraftError(f"Line {number} of {path} is not a JSON object.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise GraftError(f"Cannot read {path}: {error}.") from None


def _env(settings: dict[str, Any]) -> str:
    return Path(str(settings.get("collector.env", settings.get("collector.data", "")))).name


def _curves(groups: list[list[Run]]) -> list[Curve]:
    labels = [_label(runs, groups) for runs in groups]
    return [_averaged(runs, label) for runs, label in zip(groups, labels, strict=True)]


def _label(runs: list[Run], groups: list[list[Run]]) -> str:
    """The algorithm, with the settings that tell these runs from others of it."""
    mine = runs[0].settings
    rivals = [other[0].settings for other in groups if other[0].settings.get("algorithm") == mine.get("algorithm")]
    differing = [name for name, value in mine.items() if any(rival.get(name) != value for rival in rivals)]
    details = [f"{name.removesuffix('.type').rpartition('.')[2]}={_short(mine[name])}" for name in differing]
    if len(details) > NAMED_SETTINGS:
        folder = runs[0].folder
        details = [(folder.parent if folder.name.startswith("seed-") else folder).name]
    label = " ".join([_short(mine.get("algorithm", "")), *details])
    return label if len(runs) == 1 else f"{label} ({len(runs)} seeds)"


def _short(value: Any) -> str:
    text = ",".join(map(_short, value)) if isinstance(value, list) else str(value)
    return text.rpartition("/")[2][:40]


def _averaged(runs: list[Run], label: str) -> Curve:
    # A mean over whichever runs are left would jump as each one ends.
    start, end = max(run.x[0] for run in runs), min(run.x[-1] for run in runs)
    if start > end:
        raise GraftError(f"The runs of {label} cover no stretch in common. Plot them apart.")
    shortest = min(runs, key=lambda run: run.x[-1])
    if end < 0.8 * max(run.x[-1] for run in runs):
        graftrl.notify(f"the curve of {label} ends at {end:,.0f}, where {shortest.folder} does.")
    x = np.unique(np.concatenate([run.x for run in runs]))
    x = x[(x >= start) & (x <= end)]
    if len(runs) > 1 and len(x) > POINTS:
        x = np.linspace(start, end, POINTS)
    y = np.stack([np.interp(x, run.x, run.y) for run in runs])
    return Curve(label, x, y.mean(0), y.std(0, ddof=min(len(runs) - 1, 1)))
