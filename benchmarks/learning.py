"""Trains presets on three seeds, and prints their scores beside published ones: `python benchmarks/learning.py all`.

Runs are kept under `--out`, where an unfinished one goes on. The exit status is 1 if a score is not met.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import graftrl

EPISODES = 100
EVAL_EVERY = 30_000


def last_evaluation(run):
    return run.evaluate(EPISODES).mean


def training_return(run):
    return run.history[-1]["episode_return"]


def best_evaluation(run):
    return max(line["eval_return"] for line in run.history if "eval_return" in line)


MEASURES = {"RL Zoo": last_evaluation, "CleanRL": training_return, "Tianshou": best_evaluation}


class Published(NamedTuple):
    source: str
    score: float
    deviation: float | None = None

    @property
    def least(self):
        return self.score - (self.deviation or abs(self.score) / 10)


TABLE = {
    "ppo-cartpole": [Published("RL Zoo", 500)],
    "ppo-acrobot": [Published("RL Zoo", -73.5)],
    "ppo-mountaincar": [Published("RL Zoo", -110.4)],
    "dqn-cartpole": [Published("RL Zoo", 500)],
    "dqn-acrobot": [Published("RL Zoo", -76.6)],
    "sac-pendulum": [Published("RL Zoo", -157)],
    "td3-pendulum": [Published("RL Zoo", -152)],
    "ppo-halfcheetah": [Published("CleanRL", 1443, 46), Published("Tianshou", 5784, 1244)],
    "ppo-hopper": [Published("CleanRL", 2383, 272)],
    "ppo-walker2d": [Published("CleanRL", 2288, 572)],
    "sac-halfcheetah": [Published("CleanRL", 9635, 1424), Published("Tianshou", 12139, 1049)],
}


def scores(preset, seed, folder, settings):
    measures = [MEASURES[published.source] for published in TABLE[preset]]
    if folder.exists():
        run = graftrl.load(folder, quiet=True)
    else:
        watched = {"eval_every": EVAL_EVERY} if best_evaluation in measures else {}
        run = graftrl.make(preset=preset, seed=seed, out=folder, quiet=True, **watched | settings)
    with run:
        run.train()
        return [measure(run) for measure in measures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+", choices=[*TABLE, "all"], metavar="PRESET", help=", ".join(TABLE))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings over the presets'")
    arguments = parser.parse_args()
    settings, met = graftrl.cli.settings_of(arguments.set), True
    for preset in TABLE if "all" in arguments.presets else arguments.presets:
        found = [scores(preset, seed, arguments.out / preset / f"seed-{seed}", settings) for seed in arguments.seeds]
        for published, ours in zip(TABLE[preset], zip(*found, strict=True), strict=True):
            mean, each = statistics.fmean(ours), "; ".join(f"{score:,.1f}" for score in ours)
            met &= mean >= published.least
            verdict = "met" if mean >= published.least else "MISSED"
            print(f"{preset:<16}{mean:>9,.1f} ({each})   {published.source} {published.score:,}: {verdict}", flush=True)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
