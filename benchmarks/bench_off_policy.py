"""DQN and SAC beside Stable-Baselines3 and SBX, with the same networks, batches and numbers of updates."""

import importlib

from harness import Contender, Workload, graftrl_rate, stable_baselines_rate

LEARNING_STARTS = 500


def ours(algorithm, env, timed, variants, **settings):
    def measure(threads):
        warm_up = LEARNING_STARTS + 1000 if algorithm == "dqn" else LEARNING_STARTS + 500
        return graftrl_rate(
            algorithm, env, warm_up, timed, threads=threads, learning_starts=LEARNING_STARTS, **settings
        )

    return Contender(measure, variants=variants)


def peer(library, algorithm, env, timed, device="cpu", **settings):
    def measure(threads):
        make = getattr(importlib.import_module(library), algorithm)
        model = make("MlpPolicy", env, seed=0, device=device, learning_starts=LEARNING_STARTS, **settings)
        return stable_baselines_rate(model, threads, LEARNING_STARTS + timed // 10, timed)

    return Contender(measure, "sb", (1,) if library == "sbx" else (1, 2))


# ε is at its last value throughout, as for most of a run, so every step calls the network.
DQN_PEER = {"batch_size": 64, "train_freq": 4, "exploration_initial_eps": 0.05, "target_update_interval": 400}

WORKLOADS = {
    "dqn-cartpole": Workload(
        "CartPole-v1, 1 env, 64×64, batch 64, an update every 4 steps",
        {
            "graftrl": ours("dqn", "CartPole-v1", 20_000, (1,), device="cpu", double=False, epsilon=0.05),
            "SBX": peer("sbx", "DQN", "CartPole-v1", 4000, policy_kwargs={"net_arch": [64, 64]}, **DQN_PEER),
            "SB3": peer("stable_baselines3", "DQN", "CartPole-v1", 4000, **DQN_PEER),
        },
        {("graftrl", "SBX"): 4},
    ),
    "sac-cheetah": Workload(
        "HalfCheetah-v5, 256×256, batch 256, an update a step",
        {
            "graftrl": ours("sac", "HalfCheetah-v5", 750, (2,), device="cpu"),
            "SBX": peer("sbx", "SAC", "HalfCheetah-v5", 500),
            "SB3": peer("stable_baselines3", "SAC", "HalfCheetah-v5", 250),
        },
        {("graftrl", "SBX"): 1.5},
    ),
}

if __name__ == "__main__":
    # sac-cheetah on a GPU. Its target is a rate, 2,500 steps a second on an H100, so it needs no peer.
    print(f"{ours('sac', 'HalfCheetah-v5', 20_000, (1,), device='cuda').measure(1):,.0f} steps/s")
