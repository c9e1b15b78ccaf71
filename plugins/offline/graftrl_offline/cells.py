"""What the text of one cell means, as programs and spreadsheets write it. A `ValueError` says what is wrong."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "-", "?", "inf", "-inf"}

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?%?", re.ASCII)
_LOOSE = re.compile(r"[-+−(']?[$€£¥]? ?[-−]?[.,]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[%$€£¥]?[-)]?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+(?![\d{mark}])") for mark in (",", r"\.", " '’")}
_FRACTION = re.compile(r"[-+]?(?:\d*|[\d.,' ]+\d{3})([.,])\d+(e[-+]?\d+)?%?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|##+)")


def tidy(text: str) -> str:
    """Without the spaces around it, and with one kind of space and one form of each accent."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def looks_numeric(text: str) -> bool:
    """Whether a number was meant, even one that `number` refuses. Leading zeros mark a code."""
    text = tidy(text).lower()
    return bool(_LOOSE.fullmatch(text) and not re.fullmatch(r"0\d+", text))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark, if those cells that leave no doubt agree on one."""
    found = [_FRACTION.fullmatch(tidy(text).lower()) for text in texts]
    marks = {match[1] for match in found if match and not _in_thousands(match[0].rstrip("%"), match[1])}
    return marks.pop() if len(marks) == 1 else None


def _in_thousands(text: str, mark: str) -> bool:
    return bool(_GROUPED[re.escape(mark)].fullmatch(text))


def number(written: str, decimal: str | None, points_in_doubt: bool = False) -> float:
    """With no `decimal` mark known, 1,234 is refused; and so is 1.234, if `points_in_doubt`."""
    text = tidy(written).lower().replace("−", "-").replace(" %", "%")
    if text in TRUTHS:
        return TRUTHS[text]
    if decimal is None and _LOOSE.fullmatch(text) and ("," in text or (points_in_doubt and _in_thousands(text, "."))):
        raise ValueError(f"{written!r} can be read in two ways. Give the decimal mark, as decimal=. or decimal=,")
    for mark in (" '’", {",": r"\.", ".": ",", None: " '’"}[decimal]):
        if grouped := _GROUPED[mark].match(text):
            text = re.sub(f"[{mark}]", "", grouped[0]) + text[grouped.end() :]
    if decimal == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    if not _PLAIN.fullmatch(text):
        marked = f" with the decimal mark {decimal!r}" if decimal and re.search(r"\d[.,]\d", text) else ""
        raise ValueError(f"{written!r:.60} is not a number{marked}")
    return float(f"{text[:-1]}e-2") if text.endswith("%") and "e" not in text else float(text)


def label(value: Any) -> str:
    """One text for an action or a category, so that 3, 3.0 and " 3" are the same in any format."""
    if type(value) is int or (isinstance(value, str) and len(value) > 5 and value.isascii() and value.isalnum()):
        return str(value)  # Most ids, of which there may be millions.
    if isinstance(value, float) and value != value:
        raise ValueError("the cell is NaN")
    text = tidy(str(int(value) if isinstance(value, float) and value.is_integer() else value))
    if not text:
        raise ValueError("the cell is empty")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"{text!r} is a spreadsheet's error, not a value")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d\d", text):
        raise ValueError(f"{text!r} is a long id that a spreadsheet has rounded. Format the column as text")
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def name(value: Any) -> str:
    """The label of an action, an episode or a group. For these, "missing" cannot be one more category."""
    text = label(value)
    if text.lower() in ("na", "n/a", "nan", "null"):
        raise ValueError(f"{text!r} stands for a missing value")
    return text


def moment(written: str, form: str | None) -> float:
    """Seconds since 1970, from ISO 8601 or from `strptime`'s `form`. A time with no zone is in UTC."""
    text = tidy(written).removesuffix(" UTC")
    try:
        when = datetime.datetime.strptime(text, form) if form else datetime.datetime.fromisoformat(text)
    except (ValueError, re.error):
        wanted = form or "2024-01-31 09:30. Give its form, such as time_format='%d/%m/%Y %H:%M'"
        raise ValueError(f"{written!r:.60} is not a time written as {wanted}") from None
    return when.replace(tzinfo=when.tzinfo or datetime.UTC).timestamp()
