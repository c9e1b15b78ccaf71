"""What the user is told: mistakes, and notices that do not stop a run."""

import difflib
import logging
from collections.abc import Iterable


class GraftError(Exception):
    """A mistake that the user can mend. The command line prints the message without a traceback."""


def notify(message: str) -> None:
    """Tell the user one line, through the `graftrl` logger."""
    logging.getLogger("graftrl").warning("graftrl: %s", printable(message))


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known name nearest to `name`, or with all of them if none is near."""
    choices = sorted(set(known))
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."
