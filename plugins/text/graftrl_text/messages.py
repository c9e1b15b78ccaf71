"""What text envs give: chat messages, observations and the results of steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graftrl import GraftError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Observation:
    """The conversation that the next reply continues."""

    messages: Messages

    @property
    def question(self) -> str:
        """The text of the last message."""
        return str(self.messages[-1]["content"])


@dataclass(frozen=True)
class StepResult:
    """A reward of None means unscored. An episode that goes on has an `observation`."""

    reward: float | None
    info: dict[str, Any] = field(default_factory=dict)
    terminated: bool = True
    truncated: bool = False
    observation: Observation | None = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


def as_messages(prompt: Any, system_prompt: str | None = None) -> Messages:
    """Chat messages, from the user's text, one message or several. Their own system message wins."""
    if isinstance(prompt, str):
        prompt = {"role": "user", "content": prompt}
    messages = [prompt] if isinstance(prompt, Mapping) else prompt
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise GraftError(f'Expected text, or messages with a "role" and a text "content", but got {prompt!r:.80}.')
    system = system_prompt is not None and messages[0]["role"] != "system"
    return [{"role": "system", "content": system_prompt}] * system + [dict(message) for message in messages]


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
