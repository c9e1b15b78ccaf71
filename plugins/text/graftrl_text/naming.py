"""Extractors and verifiers as settings: `boxed`, `after:####`, or the user's `file.py:name`."""

from collections.abc import Callable, Mapping
from typing import Any

from graftrl import GraftError, references, suggest

Makers = Mapping[str, Callable[..., Any]]


def function(written: Any, makers: Makers) -> Any:
    """The function that a setting stands for."""
    if isinstance(written, str):
        name, colon, argument = written.partition(":")
        if name.lower() in makers:
            try:
                return makers[name.lower()](*[argument] * len(colon))
            except (TypeError, ValueError):
                raise GraftError(f"Cannot read {written!r}: what follows `{name}` is missing or wrong.") from None
        if not colon:
            raise GraftError(f"{written!r} is neither a bundled name nor `file.py:name`. {suggest(name, makers)}")
        written = references.resolve(written)
    if not callable(written):
        raise GraftError(f"Expected a function or its name, but got {written!r:.80}.")
    return written


def setting(written: Any, makers: Makers) -> Any:
    """What a run stores: a bundled function as its text, so that loading it needs no trust, and others as they are."""
    if isinstance(written, list | tuple):
        return [setting(item, makers) for item in written]
    found = function(written, makers)
    return getattr(found, "setting", None) or found
