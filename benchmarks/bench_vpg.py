"""VPG beside RLlib's own example. Episodes lengthen as it learns, so both are timed over the same steps."""

from harness import Contender, Workload, graftrl_rate, rllib_rate

WARM_UP, TIMED = 2_000, 15_000


def ours(threads):
    return graftrl_rate("vpg", "CartPole-v1", WARM_UP, TIMED, threads=threads)


def rllib(runners):
    from ray.rllib.examples.algorithms.classes.vpg import VPGConfig

    config = VPGConfig().environment("CartPole-v1").training(num_episodes_per_train_batch=10, lr=5e-4)
    return rllib_rate(config, runners, WARM_UP, TIMED)


WORKLOADS = {
    "vpg-cartpole": Workload(
        "CartPole-v1, 10 episodes an update, one hidden layer of 64",
        {
            "graftrl": Contender(ours, variants=(None,)),
            "RLlib": Contender(rllib, "rllib", variants=(0, 1)),  # One env, in the driver or in a runner.
            "RLlib, two runners": Contender(rllib, "rllib", variants=(2,)),
        },
        {("graftrl", "RLlib"): 20},
    )
}
