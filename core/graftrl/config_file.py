"""Settings as text: TOML files, and `name=value` on the command line."""

import datetime
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from graftrl.errors import GraftError

MAX_BYTES = 1_000_000
NESTED_NONE = "<None>"
"""TOML has no null. A setting that is None is written "none", and a None inside one (`env_kwargs`) as this."""


def read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise GraftError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config file.")
        settings: dict[str, Any] = _replace(tomllib.loads(path.read_text("utf-8-sig")), NESTED_NONE, None)
    except OSError as error:
        raise GraftError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise GraftError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise GraftError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise GraftError(f"{path} is nested too deeply.") from None
    return settings


def dumps(settings: dict[str, Any]) -> str:
    """TOML for settings under their full, dotted names, with a table for each part."""
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        part, _, field = name.rpartition(".")
        table = tables.setdefault(part, {}) if part else tables
        table[field] = "none" if value is None else _replace(value, None, NESTED_NONE)
    return tomli_w.dumps(tables)


def parse_value(text: str) -> Any:
    """A value from the command line: TOML if it reads as that, else the text itself."""
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    return text if isinstance(value, datetime.date | datetime.time) else value


def _replace(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(item, old, new) for item in value]
    if isinstance(value, datetime.date | datetime.time):  # A checkpoint could not hold it.
        return value.isoformat()
    return new if value == old else value
