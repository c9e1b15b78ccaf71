"""Train the vanilla policy gradient on CartPole, then act with the saved policy."""

import tempfile

import gymnasium

import graftrl

with graftrl.make("vpg", "CartPole-v1", steps=100_000, lr=1e-2, baseline=True, seed=0) as algo:
    algo.train()
    print(algo.evaluate(episodes=20))

    with tempfile.TemporaryDirectory() as folder:
        algo.save(folder)
        policy = graftrl.load_policy(folder)

observation, _ = gymnasium.make("CartPole-v1").reset(seed=0)
print("For", observation, "the policy chooses", policy.act(observation))
