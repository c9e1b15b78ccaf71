"""Record a scripted driver on MountainCar, clone it, and let PPO find a quicker way to the goal.

It needs the offline plugin: `pip install ./plugins/offline`.
"""

import tempfile
from pathlib import Path

import graftrl
import graftrl_offline

PIPELINE = Path(__file__).with_suffix(".toml")


def demonstrator(observation):
    """Push the way that the car is rolling. This gets there, though not by the quickest way."""
    return 2 if observation[1] > 0 else 0


def clone_then_ppo(seed, **settings):
    """The mean return after each stage. An episode that never reaches the goal scores −200."""
    scores = {}

    def score_each_stage(run, metrics):
        if run.steps_left <= 0:
            scores[metrics["stage"]] = run.evaluate(episodes=20)

    with tempfile.TemporaryDirectory() as folder:
        graftrl_offline.record(demonstrator, f"{folder}/demos", env="MountainCar-v0", episodes=40, seed=seed)
        settings |= {"storages.demos.data": f"{folder}/demos", "seed": seed}
        with graftrl.make(config=PIPELINE, callbacks=[score_each_stage], **settings) as run:
            run.train()
    return scores


if __name__ == "__main__":
    for stage, evaluation in clone_then_ppo(seed=0).items():
        print(f"After {stage}: {evaluation}")
