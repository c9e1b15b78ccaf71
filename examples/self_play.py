"""PPO learns tic-tac-toe against itself and its past versions, then meets a random player. Needs pygame-ce."""

import tempfile

import graftrl

SETTINGS = {
    "env_kwargs": {"screen_height": 1},  # The env makes a new picture of the board at each reset.
    "steps": 50_000,
    "pool_size": 10,
    "pool_every": 5_000,
    "num_envs": 32,
    "rollout_steps": 32,
    "batch_size": 256,
    "epochs": 4,
    "hidden": 128,
    "activation": "relu",
    "normalize": False,
    "lr": "5e-3..0",
    "entropy": "0.2..0.02",
}


def main(seed=0):
    with (
        graftrl.make("ppo", "pettingzoo:classic/tictactoe-v3", seed=seed, **SETTINGS) as algo,
        tempfile.TemporaryDirectory() as folder,
    ):
        algo.train().save(folder)
        for order, other in (("first", "player_2"), ("second", "player_1")):
            returns = graftrl.evaluate(folder, episodes=400, seats={other: "random"}).returns
            print(f"Moving {order}: won {returns.count(1)}, drew {returns.count(0)}, lost {returns.count(-1)}")


if __name__ == "__main__":
    main()
