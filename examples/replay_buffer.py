"""A replay buffer by itself, on your own dataclass: no env, no algorithm."""

from dataclasses import dataclass

import torch

from graftrl_replay import ReplayBuffer


@dataclass
class Episode:
    prompt: str
    tokens: torch.Tensor
    reward: float


def collate(episodes):
    return {
        "tokens": torch.nn.utils.rnn.pad_sequence([episode.tokens for episode in episodes], batch_first=True),
        "reward": torch.tensor([episode.reward for episode in episodes]),
    }


def make_buffer():
    """Two learners take two episodes each. An episode serves twice, and only while it is at most one version old."""
    return ReplayBuffer[Episode](capacity=100, batch_size=2, shards=2, max_age=1, max_uses=2, collate=collate, seed=0)


buffer = make_buffer()
for version in range(4):
    for length in range(1, 4):
        buffer.add(Episode(f"Count to {length}.", torch.arange(length), reward=1 / length), version=version)
    batches = buffer.sample(version=version)
    shapes = "too few to draw" if batches is None else [tuple(batch["tokens"].shape) for batch in batches]
    print(f"Version {version}: {len(buffer)} episodes, {shapes}")

# The state is tensors and plain data. The buffer's type tells it what to make of them.
restored = make_buffer()
restored.load_state_dict(buffer.state_dict())
print("The newest after loading:", restored.items()[-1])
