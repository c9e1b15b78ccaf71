"""Verifiers judge an answer. One is any function, plain or async, from `(answer, gold)` to whether they agree."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from graftrl_text import naming
from graftrl_text.numerals import NUMBER, bare_number, numbers

Verifier = Callable[[str, str], Any]

TOLERANCE = 1e-6
FAR_APART = Decimal("1e-5")
"""math-verify rounds to six places, so numbers that differ by this much are never equal there."""


@dataclass(frozen=True)
class Bundled:
    """A verifier that depends on its two texts alone, so an env judges a repeated pair once."""

    agree: Verifier
    setting: str | None
    timeout: float | None = None
    """Seconds that it may take, unless the env has its own timeout."""
    shortcut: Verifier | None = None
    """Judges what is quick to judge, and gives None for what needs a worker. By default all is quick."""

    def __call__(self, answer: str, gold: str) -> bool:
        return bool(self.agree(answer, gold))

    def warm_up(self) -> None:
        """Import what it needs, which a worker does before the clock starts."""
        self("x", "1")


def exact(ignore_case: bool = False) -> Verifier:
    """The same text, but for the amount of white space."""
    if not isinstance(ignore_case, bool):
        raise TypeError("ignore_case must be True or False")

    def words(text: str) -> list[str]:
        return (text.casefold() if ignore_case else text).split()

    return Bundled(lambda answer, gold: words(answer) == words(gold), None if ignore_case else "exact")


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

    return Bundled(agree, "numeric" if tolerance == TOLERANCE else f"numeric:{tolerance}")


def math() -> Verifier:
    """Equal as mathematics written in LaTeX, by math-verify. An env runs it in workers, for at most 10 seconds."""
    return Bundled(_same_mathematics, "math", timeout=10, shortcut=_same_numerals)


def _same_mathematics(answer: str, gold: str) -> bool:
    if (verdict := _same_numerals(answer, gold)) is not None:
        return verdict
    from graftrl_text import mathematics

    return mathematics.same(answer, gold)


def _same_numerals(answer: str, gold: str) -> bool | None:
    """The verdict on two bare numbers that are equal or far apart. Rounding the others is math-verify's business."""
    ours, golds = bare_number(answer), bare_number(gold)
    if ours is None or golds is None:
        return None
    return None if 0 < abs(ours - golds) < FAR_APART else ours == golds


def auto() -> Verifier:
    """Where the gold answer is a number, the answer's last number. Otherwise its text, in any letter case."""
    same_number, same_text = numeric(), exact(ignore_case=True)

    def agree(answer: str, gold: str) -> bool:
        if NUMBER.fullmatch(gold.strip("$€£%. ")) or NUMBER.fullmatch(gold):
            return any(same_number(match[0], gold) for match in list(NUMBER.finditer(answer))[-1:])
        return bool(same_text(answer.rstrip("."), gold.rstrip(".")))

    return Bundled(agree, "auto")


NAMED: naming.Makers = {make.__name__: make for make in (auto, exact, numeric, math)}


def parse(written: Any) -> Verifier:
    """A verifier from a function, or from a setting such as `numeric:0.01`."""
    verifier: Verifier = naming.function(written, NAMED)
    return verifier
