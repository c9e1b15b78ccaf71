"""What users do around training, beside Stable-Baselines3: start, evaluate, act, and save or load a full buffer."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import envs
from harness import Contender, calls_a_second, pairs, per_second

POLICIES = {
    "CartPole": ("ppo", "CartPole-v1", "MlpPolicy"),
    "SAC": ("sac", "HalfCheetah-v5", "MlpPolicy"),
    "30 keys": ("ppo", functools.partial(envs.Sensors, 30), "MultiInputPolicy"),
    "image": ("ppo", envs.Frames, "CnnPolicy"),
}
PENDULUM_STEPS = 200
SB3 = "from stable_baselines3 import PPO; from stable_baselines3.common.env_util import make_vec_env; "
COMMANDS = {
    "graftrl": {
        "train": "train ppo --env Pendulum-v1 --steps {size} --quiet --out {out} normalize=false",
        "eval": "eval first --episodes {size}",
    },
    "SB3": {
        "train": SB3 + "PPO('MlpPolicy', make_vec_env('Pendulum-v1', 8), n_steps=256).learn({size}).save('{out}')",
        "eval": SB3 + "from stable_baselines3.common.evaluation import evaluate_policy; "
        "evaluate_policy(PPO.load('first'), make_vec_env('Pendulum-v1', min({size}, 16)), {size})",
    },
}


def both(measure, *arguments, variants=(1,)):
    """`measure(library, *arguments, folder)` for us and for SB3."""

    def run(library, threads):
        import torch

        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory() as folder:
            return measure(library, *arguments, Path(folder))

    ours, theirs = (functools.partial(run, library) for library in ("graftrl", "SB3"))
    return Contender(ours, variants=variants), Contender(theirs, "sb", variants)


def untrained(library, algorithm, env, policy="MlpPolicy", **settings):
    if library == "graftrl":
        import graftrl

        return graftrl.make(algorithm, env, seed=0, quiet=True, normalize=False, **settings)
    import stable_baselines3

    make = getattr(stable_baselines3, algorithm.upper())
    return make(policy, env if isinstance(env, str) else env(), seed=0, device="cpu", **settings)


def act(library, case, rows, folder):
    import numpy as np

    model = untrained(library, *POLICIES[case])
    if library == "graftrl":
        import graftrl

        space, choose = model.module.spaces.observation, graftrl.load_policy(model.save(folder)).act
    else:
        space, choose = model.observation_space, functools.partial(model.predict, deterministic=True)
    obs = space.sample() if rows is None else np.stack([space.sample() for _ in range(rows)])
    return calls_a_second(lambda: choose(obs))


def evaluate(library, episodes, folder):
    model = untrained(library, "ppo", "Pendulum-v1")
    if library == "graftrl":
        return per_second(episodes * PENDULUM_STEPS, lambda: model.evaluate(episodes))
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    def play():
        evaluate_policy(model, make_vec_env("Pendulum-v1", min(episodes, 16)), episodes)

    return per_second(episodes * PENDULUM_STEPS, play)


def command(library, name, size, folder):
    """A whole process. An earlier one has made a run to evaluate, and filled the operating system's caches."""

    def run(name, size, out):
        line = COMMANDS[library][name].format(size=size, out=out)
        words = ["-m", "graftrl", *line.split()] if library == "graftrl" else ["-c", line]
        subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)

    run("train", 1, "first")
    return per_second(3600, lambda: run(name, size, "second"))


def full_buffer(library, operation, rows, folder):
    """SAC's buffer of HalfCheetah's transitions. Ours is saved with the whole run, checksummed and flushed to disk."""
    import numpy as np

    rng = np.random.default_rng(0)
    if library == "graftrl":
        import graftrl

        run = untrained(library, "sac", "HalfCheetah-v5", capacity=rows, rollout_steps=1000)
        rollout = run.collector.collect(run.module)
        for _ in range(rows // 1000):
            run.buffer.add(rollout)
        save, load = lambda: run.save(folder), lambda: graftrl.load(folder, quiet=True)
    else:
        model = untrained(library, "sac", "HalfCheetah-v5", buffer_size=rows)
        for column in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
            stored = getattr(model.replay_buffer, column)
            stored[...] = rng.random(stored.shape)

        def save():
            model.save(folder / "model")
            model.save_replay_buffer(folder / "buffer")

        def load():
            type(model).load(folder / "model", model.env).load_replay_buffer(folder / "buffer")

    saving = per_second(rows, save)
    return saving if operation == "save" else per_second(rows, load)


WORKLOADS = {
    "act": pairs(
        "a loaded policy on one observation of CartPole",
        "SB3",
        {"CartPole": both(act, "CartPole", None)},
        target=3,
        unit="calls/s",
    ),
    "act-others": pairs(
        "the same with larger networks and observations, and on a batch",
        "SB3",
        {case: both(act, case, None) for case in list(POLICIES)[1:]} | {"1,000 rows": both(act, "CartPole", 1000)},
        unit="calls/s",
    ),
    "evaluate": pairs(
        "episodes of Pendulum, on up to 16 envs", "SB3", {f"{n} episodes": both(evaluate, n) for n in (10, 100)}
    ),
    "commands": pairs(
        "a whole process: PPO on Pendulum from launch to a saved run, and evaluating that",
        "SB3",
        {
            f"{name} {size:,}": both(command, name, size)
            for name, size in [("train", 2048), ("eval", 10), ("eval", 100)]
        },
        unit="runs an hour",
    ),
    "replay-saving": pairs(
        "saving and loading SAC with a full buffer",
        "SB3",
        {f"{op} {n:,}": both(full_buffer, op, n) for op in ("save", "load") for n in (300_000, 3_000_000)},
        unit="rows/s",
    ),
}
