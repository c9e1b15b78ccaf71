"""Token sequences as one row in which every shared beginning appears once: a tree, with a mask to match."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tokens = Sequence[int]

TREE_MODELS = frozenset(
    ("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3")
)
"""Architectures that take order from the mask and the positions alone. The tests check each."""

LITTLE_SHARED = 1 / 8
"""The share of a tree that may be computed again for the sake of smaller ones."""


def takes_trees(config: Any) -> bool:
    """Whether a model gives a sequence in a tree the outputs that it would give it alone."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        config.model_type in TREE_MODELS
        and getattr(config, "sliding_window", None) is None
        and rope in ("default", "linear", "llama3", "yarn")  # The others depend on the longest sequence of a pass.
        and config._attn_implementation in ("sdpa", "eager")
    )


class Tree:
    """`paths[i]` holds the place in the row of each token of sequence i."""

    def __init__(self, sequences: Sequence[Tokens] = ()) -> None:
        self.paths: list[list[int]] = []
        self._places: dict[tuple[int, int], int] = {}
        for sequence in sequences:
            self.add(sequence)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, sequence: Tokens) -> None:
        path = [-1]
        for token in sequence:
            path.append(self._places.setdefault((path[-1], token), len(self._places)))
        self.paths.append(path[1:])

    def inputs(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """A model's arguments. Each token sees itself and its ancestors."""
        tokens = torch.tensor([[token for _, token in self._places]], device=device)
        if len(self) == max(map(len, self.paths)):  # With no branch there is no need of a mask, which is quadratic.
            return {"input_ids": tokens}
        sees = np.eye(len(self), dtype=bool)
        positions = [0] * len(self)
        for place, (parent, _) in enumerate(self._places):
            if parent >= 0:
                sees[place] |= sees[parent]
                positions[place] = positions[parent] + 1
        mask = torch.zeros(sees.shape, dtype=dtype, device=device)
        mask.masked_fill_(torch.from_numpy(~sees).to(device), torch.finfo(dtype).min)
        return {
            "input_ids": tokens,
            "position_ids": torch.tensor([positions], device=device),
            "attention_mask": mask[None, None],
        }


def runs(sequences: Sequence[Tokens], budget: int, as_trees: bool, enough: int = sys.maxsize) -> Iterator[slice]:
    """Neighbouring sequences that together take at most `budget` tokens. A longer one raises it to its length.

    A tree of `enough` tokens ends sooner, at a sequence that shares little of it.
    """
    start, longest, tree = 0, 0, Tree()
    for end, sequence in enumerate(sequences):
        longest, before = max(longest, len(sequence)), len(tree)
        if as_trees:
            tree.add(sequence)
        shared = before + len(sequence) - len(tree)
        apart = before >= enough and len(sequence) > shared and shared <= LITTLE_SHARED * before
        if apart or (len(tree) if as_trees else longest * (end + 1 - start)) > max(budget, longest):
            yield slice(start, end)
            start, longest, tree = end, len(sequence), Tree([sequence] * as_trees)
    if sequences:
        yield slice(start, len(sequences))


def padded(rows: Sequence[Sequence[Any]], dtype: torch.dtype, device: torch.device, width: int = 0) -> Tensor:
    """Rows of any lengths as one tensor, with zeros on the right."""
    width = max(width, *map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype, device=device)
