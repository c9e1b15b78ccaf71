"""Verifiers judge an answer. One is any function, plain or async, from `(answer, gold)` to whether they agree."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from graftrl_text import naming
from graftrl_text.numerals import NUMBER, numbers

Verifier = Callable[[str, str], Any]

TOLERANCE = 1e-6


@dataclass(frozen=True)
class _Bundled:
    agree: Verifier
    setting: str | None
    timeout: float | None = None
    """Seconds that it may take, unless the env has its own timeout."""

    def __call__(self, answer: str, gold: str) -> bool:
        return bool(self.agree(answer, gold))

    def warm_up(self) -> None:
        """Import what it needs, which a worker does before the clock starts."""
        self("1", "1")


def exact(ignore_case: bool = False) -> Verifier:
    """The same text, but for the amount of white space."""
    if not isinstance(ignore_case, bool):
        raise TypeError("ignore_case must be True or False")

    def words(text: str) -> list[str]:
        return (text.casefold() if ignore_case else text).split()

    return _Bundled(lambda answer, gold: words(answer) == words(gold), None if ignore_case else "exact")


def numeric(tolerance: float = TOLERANCE) -> Verifier:
    """The same numbers in the same order, whatever signs of currency, units and words are around them.

    `tolerance` is relative. Under the default one, two whole numbers must be equal.
    """
    tolerance = float(tolerance)
    if not 0 <= tolerance < 1:
        raise ValueError("the tolerance must be at least 0, and below 1")

    def close(ours: Decimal, gold: Decimal) -> bool:
        if not (ours.is_finite() and gold.is_finite()) or abs(ours.adjusted()) > 100_000:
            return False
        whole = tolerance <= TOLERANCE and ours == ours.to_integral_value() and gold == gold.to_integral_value()
        return ours == gold if whole else abs(ours - gold) <= Decimal(tolerance) * abs(gold)

    def agree(answer: str, gold: str) -> bool:
        ours, golds = numbers(answer), numbers(gold)
        if not golds:
            raise ValueError(f"the gold answer {gold!r:.80} holds no number")
        return len(ours) == len(golds) and all(map(close, ours, golds))

    return _Bundled(agree, "numeric" if tolerance == TOLERANCE else f"numeric:{tolerance}")


def math() -> Verifier:
    """Equal as mathematics written in LaTeX, by math-verify. It runs in workers, for at most 10 seconds."""
    return _Bundled(_same_mathematics, "math", timeout=10)


def _same_mathematics(answer: str, gold: str) -> bool:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeout is off.

    def read(text: str) -> list[Any]:
        # LaTeX alone, which has a grammar: math-verify's reader of plain expressions ends in `eval`.
        latex = text if "$" in text.replace("\\$", "") or "\\(" in text or "\\[" in text else f"${text}$"
        found: list[Any] = math_verify.parse(latex, [math_verify.LatexExtractionConfig()], parsing_timeout=None)
        return found

    if not (expected := read(gold)):
        raise ValueError(f"the gold answer {gold!r:.80} cannot be read as LaTeX")
    given = read(answer)
    if gold.startswith(("[", "\\left[")) and given:
        # math-verify takes a list of more than two items for a set.
        ours, golds = (getattr(found[0], "_unsorted_args", None) for found in (given, expected))
        if ours is not None and golds is not None:
            same = functools.partial(math_verify.verify, timeout_seconds=None)
            return len(ours) == len(golds) and all(map(same, golds, ours))
    return bool(math_verify.verify(expected, given, timeout_seconds=None))


def auto() -> Verifier:
    """Where the gold answer is a number, the answer's last number. Otherwise its text, in any letter case."""
    same_number, same_text = numeric(), exact(ignore_case=True)

    def agree(answer: str, gold: str) -> bool:
        if NUMBER.fullmatch(gold.strip("$€£%. ")) or NUMBER.fullmatch(gold):
            return any(same_number(match[0], gold) for match in list(NUMBER.finditer(answer))[-1:])
        return bool(same_text(answer.rstrip("."), gold.rstrip(".")))

    return _Bundled(agree, "auto")


NAMED: naming.Makers = {make.__name__: make for make in (auto, exact, numeric, math)}


def parse(written: Any) -> Verifier:
    """A verifier from a function, or from a setting such as `numeric:0.01`."""
    verifier: Verifier = naming.function(written, NAMED)
    return verifier
