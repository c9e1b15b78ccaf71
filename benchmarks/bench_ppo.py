"""PPO beside Stable-Baselines3 and SBX, with two 64×64 tanh networks and no normalisation."""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from typing import Any

import envs
from harness import Contender, Workload, graftrl_rate, pairs, stable_baselines_rate


@dataclass(frozen=True)
class Work:
    env: Any
    num_envs: int
    rollout_steps: int
    batch_size: int = 64
    epochs: int = 10
    iterations: int = 8
    """How many are timed for a peer. Where graftrl is much faster, it runs more."""
    vector: str = "sync"

    def settings(self):
        names = ("num_envs", "rollout_steps", "batch_size", "epochs", "vector")
        return {name: getattr(self, name) for name in names} | {"normalize": False}

    def ours(self, longer=3, **settings):
        size = self.num_envs * self.rollout_steps

        def measure(threads):
            chosen = {name: value() if name == "learner" else value for name, value in settings.items()}
            timed = longer * self.iterations * size
            return graftrl_rate("ppo", self.env, 2 * size, timed, threads=threads, **self.settings() | chosen)

        return Contender(measure, variants=(None,))  # The threads that it chooses by default.

    def model(self, library, algorithm="PPO", policy="MlpPolicy", **policy_kwargs):
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv

        if self.vector == "native":
            envs = native_vec_env(self.env, self.num_envs)
        else:
            kind = SubprocVecEnv if self.vector == "subprocess" else None
            envs = make_vec_env(self.env, self.num_envs, seed=0, vec_env_cls=kind)
        sizes = {"n_steps": self.rollout_steps, "batch_size": self.batch_size, "n_epochs": self.epochs}
        make = getattr(importlib.import_module(library), algorithm)
        return make(policy, envs, seed=0, device="cpu", policy_kwargs=policy_kwargs or None, **sizes)

    def peer(self, library, **options):
        size = self.num_envs * self.rollout_steps

        def measure(threads):
            return stable_baselines_rate(self.model(library, **options), threads, size, self.iterations * size)

        return Contender(measure, "sb", (1,) if library == "sbx" else (1, 2))


def with_extra_term():
    """A user's subclass, written the obvious way: it calls the module a second time."""
    from graftrl_ppo import PPOLearner

    class Penalised(PPOLearner):
        def loss(self, batch):
            return super().loss(batch) + 1e-3 * self.module(batch)["dist"].logits.square().sum(-1)

    return Penalised


def native_vec_env(env_id, count):
    """Gymnasium's native vector env behind SB3's interface. Its reset steps pass as transitions."""
    import gymnasium
    from stable_baselines3.common.vec_env import VecEnv

    class Adapter(VecEnv):
        def __init__(self):
            self.env = gymnasium.make_vec(env_id, count, "vector_entry_point")
            self.no_infos = [{} for _ in range(count)]
            super().__init__(count, self.env.single_observation_space, self.env.single_action_space)

        def reset(self):
            return self.env.reset(seed=0)[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            obs, reward, terminated, truncated, _ = self.env.step(self.actions)
            return obs, reward, terminated | truncated, self.no_infos

        def get_attr(self, *arguments, **keywords):
            return [None] * count

        close = set_attr = env_method = env_is_wrapped = get_attr

    return Adapter()


def solve(library):
    """Train until the last 100 episodes average 475. `launches` runs this in a new process."""
    if library == "graftrl":
        import graftrl

        def stop(run, metrics):
            if metrics["episode_return"] >= 475:
                run.stop()

        settings = CARTPOLE.settings()
        graftrl.make("ppo", CARTPOLE.env, steps=100_000, seed=0, quiet=True, callbacks=[stop], **settings).train()
        return
    model = CARTPOLE.model(library)
    while not model.ep_info_buffer or sum(e["r"] for e in model.ep_info_buffer) < 475 * len(model.ep_info_buffer):
        model.learn(1, reset_num_timesteps=False)


def launches(library, cold, threads):
    with tempfile.TemporaryDirectory() as cache:
        caches = {"GRAFTRL_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cold else {}
        began = time.perf_counter()
        environment = os.environ | caches | {"OMP_NUM_THREADS": str(threads)}
        subprocess.run([sys.executable, __file__, library], env=environment, check=True)
        return 3600 / (time.perf_counter() - began)


CARTPOLE = Work("CartPole-v1", 8, 256)
CHEETAH = Work("HalfCheetah-v5", 1, 2048, iterations=4)
WIDE = Work("CartPole-v1", 256, 32, batch_size=2048, epochs=4, iterations=20)
NATIVE = replace(WIDE, vector="native")
IMAGE = Work(envs.Frames, 8, 128, batch_size=256, epochs=4, iterations=2)
MASKED = Work(envs.Board, 8, 256, iterations=4)
RECURRENT = Work(envs.cartpole_without_velocities, 8, 128, batch_size=128, iterations=4)
DICTS = {f"{keys} keys": Work(functools.partial(envs.Sensors, keys), 8, 256, iterations=2) for keys in (3, 30)}
SUBPROCESSES = {f"{n} envs": Work("CartPole-v1", n, 2048 // n, iterations=3, vector="subprocess") for n in (2, 16)}

WORKLOADS = {
    "ppo-cartpole": Workload(
        "CartPole-v1, 8 envs × 256 steps, batch 64, 10 epochs",
        {
            "graftrl": CARTPOLE.ours(),
            "graftrl, extra term": CARTPOLE.ours(learner=with_extra_term),
            "graftrl, eager": CARTPOLE.ours(longer=1, accelerate="off"),
            "SBX": CARTPOLE.peer("sbx"),
            "SB3": CARTPOLE.peer("stable_baselines3"),
        },
        {("graftrl", "SBX"): 3, ("graftrl, extra term", "graftrl"): 0.9, ("graftrl, eager", "SB3"): 1.4},
    ),
    "ppo-cheetah": Workload(
        "HalfCheetah-v5, 1 env × 2,048 steps, batch 64, 10 epochs",
        {
            "graftrl": CHEETAH.ours(),
            "graftrl, eager": CHEETAH.ours(longer=1, accelerate="off"),
            "SBX": CHEETAH.peer("sbx"),
            "SB3": CHEETAH.peer("stable_baselines3"),
        },
        {("graftrl", "SBX"): 3, ("graftrl, eager", "SB3"): 1.4},
    ),
    "ppo-wide": Workload(
        "CartPole-v1, 256 envs × 32 steps, batch 2,048, 4 epochs",
        {
            "graftrl, native": NATIVE.ours(steps=50_000_000),
            "SBX, native": NATIVE.peer("sbx"),
            "graftrl, single envs": WIDE.ours(longer=1, steps=50_000_000),
            "SBX, single envs": WIDE.peer("sbx"),
        },
        {("graftrl, native", "SBX, native"): 2},
    ),
    "ppo-image": Workload(
        "4×84×84 frames, one Nature CNN for both heads, 8 envs × 128 steps, batch 256, 4 epochs",
        {
            "graftrl": IMAGE.ours(longer=1, hidden=()),
            "SB3": IMAGE.peer("stable_baselines3", policy="CnnPolicy"),
        },
        {("graftrl", "SB3"): 1.2},
    ),
    "ppo-masked": Workload(
        "64 masked actions, 8 envs × 256 steps, batch 64, 10 epochs",
        {"graftrl": MASKED.ours(), "sb3-contrib": MASKED.peer("sb3_contrib", algorithm="MaskablePPO")},
        {("graftrl", "sb3-contrib"): 3},
    ),
    "ppo-recurrent": Workload(
        "CartPole without velocities, one LSTM of 64 for both heads, 8 envs × 128 steps, batch 128, 10 epochs",
        {
            "graftrl": RECURRENT.ours(memory="lstm"),
            "sb3-contrib": RECURRENT.peer(
                "sb3_contrib",
                algorithm="RecurrentPPO",
                policy="MlpLstmPolicy",
                lstm_hidden_size=64,
                shared_lstm=True,
                enable_critic_lstm=False,
            ),
        },
        {("graftrl", "sb3-contrib"): 2},
    ),
    "ppo-dict": pairs(
        "Dict observations, 8 envs × 256 steps, batch 64, 10 epochs",
        "SB3",
        {
            name: (work.ours(), work.peer("stable_baselines3", policy="MultiInputPolicy"))
            for name, work in DICTS.items()
        },
    ),
    "ppo-subprocess": pairs(
        "CartPole-v1 in a process for each env, 2,048 steps a rollout, batch 64, 10 epochs",
        "SBX",
        {name: (work.ours(), work.peer("sbx")) for name, work in SUBPROCESSES.items()},
    ),
    "ppo-launch": Workload(
        "the whole process, from launch to a solved CartPole-v1, at ppo-cartpole's settings",
        {
            "graftrl, cold": Contender(functools.partial(launches, "graftrl", True), variants=(1,)),
            "graftrl, warm": Contender(functools.partial(launches, "graftrl", False), variants=(1,)),
            "SBX": Contender(functools.partial(launches, "sbx", False), "sb", variants=(1,)),
            "SB3": Contender(functools.partial(launches, "stable_baselines3", False), "sb", variants=(1,)),
        },
        {("graftrl, cold", "SBX"): 1, ("graftrl, cold", "SB3"): 1},
        unit="runs an hour",
    ),
}

if __name__ == "__main__":
    solve(sys.argv[1])
