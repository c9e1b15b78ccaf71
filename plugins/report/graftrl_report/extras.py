"""Libraries that are installed only with an extra."""

import importlib.util

from graftrl import GraftError


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        packages = " ".join(module.replace("_", "-") for module in missing)
        raise GraftError(f"This needs graftrl's extra {extra!r}. To add it: pip install {packages}")
