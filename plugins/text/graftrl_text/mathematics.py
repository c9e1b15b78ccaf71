"""Compares LaTeX through math-verify, in such a way that none of it reaches `eval`."""

import functools
import logging
import re
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]
import sympy.physics.units  # type: ignore[import-untyped]  # Else `simplify` imports it, against the timeout.
from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeout is off.

_DELIMITED = re.compile(r"(?<!\\)(?:\$.+(?<!\\)\$|\\[(\[])")
_comparing = ContextVar("comparing", default=False)
_parse_with_eval = sympy_parser.parse_expr


def same(answer: str, gold: str) -> bool:
    token = _comparing.set(True)
    try:
        if not (expected := _read(gold)):
            raise ValueError(f"the gold answer {gold!r:.80} cannot be read as LaTeX")
        return bool(math_verify.verify(expected, _read(answer), timeout_seconds=None))
    finally:
        _comparing.reset(token)


@functools.lru_cache(maxsize=256)
def _read(text: str) -> list[Any]:
    latex = " ".join(text.split()).removesuffix(".")
    if not _DELIMITED.search(latex):
        latex = "$" + re.sub(r"(?<!\\)\$", r"\\$", latex) + "$"  # A dollar sign without a partner is money.
    # LaTeX alone, which has a grammar: math-verify's reader of plain expressions ends in `eval`.
    found: list[Any] = math_verify.parse(latex, [math_verify.LatexExtractionConfig()], parsing_timeout=None)
    return found


def _parse(text: str, *arguments: Any, **options: Any) -> Any:
    """During a comparison it reads names, numerals and sympy's own `3/2`, and nothing else."""
    if not _comparing.get():
        return _parse_with_eval(text, *arguments, **options)
    if text.isidentifier():
        return sympy.Symbol(text)
    return sympy.Float(text) if re.search("[.eE]", text) else sympy.Rational(Fraction(text.strip("()")))


# The LaTeX reader gives each numeral to `sympify` as text, and `sympify` gives any text to this function.
sympy_parser.parse_expr = _parse
