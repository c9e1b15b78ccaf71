"""From run folders to learning curves: one for each set of runs that differ only in their seed."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import graftrl
from graftrl import GraftError

METRICS, CONFIG = "metrics.jsonl", "config.toml"
INCIDENTAL = {"seed", "checkpoint_every", "keep_checkpoints", "eval_every"}
"""Settings that do not change what is learned, beyond chance."""
SPEED = {"device", "accelerate", "threads"}
"""Nor do these, but they change how long it takes."""
POINTS = 1000
"""Several runs are averaged at no more than this many places."""
NAMED_SETTINGS = 3
"""A label names no more settings than this. Labels that are then alike get their runs' folders."""


@dataclass(frozen=True)
class Run:
    folder: Path
    seed: Any
    settings: dict[str, Any]
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Curve:
    """The mean and the standard deviation of some runs, over the stretch that they all cover."""

    name: str
    label: str
    """The name, with the number of runs."""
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
        numbers = {name: v for name, v in line.items() if isinstance(v, int | float) and abs(v) <= sys.float_info.max}
        names.update(numbers)
        if metric in numbers and x in numbers:
            points.append((numbers[x], numbers[metric]))
    table = np.array(points, float).reshape(-1, 2)
    table = table[table[:, 0].argsort(kind="stable")]
    ignored = INCIDENTAL if "seconds" in (metric, x) else INCIDENTAL | SPEED
    return Run(
        folder, settings.get("seed"), {name: settings[name] for name in settings if name not in ignored}, *table.T
    )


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
    names = [_name(runs[0].settings, [other[0].settings for other in groups]) for runs in groups]
    top = os.path.commonpath([run.folder.parent for runs in groups for run in runs])
    found = []
    for runs, name in zip(groups, names, strict=True):
        if not name or names.count(name) > 1:
            folder = runs[0].folder.relative_to(top)
            name = f"{name} {folder.parent if folder.match('*/seed-*') else folder}".strip()
        found.append(_averaged(runs, name))
    return found


def _name(mine: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The algorithm, with the settings that tell these runs from others of it, if those are few."""
    rivals = [other for other in everyone if other.get("algorithm") == mine.get("algorithm")]
    differing = [name for name, value in mine.items() if any(rival.get(name) != value for rival in rivals)]
    details = [f"{name.removesuffix('.type').rpartition('.')[2]}={_short(mine[name])}" for name in differing]
    return " ".join([_short(mine.get("algorithm", "")), *details * (len(details) <= NAMED_SETTINGS)])


def _short(value: Any) -> str:
    text = ",".join(map(_short, value)) if isinstance(value, list) else str(value)
    return text.rpartition("/")[2][:40]


def _averaged(runs: list[Run], name: str) -> Curve:
    kind = "seeds" if len({repr(run.seed) for run in runs}) == len(runs) else "runs"
    label = name if len(runs) == 1 else f"{name} ({len(runs)} {kind})"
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
    return Curve(name, label, x, y.mean(0), y.std(0, ddof=min(len(runs) - 1, 1)))
