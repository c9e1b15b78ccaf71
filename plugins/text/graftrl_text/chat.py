"""From messages to tokens and back. Sampled tokens are never turned into text and tokenised again."""

from typing import Any

import jinja2

from graftrl import GraftError
from graftrl_text.generation import Reply
from graftrl_text.messages import Messages

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
)
"""For a tokenizer that has no chat template: each message on a line."""

_STAND_IN = "GRAFTRL0REPLY"


class Chat:
    """A tokenizer under its chat template."""

    def __init__(self, tokenizer: Any, model: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        tokenizer.chat_template = template or tokenizer.chat_template or PLAIN_TEMPLATE
        sources = (tokenizer, model.config.get_text_config(), model.generation_config)
        named = [getattr(source, "eos_token_id", None) for source in sources]
        listed = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        self.stop_tokens = frozenset(token for ids in listed for token in ids)

    def render(self, messages: Messages) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except jinja2.TemplateError as error:
            raise GraftError(f"The model's chat template refuses the messages: {error}") from None

    def prompt(self, messages: Messages) -> list[int]:
        return self._encode(self.render(messages))

    def text(self, reply: Reply) -> str:
        tokens = reply.tokens[:-1] if reply.finished else reply.tokens
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def between(self, reply: Reply, messages: Messages) -> list[int]:
        """The tokens from the end of a reply, through the env's `messages`, to the start of the next reply."""
        turn = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        _, found, rest = self.render(turn + messages).partition(_STAND_IN)
        if not found:
            raise GraftError("The model's chat template leaves out earlier replies, so it cannot hold a conversation.")
        tokens = self._encode(rest)
        # The template closes the turn, which a reply that ended by itself has done already.
        return tokens[1:] if reply.finished and tokens[:1] == reply.tokens[-1:] else tokens

    def _encode(self, text: str) -> list[int]:
        # JSON can hold half of a surrogate pair, which tokenizers refuse.
        return list(
            self.tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False, verbose=False)
        )
