"""Tiny random models with a tokenizer of single characters, so that no test downloads anything."""

import string

import pytest
import tokenizers
import torch
import transformers

import graftrl

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL = ["<end>", "<stop>", "<unknown>", "<system>", "<user>", "<assistant>"]


def character_tokenizer(characters):
    """Its one merge is "ab", and it pads with its end token."""
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys([*SPECIAL, "a", "b", "ab", *characters]))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")], unk_token="<unknown>"))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<end>", unk_token="<unknown>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def tiny():
    """Call it for the `model` and `tokenizer` settings."""
    transformers.logging.disable_progress_bar()

    def make(kind="llama", characters=string.digits, **changes):
        tokenizer = character_tokenizer(characters)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
        sizes |= {} if kind == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
        tokens = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": None, "pad_token_id": 0}
        settings = sizes | tokens | {"initializer_range": 0.1} | changes
        config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in settings.items() if v is not ...})
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return {"model": transformers.AutoModelForCausalLM.from_config(config), "tokenizer": tokenizer}

    return make


@pytest.fixture(scope="session")
def model_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in tiny().values():
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def grpo(model_folder):
    """Call it for a small run whose task is to repeat the last digit. Settings given as `...` are left out."""
    rows = [{"question": f"{i:02}", "answer": i % 10} for i in range(100)]
    small = {"model": model_folder, "data": rows, "max_reply_tokens": 4, "prompts_per_step": 3, "group_size": 5}
    small |= {"steps": 4, "lr": 1e-3, "seed": 0, "quiet": True}
    return lambda **settings: graftrl.make("grpo", **{k: v for k, v in (small | settings).items() if v is not ...})
