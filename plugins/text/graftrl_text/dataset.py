"""`Dataset`: checked rows of a question, and usually its answer."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graftrl import GraftError, notify
from graftrl_text import extractors, readers
from graftrl_text.messages import Messages, as_messages

QUESTION_COLUMNS = ("question", "prompt", "messages", "problem")

_GOLD = extractors.first_of(extractors.after("####"), extractors.boxed(), extractors.whole())


@dataclass(frozen=True)
class Problem:
    """A row's prompt and gold answer, the whole row as it was given, and the words that say where that is."""

    messages: Messages
    answer: str | None
    row: dict[str, Any]
    where: str


class Dataset:
    """A sequence of `Problem`s, from a file, a list of dicts, or a Hugging Face or torch dataset.

    With `strict`, a bad row is an error that says where it is. Otherwise it is left out, and counted in `skipped`.
    """

    def __init__(
        self,
        source: Any,
        *,
        question_column: str | None = None,
        answer_column: str = "answer",
        answer_extractor: Any = None,
        system_prompt: str | None = None,
        needs_answer: bool = False,
        strict: bool = True,
        min_rows: int = 1,
    ) -> None:
        self.options: dict[str, Any] = {
            "question_column": question_column,
            "answer_column": answer_column,
            "answer_extractor": answer_extractor,
            "system_prompt": system_prompt,
            "needs_answer": needs_answer,
            "strict": strict,
        }
        """What reads another source in the same way."""
        self._questions = QUESTION_COLUMNS if question_column is None else (question_column,)
        self._answer, self._needs_answer, self._system_prompt = answer_column, needs_answer, system_prompt
        self._extract = _GOLD if answer_extractor is None else extractors.parse(answer_extractor)
        self._problems: list[Problem] = []
        self.skipped = 0
        first = ""
        for where, row in readers.read(source, self._questions, answer_column if needs_answer else None):
            try:
                self._problems.append(self._problem(row, where))
            except GraftError as error:
                if strict:
                    raise GraftError(f"Bad {where}: {error} To skip such rows, set strict=false.") from None
                self.skipped += 1
                first = first or f" The first is {where}: {error}"
        if len(self) < max(min_rows, 1):
            raise GraftError(f"The data has {len(self)} usable rows, and needs at least {max(min_rows, 1)}.{first}")
        if self.skipped:
            notify(f"Skipped {self.skipped:,} bad rows of {self.skipped + len(self):,}.{first}")

    def __len__(self) -> int:
        return len(self._problems)

    def __getitem__(self, index: int) -> Problem:
        return self._problems[index]

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._problems)

    def _problem(self, row: Any, where: str) -> Problem:
        if isinstance(row, readers.Unreadable):
            raise GraftError(f"{row.reason}.")
        if not isinstance(row, Mapping):
            raise GraftError(f"it is a {type(row).__name__}, not a dict of columns.")
        prompt = next((cell for name in self._questions if (cell := _cell(row, name)) is not None), None)
        if prompt is None:
            raise GraftError(_lacks(row, self._questions, "question_column=NAME"))
        messages = as_messages(str(prompt) if isinstance(prompt, int | float) else prompt, self._system_prompt)
        written = _cell(row, self._answer)
        if messages[-1]["role"] == "assistant":
            # A conversation that ends with the reply holds the answer, which the model must not be shown.
            reply = messages.pop()["content"]
            written = reply if written is None else written
        if all(message["role"] == "system" for message in messages):
            raise GraftError("its messages hold no question.")
        answer = None if written is None else self._extract(_text(written))
        if answer is None and self._needs_answer:
            if written is not None:
                raise GraftError(f"answer_extractor finds nothing in {written!r:.80}.")
            raise GraftError(_lacks(row, (self._answer,), "answer_column=NAME, or give a reward_fn"))
        return Problem(messages, answer, dict(row), where)


class Order:
    """Indices in shuffled passes, so that every row comes up equally often. `position` is all of its state."""

    def __init__(self, size: int, seed: int | None = None) -> None:
        self.size, self.position = size, 0
        self._seed = random.SystemRandom().getrandbits(64) if seed is None else seed
        self._pass: tuple[int, Sequence[int]] = (-1, ())

    def take(self, count: int) -> list[int]:
        taken = []
        for position in range(self.position, self.position + count):
            number, place = divmod(position, self.size)
            if number != self._pass[0]:
                self._pass = number, random.Random(f"{self._seed}/{number}").sample(range(self.size), self.size)
            taken.append(self._pass[1][place])
        self.position += count
        return taken


def _cell(row: Mapping[str, Any], name: str) -> Any:
    """A column's value under any letter case of its name, or None if it is empty."""
    alike = (cell for key, cell in row.items() if str(key).strip().casefold() == name.casefold())
    value = row[name] if name in row else next(alike, None)
    value = value.tolist() if hasattr(value, "tolist") else value  # type: ignore[union-attr]
    empty = not value.strip() if isinstance(value, str) else isinstance(value, float) and math.isnan(value)
    return None if empty else value


def _text(answer: Any) -> str:
    return json.dumps(answer, ensure_ascii=False, default=str) if isinstance(answer, list | dict) else str(answer)


def _lacks(row: Mapping[str, Any], names: tuple[str, ...], mend: str) -> str:
    columns = ", ".join(map(str, row))
    return f"it has no value for {' or '.join(map(repr, names))} (its columns are {columns:.200}). Set {mend}."
