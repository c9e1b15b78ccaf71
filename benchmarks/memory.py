"""Resident memory over a long run: `python benchmarks/memory.py`. Default PPO on CartPole, with a run folder."""

import tempfile

import psutil

import graftrl

STEPS = 5_000_000

with (
    tempfile.TemporaryDirectory() as folder,
    graftrl.make("ppo", "CartPole-v1", steps=STEPS, seed=0, out=folder, quiet=True) as algo,
):
    for until in range(STEPS // 10, STEPS + 1, STEPS // 10):
        algo.train(until=until)
        print(f"{algo.steps:>10,} steps  {psutil.Process().memory_info().rss / 2**20:7.1f} MiB", flush=True)
