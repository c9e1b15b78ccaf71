"""Two agents, each with a pole to balance and a head of its own, on one encoder that you write."""

import tempfile

from torch import nn

import graftrl


class Encoder(nn.Module):
    """It is made from the observation space, and turns `[B, ...]` observations into `[B, features]`."""

    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 32), nn.LayerNorm(32), nn.Tanh())

    def forward(self, obs):
        return self.layers(obs)


def main(seed=0):
    env = "pettingzoo:graftrl/cartpoles-v0"
    with graftrl.make("shared-encoder-vpg", env, encoder=Encoder, steps=40_000, lr=3e-3, seed=seed) as algo:
        print(algo.train().evaluate(episodes=10))

        with tempfile.TemporaryDirectory() as folder:
            algo.save(folder)
            policy = graftrl.load_policy(folder, policy="pole_1", encoder=Encoder)

    print("When its pole leans to the right, pole_1 chooses", policy.act([0, 0, 0.1, 0]))


if __name__ == "__main__":
    main()
