"""What a pipeline costs beside the plain loop.

Run as a script, it compares cloning and then PPO with PPO alone, on a sparse reward and over three seeds.
"""

import random
import tempfile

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


LAKE = ["SFFFFFF", "HHHHHHF", "FFFFFFF", "FHHHHHH", "FFFFFFG"]
"""One path of 22 steps winds between the holes, and only the goal pays."""


def compare_on_the_lake(steps=20_000):
    import graftrl
    import graftrl_offline

    def show(title, run):
        print(f"  {title:<22}{run.evaluate(200, deterministic=False).mean:5.0%} at {run.steps:,} steps", flush=True)

    def demonstrator(cell):
        """Follows the path, but one step in twenty is random."""
        row, column = divmod(int(cell), 7)
        left, down, right = range(3)
        if rng.random() < 0.05:
            return rng.randrange(4)
        return down if row % 2 or (row, column) in ((0, 6), (2, 0)) else left if row == 2 else right

    env = {"env": "FrozenLake-v1", "env_kwargs": {"desc": LAKE, "is_slippery": False}}
    stages = {
        "clone": {"steps": steps // 2, "storage": "demos", "losses": "bc"},
        "improve": {"steps": steps // 2, "losses": "ppo"},
    }
    for seed in range(3):
        rng, common = random.Random(seed), env | {"seed": seed, "quiet": True}
        with tempfile.TemporaryDirectory() as folder:
            recorded = graftrl_offline.record(demonstrator, f"{folder}/demos", episodes=50, seed=seed, **env)
            print(f"Seed {seed}: sampled episodes that reach the goal; the demonstrator's are {recorded.mean:.0%}")
            storages = {"demos": {"collector": "minari", "data": f"{folder}/demos"}}
            with graftrl.make("pipeline", stages=stages, storages=storages, **common) as run:
                show("cloning", run.train(until=steps // 2))
                show("cloning, then PPO", run.train())
        with graftrl.make("ppo", steps=run.steps, **common) as alone:
            show("PPO alone", alone.train())


if __name__ == "__main__":
    compare_on_the_lake()
