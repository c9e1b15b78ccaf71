"""`CausalLM`: a Hugging Face language model as an `RLModule`."""

import copy
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from gymnasium.spaces import Discrete
from pydantic import Field
from torch import Tensor

import graftrl
from graftrl import Batch, GraftError
from graftrl_text import loading, packing
from graftrl_text.chat import Chat
from graftrl_text.generation import Reply, Sampler, tempered
from graftrl_text.packing import Tokens

BUSY_CPU_TOKENS = 256
"""A pass of this many tokens keeps a CPU busy. A longer one only adds to the attention and the memory."""


def text_spaces(system_prompt: str | None = None) -> graftrl.Spaces:
    """The tokenizer says what is seen and said, so the Gymnasium spaces are only stand-ins."""
    return graftrl.Spaces(Discrete(1), Discrete(1), policy="graftrl-text/text", extra={"system_prompt": system_prompt})


class CausalLM(graftrl.RLModule):
    """A causal language model from Hugging Face, trained whole or through a LoRA adapter.

    `forward` reads `obs` (the prompt's tokens) with `obs_length`, `action` (all the tokens after it) and `sampled`
    (which of those to score). Its `log_prob` has the shape of `action`, and is 0 where nothing is scored.
    """

    class Config(graftrl.RLModule.Config):
        model: Any
        """A name on the Hugging Face Hub, or a folder; of a whole model, or of a LoRA adapter to train on."""
        tokenizer: Any = None
        """A name or a folder; none means the model's."""
        chat_template: str | None = None
        """A Jinja template, in place of the tokenizer's."""
        max_reply_tokens: graftrl.Count = 256
        """The length limit of a reply."""
        temperature: Annotated[float, Field(gt=0)] = 1.0
        """Divides the logits, in sampling and in scoring alike."""
        lora_rank: graftrl.Count | None = None
        """Train a new LoRA adapter of this rank, and leave the model's own weights alone."""
        lora_alpha: Annotated[float, Field(gt=0)] | None = None
        """The adapter's scale is this over its rank; none means twice the rank."""
        lora_targets: Annotated[tuple[str, ...], graftrl.Listed] = ()
        """Names of the layers to adapt; by default all linear ones but the output's."""
        precision: Literal["auto", "float32", "bfloat16"] = "auto"
        """Of the arithmetic; auto is bfloat16 on a GPU that has it. Trained weights stay in float32."""
        micro_batch_tokens: graftrl.Count = 2048
        """Tokens to compute at a time, to save memory. The step is still that of the whole batch."""
        generation_batch_size: graftrl.Count = 128
        """Replies to sample at a time."""
        share_prompts: bool = True
        """Compute the beginning that sequences share only once, where the model allows it."""

        @pydantic.field_validator("model", "tokenizer")
        @classmethod
        def _located(cls, source: Any, info: pydantic.ValidationInfo) -> Any:
            if info.field_name == "tokenizer" and source in (None, "none"):
                return None
            if isinstance(source, str | os.PathLike):
                folder = Path(source).expanduser()
                if folder.is_dir():
                    return str(folder.resolve())
                if folder.is_absolute() or not isinstance(source, str) or source.startswith("."):
                    raise ValueError("there is no such folder")
            elif not hasattr(source, "save_pretrained"):
                raise ValueError("expected a name, a folder, or an object from transformers")
            return source

        def unused(self) -> dict[str, str]:
            unused = dict.fromkeys(("normalize", "critic_only"), "a language model reads tokens")
            if self.lora_rank is None:
                unused |= dict.fromkeys(("lora_alpha", "lora_targets"), "it needs lora_rank")
            return unused

    config: Config

    def __init__(
        self, spaces: graftrl.Spaces | None = None, context: graftrl.Context | None = None, /, **settings: Any
    ) -> None:
        super().__init__(spaces or text_spaces(), context, **settings)

    def setup(self) -> None:
        config = self.config
        if config.tokenizer is None and not isinstance(config.model, str):
            raise GraftError("A model that is given as an object needs its `tokenizer` too.")
        able = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._halved = config.precision == "bfloat16" or (config.precision == "auto" and able)
        frozen_dtype = torch.bfloat16 if self._halved else torch.float32
        self.model = loading.load_model(config.model, frozen_dtype, config.lora_rank is not None)
        if config.lora_rank is not None:
            self.model = loading.add_adapter(self.model, config.lora_rank, config.lora_alpha, config.lora_targets)
        for parameter in self.trained().values():
            parameter.data = parameter.data.float()  # A step is far smaller than bfloat16 can resolve.
        self.model.eval()
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if self.device.type == "cpu" and type(embedding) is torch.nn.Embedding and embedding.weight is head.weight:
            embedding.sparse = True  # Its few rows are added to the head's gradient, and not to a table of zeros first.
        self.chat = Chat(loading.load_tokenizer(self._tokenizer_source()), self.model, config.chat_template)
        self.shares_prompts = config.share_prompts and packing.takes_trees(self.model.config)
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        self.context_length: int = positions or sys.maxsize
        if loading.is_adapted(self.model):
            self.register_state_dict_post_hook(_drop_frozen)  # type: ignore[no-untyped-call]
            self.register_load_state_dict_pre_hook(_keep_frozen)  # type: ignore[no-untyped-call]

    def _tokenizer_source(self) -> Any:
        config = self.config
        if config.tokenizer is not None:
            return config.tokenizer
        return config.model if loading.has_tokenizer(config.model) else self.model.config.name_or_path

    def train(self, mode: bool = True) -> Self:
        """The model stays in eval mode: under dropout a reply's score would not be the sampler's."""
        self.training = mode
        return self

    def trained(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that training moves, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        rows, steps = batch["sampled"].nonzero(as_tuple=True)
        log_prob = torch.zeros(batch["action"].shape, device=self.device)
        if len(rows):
            # The logits for a token are those of the position before it.
            logits, which = self._logits(_sequences(batch), rows, batch["obs_length"][rows] + steps - 1)
            every = tempered(logits, self.config.temperature).log_softmax(-1)
            log_prob[rows, steps] = every[which, batch["action"][rows, steps]]
        return {"log_prob": log_prob}

    def _logits(self, sequences: list[Tokens], rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and which of them belongs to each of the `positions` in `rows`."""
        with self._autocast():
            if self.shares_prompts:
                tree = packing.Tree(sequences)
                places = packing.padded(tree.paths, torch.long, self.device)[rows, positions]
                kept, which = places.unique(return_inverse=True)
                inputs = tree.inputs(self.model.dtype, self.device)
                return self.model(**inputs, use_cache=False, logits_to_keep=kept).logits.squeeze(0), which
            # Padding on the right needs no mask, since no token sees what follows it.
            scored, rows = rows.unique(return_inverse=True)
            tokens = packing.padded(sequences, torch.long, self.device)[scored]
            mask = torch.ones_like(tokens)
            wanted = tokens.shape[1] - int(positions.min())
            logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False, logits_to_keep=wanted).logits
            return logits[rows, positions - tokens.shape[1]], torch.arange(len(rows), device=self.device)

    def micro_batches(self, batch: Batch) -> Iterator[slice]:
        """Runs of rows that each fit `micro_batch_tokens`."""
        budget = self.config.micro_batch_tokens
        enough = BUSY_CPU_TOKENS if self.device.type == "cpu" else budget
        return packing.runs(_sequences(batch), budget, self.shares_prompts, enough)

    def check_fits(self, prompt: Tokens, where: str) -> None:
        """Refuse a prompt that leaves no room for a whole reply."""
        if not prompt:
            raise GraftError(f"The prompt of {where} has no tokens.")
        if len(prompt) + self.config.max_reply_tokens > self.context_length:
            raise GraftError(
                f"The prompt of {where} is too long: its {len(prompt):,} tokens and max_reply_tokens="
                f"{self.config.max_reply_tokens:,} pass the model's limit of {self.context_length:,}. Shorten either."
            )

    def generate(self, contexts: Sequence[Tokens], deterministic: bool = False) -> list[Reply]:
        """A reply to each sequence of tokens."""
        config = self.config
        limits = [min(config.max_reply_tokens, self.context_length - len(context)) for context in contexts]
        if min(limits, default=1) < 1:
            raise GraftError(f"A context fills the model's limit of {self.context_length:,} tokens.")
        sizes = config.micro_batch_tokens, config.generation_batch_size
        sampler = Sampler(
            self.model, self.shares_prompts, self.chat.stop_tokens, config.temperature, deterministic, *sizes
        )
        # Inference mode is the quicker, but autocast keeps no cast weights under it, and other models keep buffers.
        with torch.inference_mode(self.shares_prompts and not self._halved), torch.no_grad(), self._autocast():
            return sampler.replies(contexts, limits)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._halved)

    def save_pretrained(self, folder: str | Path, merge: bool = False, replace: bool = False) -> Path:
        """Write the model, or its adapter unless `merge`, and the tokenizer, for `from_pretrained`."""
        folder = Path(folder).expanduser().resolve()
        if folder.exists() and not (folder.is_dir() and (replace or not any(folder.iterdir()))):
            raise GraftError(f"{folder} already exists, and is never overwritten. Choose another folder.")
        merging = merge and loading.is_adapted(self.model)
        model = copy.deepcopy(self.model).float().merge_and_unload() if merging else self.model
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".unfinished", dir=folder.parent) as scratch:
                model.save_pretrained(Path(scratch, "new"))
                self.chat.tokenizer.save_pretrained(Path(scratch, "new"))
                if folder.exists():
                    folder.rename(Path(scratch, "old"))
                Path(scratch, "new").rename(folder)
        except OSError as error:
            raise GraftError(f"Cannot write {folder}: {error}.") from None
        return folder


def _sequences(batch: Batch) -> list[Tokens]:
    """What the model must read of each row: up to, and without, its last token to score."""
    sampled = batch["sampled"]
    ends = (sampled * torch.arange(1, sampled.shape[1] + 1, device=sampled.device)).amax(1)
    columns = (column.tolist() for column in (batch["obs"], batch["obs_length"], batch["action"], ends))
    return [obs[:length] + action[: end - 1] if end else [] for obs, length, action, end in zip(*columns, strict=True)]


def _frozen(module: CausalLM, prefix: str) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {prefix + name: parameter for name, parameter in named if not parameter.requires_grad}


def _drop_frozen(module: CausalLM, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Under an adapter, checkpoints leave out the base model, which is loaded by its name."""
    for name in _frozen(module, prefix):
        state.pop(name, None)


def _keep_frozen(module: CausalLM, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.update(_frozen(module, prefix))
