"""What `load_policy` gives for a language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graftrl_text.causal_lm import CausalLM
from graftrl_text.messages import as_messages


class TextPolicy:
    """Replies to prompts, under the run's chat template and system prompt."""

    def __init__(self, module: CausalLM) -> None:
        self.module = module.eval()

    def act(self, prompt: Any, deterministic: bool = True) -> Any:
        """The reply to a text or to a list of chat messages; or the replies to a list of those."""
        several = isinstance(prompt, list | tuple) and not any(isinstance(item, Mapping) for item in prompt)
        module, system_prompt = self.module, self.module.spaces.extra["system_prompt"]
        contexts = [module.chat.prompt(as_messages(one, system_prompt)) for one in (prompt if several else [prompt])]
        for number, context in enumerate(contexts, 1):
            module.check_fits(context, f"input {number}")
        replies = [module.chat.text(reply) for reply in module.generate(contexts, deterministic)]
        return replies if several else replies[0]

    def save_pretrained(self, folder: str | Path, merge: bool = False) -> Path:
        """Write the model in Hugging Face's format. `merge` folds a LoRA adapter into its base."""
        return self.module.save_pretrained(folder, merge)
