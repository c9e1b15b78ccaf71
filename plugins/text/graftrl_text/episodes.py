"""Plays episodes with a language model, and keeps the very tokens that it sampled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graftrl import Batch
from graftrl_text import packing
from graftrl_text.causal_lm import CausalLM
from graftrl_text.generation import Reply
from graftrl_text.messages import Messages, StepResult

Respond = Callable[[dict[int, str]], list[StepResult]]
"""From the replies of the episodes that are still going, by their index, to the env's results."""


@dataclass
class Episode:
    """`tokens` is all that follows the prompt, and `sampled` says which of those the model wrote."""

    messages: Messages
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    results: list[StepResult] = field(default_factory=list)
    cut: bool = False
    """Whether a reply reached the length limit."""
    overflowed: bool = False
    """Whether it was ended because the conversation filled the model's context."""

    @property
    def reward(self) -> float | None:
        scored = [result.reward for result in self.results if result.reward is not None]
        return math.fsum(scored) if scored and not self.error else None

    @property
    def parts(self) -> dict[str, float]:
        """Each named part of the reward, summed over the turns."""
        parts: dict[str, float] = {}
        for result in [] if self.error else self.results:
            for name, value in result.info["rewards"].items():
                parts[name] = parts.get(name, 0) + value
        return parts

    @property
    def error(self) -> str | None:
        """Why its last step went unscored, which leaves all of it unscored."""
        return self.results[-1].info.get("error") if self.results else None

    def record(self) -> dict[str, Any]:
        """For people to read."""
        info = self.results[-1].info
        shown = {name: info[name] for name in ("answer", "gold", "status", "error") if info.get(name) is not None}
        return {"reward": self.reward, "rewards": self.parts, **shown, "messages": self.messages}

    def extend(self, tokens: list[int], log_probs: list[float] | None = None) -> None:
        self.tokens += tokens
        self.sampled += [log_probs is not None] * len(tokens)
        self.log_probs += log_probs or [0.0] * len(tokens)


def play(module: CausalLM, episodes: Sequence[Episode], respond: Respond, deterministic: bool) -> None:
    """Play episodes to their ends, turn by turn and side by side."""
    going = dict(enumerate(episodes))
    while going:
        replies = module.generate([episode.prompt + episode.tokens for episode in going.values()], deterministic)
        texts = dict(zip(going, map(module.chat.text, replies), strict=True))
        for index, reply, result in zip(texts, replies, respond(texts), strict=True):
            if not _goes_on(module, going[index], reply, texts[index], result):
                del going[index]


def _goes_on(module: CausalLM, episode: Episode, reply: Reply, text: str, result: StepResult) -> bool:
    episode.extend(reply.tokens, reply.log_probs)
    episode.results.append(result)
    episode.cut |= not reply.finished
    said = [*episode.messages, {"role": "assistant", "content": text}]
    episode.messages = said if result.observation is None else result.observation.messages
    if result.done:
        return False
    between = module.chat.between(reply, episode.messages[len(said) :])
    episode.overflowed = len(episode.prompt) + len(episode.tokens) + len(between) >= module.context_length
    if not episode.overflowed:
        episode.extend(between)
    return not episode.overflowed


def as_rollout(episodes: Sequence[Episode], group_size: int, device: torch.device) -> Batch:
    """`[group_size, prompts]`, from episodes that come group by group. An unscored one has weight 0."""
    rewards = [episode.reward for episode in episodes]
    terminated = torch.tensor(
        [any(result.terminated for result in episode.results) for episode in episodes], device=device
    )
    rows = {
        "obs": packing.padded([episode.prompt for episode in episodes], torch.long, device),
        "obs_length": torch.tensor([len(episode.prompt) for episode in episodes], device=device),
        "action": packing.padded([episode.tokens for episode in episodes], torch.long, device),
        "sampled": packing.padded([episode.sampled for episode in episodes], torch.bool, device),
        "log_prob": packing.padded([episode.log_probs for episode in episodes], torch.float32, device),
        "reward": torch.tensor([reward or 0.0 for reward in rewards], device=device),
        "weight": torch.tensor([float(reward is not None) for reward in rewards], device=device),
        "valid": torch.ones_like(terminated),
        "terminated": terminated,
        "truncated": ~terminated,
    }
    return {name: column.unflatten(0, (-1, group_size)).transpose(0, 1) for name, column in rows.items()}
