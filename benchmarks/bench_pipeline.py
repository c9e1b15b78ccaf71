"""What a pipeline costs beside the plain loop.

Run as a script, it compares cloning and then PPO with PPO alone on MountainCar, over three seeds. The budget
counts the rows that are cloned as steps. Given five times as much, PPO alone finds the goal too.
"""

import runpy
from pathlib import Path

from bench_ppo import CARTPOLE
from harness import Contender, Workload, graftrl_rate

ROLLOUT = CARTPOLE.num_envs * CARTPOLE.rollout_steps


def penalty():
    import graftrl

    class Penalty(graftrl.Learner):
        def loss(self, batch):
            return self.module(batch)["dist"].logits.square().sum(-1)

    return Penalty


def contender(algorithm, losses=None):
    def measure(threads):
        settings = CARTPOLE.settings() | ({"stages": {"only": {"losses": losses}}} if losses else {})
        if losses and "penalty" in losses:
            settings["losses"] = {"penalty": penalty()}
        return graftrl_rate(algorithm, CARTPOLE.env, 2 * ROLLOUT, 40 * ROLLOUT, threads=threads, **settings)

    return Contender(measure, variants=(1,))


WORKLOADS = {
    "pipeline-ppo": Workload(
        "ppo-cartpole's work as a pipeline of one stage",
        {
            "ppo": contender("ppo"),
            "pipeline": contender("pipeline", "ppo"),
            "pipeline, two losses": contender("pipeline", {"ppo": 1, "penalty": 1e-3}),
        },
        {("pipeline", "ppo"): 0.95},
    )
}


def compare_on_mountain_car():
    import graftrl

    def show(title, evaluation):
        reached = sum(length < 200 for length in evaluation.lengths)
        print(f"  {title:<34}{evaluation.mean:8.1f}   at the goal in {reached} of 20", flush=True)

    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "clone_then_ppo.py"))
    alike = {"batch_size": 256, "epochs": 4, "lr": 1e-3, "gae_lambda": 0.98}
    budgets = {"stages.clone.steps": 20_000, "stages.improve.steps": 20_000}
    steps = sum(budgets.values())
    for seed in range(3):
        print(f"Seed {seed}, {steps:,} steps in all")
        for stage, evaluation in example["clone_then_ppo"](seed, quiet=True, **budgets).items():
            show(f"after the stage {stage!r}", evaluation)
        for title, settings in {"PPO alone, with the same settings": alike, "PPO alone, with its defaults": {}}.items():
            with graftrl.make("ppo", "MountainCar-v0", steps=steps, seed=seed, quiet=True, **settings) as run:
                show(title, run.train().evaluate(episodes=20))


if __name__ == "__main__":
    compare_on_mountain_car()
