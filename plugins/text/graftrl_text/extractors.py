"""Extractors find the answer in a text. One is any function from a text to its answer, or to None."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from graftrl import GraftError
from graftrl_text import naming
from graftrl_text.numerals import NUMBER

Extractor = Callable[[str], str | None]
Which = Literal["first", "last"]


@dataclass(frozen=True)
class _Search:
    find: Callable[[str], Iterable[str | None]]
    name: str
    which: Which

    def __post_init__(self) -> None:
        if self.which not in ("first", "last"):
            raise GraftError(f"which must be 'first' or 'last', not {self.which!r}.")

    @property
    def setting(self) -> str | None:
        return self.name if self.which == "last" else None

    def __call__(self, text: str) -> str | None:
        found = list(self.find(text))
        return (found[0 if self.which == "first" else -1] or "").strip() or None if found else None


def boxed(which: Which = "last") -> Extractor:
    """The inside of `\\boxed{...}`, with its braces balanced. An unclosed box gives nothing."""

    def find(text: str) -> list[str | None]:
        boxes: list[str | None] = []
        depth = start = 0
        for token in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
            opens_box = token[0].startswith("\\boxed")
            if opens_box and not depth:
                boxes.append(None)
                depth, start = 1, token.end()
            elif depth:
                depth += (opens_box or token[0] == "{") - (token[0] == "}")
                if not depth:
                    boxes[-1] = text[start : token.start()]
        return boxes

    return _Search(find, "boxed", which)


def after(marker: str, which: Which = "last") -> Extractor:
    """The first line of text after a marker, such as `####` or `Answer:`."""
    if not marker:
        raise GraftError("`after` needs a marker, as in after:####.")
    return _Search(
        lambda text: [part.strip().partition("\n")[0] for part in text.split(marker)[1:]], f"after:{marker}", which
    )


def tag(name: str = "answer", which: Which = "last") -> Extractor:
    """What stands between `<name>` and `</name>`."""

    def find(text: str) -> list[str]:
        closed = (part.partition(f"</{name}>") for part in text.split(f"<{name}>")[1:])
        return [inside for inside, end, _ in closed if end]

    return _Search(find, f"tag:{name}", which)


def regex(pattern: str, which: Which = "last") -> Extractor:
    """A match's first group, or all of the match if the pattern has none."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise GraftError(f"{pattern!r} is not a regular expression: {error}.") from None
    group = min(compiled.groups, 1)
    return _Search(lambda text: [match[group] for match in compiled.finditer(text)], f"regex:{pattern}", which)


def last_number() -> Extractor:
    """The last number, as it is written."""
    return _Search(lambda text: [match[0] for match in NUMBER.finditer(text)], "last_number", "last")


def whole() -> Extractor:
    """All of the text."""
    return _Search(lambda text: [text], "whole", "last")


def first_of(*extractors: Extractor) -> Extractor:
    """What the first of these to find anything finds."""
    return lambda text: next((found for extract in extractors if (found := extract(text)) is not None), None)


def chain(*stages: Extractor | list[Extractor]) -> Extractor:
    """Each stage searches what the one before it found. A stage that is a list tries its extractors in order."""
    extractors = [parse(stage) for stage in stages]

    def extract(text: str) -> str | None:
        found: str | None = text
        for extractor in extractors:
            found = None if found is None else extractor(found)
        return found

    return extract


def auto() -> Extractor:
    """A box, else an `<answer>` tag, else what follows `####`, else the whole text."""
    marked = first_of(boxed(), tag(), after("####"), whole())
    return _Search(lambda text: [marked(text)], "auto", "last")


NAMED: naming.Makers = {make.__name__: make for make in (auto, boxed, after, tag, regex, last_number, whole)}


def parse(written: Any) -> Extractor:
    """An extractor from a function, a setting such as `after:####`, or a list of those to try in order."""
    if isinstance(written, list | tuple):
        return first_of(*map(parse, written))
    extractor: Extractor = naming.function(written, NAMED)
    return extractor
