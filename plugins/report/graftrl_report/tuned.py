"""Tuned settings: the config files in `presets/`, chosen by name."""

from pathlib import Path
from typing import Any

import graftrl

FOLDER = Path(__file__).parent / "presets"


def names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def path(name: str) -> Path:
    if name.lower() not in names():
        raise graftrl.GraftError(f"Unknown preset {name!r}. {graftrl.suggest(name, names())}")
    return FOLDER / f"{name.lower()}.toml"


def apply(settings: dict[str, Any]) -> None:
    """Put the settings of `settings["preset"]` before the others, since the later of two wins."""
    preset = graftrl.settings.flatten(graftrl.config_file.read(path(str(settings.pop("preset")))))
    merged = {name: value for name, value in preset.items() if name not in settings} | settings
    settings.clear()
    settings.update(merged)
