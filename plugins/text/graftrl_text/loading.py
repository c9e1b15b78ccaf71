"""Hugging Face models and adapters, loaded without running any code or pickle that comes with them."""

import copy
from typing import Any

import torch
import transformers

from graftrl import GraftError


def load_model(source: Any, frozen_dtype: torch.dtype, adding_adapter: bool) -> Any:
    """A model, or an adapter on its base, by name or folder; or a copy of the caller's own."""
    if not isinstance(source, str):
        return copy.deepcopy(source)
    try:
        if transformers.utils.peft_utils.find_adapter_config_file(source) is None:
            return _pretrained(source, frozen_dtype if adding_adapter else torch.float32)
        import peft

        config = peft.PeftConfig.from_pretrained(source)
        if not isinstance(config, peft.LoraConfig) or config.megatron_config:  # The latter names a module to import.
            raise ValueError("only plain LoRA adapters are supported")
        transformers.utils.hub.cached_file(source, peft.utils.SAFETENSORS_WEIGHTS_NAME)
        base = _pretrained(str(config.base_model_name_or_path), frozen_dtype)
        return peft.PeftModel.from_pretrained(base, source, config=config, is_trainable=True)
    except (OSError, ValueError) as error:
        raise _refusal("model", source, error) from None


def _pretrained(source: str, dtype: torch.dtype) -> Any:
    # A model's config may name kernels to fetch and run. None sets those aside for the library's own.
    return transformers.AutoModelForCausalLM.from_pretrained(
        source,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation=None,
        experts_implementation=None,
    )


def has_tokenizer(source: str) -> bool:
    """An adapter may come without one, and then uses its base model's."""
    try:
        return transformers.utils.hub.cached_file(source, "tokenizer_config.json") is not None
    except OSError:
        return False


def load_tokenizer(source: Any) -> Any:
    if not isinstance(source, str):
        return copy.deepcopy(source)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("there is no vocabulary. Give one with tokenizer=NAME")
    except (OSError, ValueError) as error:
        raise _refusal("tokenizer", source, error) from None
    return tokenizer


def add_adapter(model: Any, rank: int, alpha: float | None, targets: tuple[str, ...]) -> Any:
    import peft

    if is_adapted(model):
        raise GraftError("The model has an adapter already, which is trained as it is. Leave out lora_rank.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,  # type: ignore[arg-type]
        target_modules=list(targets) or "all-linear",
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise GraftError(f"Cannot add the adapter: {error}") from None


def is_adapted(model: Any) -> bool:
    return hasattr(model, "merge_and_unload")


def _refusal(what: str, source: str, error: Exception) -> GraftError:
    return GraftError(f"Cannot load the {what} {source!r}: {str(error).strip().partition(chr(10))[0]}")
