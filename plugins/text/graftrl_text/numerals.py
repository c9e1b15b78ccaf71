"""Numbers as people and models write them."""

import decimal
import re
from decimal import Decimal

NUMBER = re.compile(
    r"""
    (?:(?<![\w)\]}])(?P<sign>[-−])\\?[$€£]?)?  # After a word or a number, a hyphen is no minus sign.
    (?:\\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}
      |(?P<digits>(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
       (?P<exponent>[eE][-+]?\d{1,4}(?!\d))?
       (?:/(?P<divisor>\d+(?:\.\d+)?))?)
    """,
    re.VERBOSE,
)

_ARITHMETIC = decimal.Context(prec=100, traps=[])


def numbers(text: str) -> list[Decimal]:
    """Each number in a text, in order: `-$1,200.50`, `.5`, `1e-3`, `3/4`, `\\frac{3}{4}`."""
    return [_value(match) for match in NUMBER.finditer(text)]


def bare_number(text: str) -> Decimal | None:
    """The value of a text that is one number, perhaps with a sign of currency before it and a full stop after."""
    match = NUMBER.fullmatch(text.strip().removeprefix("\\$").lstrip("$€£").removesuffix("."))
    return value if match and (value := _value(match)).is_finite() else None


def _value(match: re.Match[str]) -> Decimal:
    value = Decimal(match["top"] or re.sub(r"[{,}]", "", match["digits"]) + (match["exponent"] or ""))
    if divisor := match["bottom"] or match["divisor"]:
        value = _ARITHMETIC.divide(value, Decimal(divisor))
    return value.copy_negate() if match["sign"] else value
