"""Sampling replies. Each distinct context is read once, and a finished reply leaves the batch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graftrl import GraftError
from graftrl_text import decoding, packing
from graftrl_text.packing import Tokens


@dataclass
class Reply:
    """The sampled tokens, with the stop token if one came, and the log-probability of each."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


@dataclass(frozen=True)
class Sampler:
    """Draws from the whole distribution at a temperature: any filter would have to be in the scoring too."""

    model: Any
    as_trees: bool
    stop_tokens: Collection[int]
    temperature: float
    greedy: bool
    token_budget: int
    batch_size: int

    def replies(self, contexts: Sequence[Tokens], limits: Sequence[int]) -> list[Reply]:
        """A reply to each context, of at most its limit of tokens."""
        replies: dict[int, Reply] = {}
        with decoding.weights_first(self.model):
            for batch in self._batches(contexts):
                sampled = self._sample([contexts[i] for i in batch], [limits[i] for i in batch])
                replies.update(zip(batch, sampled, strict=True))
        return [replies[i] for i in range(len(contexts))]

    def _batches(self, contexts: Sequence[Tokens]) -> Iterator[list[int]]:
        # Off the tree path nothing is padded, so only contexts of one length go together.
        alike: dict[int, list[int]] = {}
        for i, context in enumerate(contexts):
            alike.setdefault(0 if self.as_trees else len(context), []).append(i)
        for indices in alike.values():
            for start in range(0, len(indices), self.batch_size):
                yield indices[start : start + self.batch_size]

    def _sample(self, contexts: Sequence[Tokens], limits: Sequence[int]) -> list[Reply]:
        logits, cache, inputs = self._read_trees(contexts) if self.as_trees else self._read_plain(contexts)
        replies = [Reply() for _ in contexts]
        going = list(range(len(contexts)))
        while True:
            tokens, log_probs = self._draw(logits)
            for row, token, log_prob in zip(going, tokens.flatten().tolist(), log_probs.tolist(), strict=True):
                replies[row].tokens.append(token)
                replies[row].log_probs.append(log_prob)
                replies[row].finished = token in self.stop_tokens
            kept = [i for i, row in enumerate(going) if not replies[row].finished]
            kept = [i for i in kept if len(replies[going[i]].tokens) < limits[going[i]]]
            if not kept:
                return replies
            if len(kept) < len(going):
                index = torch.tensor(kept, device=tokens.device)
                cache.reorder_cache(index)
                going, tokens = [going[i] for i in kept], tokens[index]
                inputs = {name: value[index] for name, value in inputs.items()}
            if inputs:
                mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=True)
                inputs = {"attention_mask": mask, "position_ids": inputs["position_ids"] + 1}
            logits = self.model(input_ids=tokens, cache=cache, use_cache=True, **inputs).logits[:, -1]

    def _draw(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = tempered(logits, self.temperature).softmax(-1)
        if self.greedy:
            tokens = probabilities.argmax(-1, keepdim=True)
        else:
            # One random number a row, where `multinomial` draws one for every token of the vocabulary.
            cumulative = probabilities.double().cumsum_(-1)
            point = torch.rand_like(cumulative[:, -1:]) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, point, right=True).clamp(max=logits.shape[-1] - 1)
        chosen = probabilities.gather(-1, tokens).squeeze(-1).log()
        if chosen.isnan().any():
            raise GraftError("The model's outputs are NaN. If training did this, go on from before with a lower lr.")
        return tokens, chosen

    def _read_trees(self, contexts: Sequence[Tokens]) -> tuple[Tensor, Any, dict[str, Tensor]]:
        """Passes over trees of contexts, whose keys and values are then dealt out to a row for each context."""
        device, width = self.model.device, max(map(len, contexts))
        logits, dealt = [], []
        for run in packing.runs(contexts, self.token_budget, as_trees=True):
            tree = packing.Tree(contexts[run])
            ends, rows = torch.tensor([path[-1] for path in tree.paths], device=device).unique(return_inverse=True)
            outputs = self.model(**tree.inputs(self.model.dtype, device), use_cache=True, logits_to_keep=ends)
            logits.append(outputs.logits[0, rows])
            dealt.append((outputs.cache, packing.padded(tree.paths, torch.long, device, width)))

        def by_row(depth: int, name: str) -> Tensor:
            return torch.cat([getattr(cache.layers[depth], name)[0, :, at].transpose(0, 1) for cache, at in dealt])

        for depth in range(len(outputs.cache.layers)):
            outputs.cache.layers[depth] = decoding.RoomyLayer(by_row(depth, "keys"), by_row(depth, "values"))
        lengths = torch.tensor([[len(context)] for context in contexts], device=device)
        mask = torch.arange(width, device=device) < lengths
        return torch.cat(logits), outputs.cache, {"attention_mask": mask, "position_ids": lengths - 1}

    def _read_plain(self, contexts: Sequence[Tokens]) -> tuple[Tensor, Any, dict[str, Tensor]]:
        distinct, rows = torch.tensor(contexts, device=self.model.device).unique(dim=0, return_inverse=True)
        outputs = self.model(input_ids=distinct, use_cache=True, logits_to_keep=1)
        if getattr(outputs, "cache", None) is None:
            raise GraftError(f"Models of type {self.model.config.model_type!r} give no cache, which sampling needs.")
        outputs.cache.reorder_cache(rows)
        return outputs.logits[rows, -1], outputs.cache, {}
