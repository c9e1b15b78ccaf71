"""The shared encoder beside RLlib's own example. Episodes lengthen as it learns, so both are timed over the same steps.

As a script, it checks what is learned: `python benchmarks/bench_multiagent.py cartpoles|spread|tic-tac-toe SEED...`.
"""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

from harness import Contender, Workload, graftrl_rate, rllib_rate

WARM_UP, TIMED = 2_000, 12_000
AGENT_STEPS = 7_680
MAPPINGS = {"one": "shared policy", "each": "a policy each"}
SETTINGS = Path(__file__).parent / "settings"


def ours(threads):
    return graftrl_rate("shared-encoder-vpg", None, WARM_UP, TIMED, threads=threads)


def rllib(runners):
    import gymnasium
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.examples.algorithms.classes.vpg import VPGConfig
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
    from ray.rllib.examples.learners.classes.vpg_torch_learner_shared_optimizer import VPGTorchLearnerSharedOptimizer
    from ray.rllib.examples.rl_modules.classes import vpg_using_shared_encoder_rlm as shared

    pole, sizes = gymnasium.make("CartPole-v1"), {"embedding_dim": 64, "hidden_dim": 64}
    specs = {name: RLModuleSpec(shared.VPGPolicyAfterSharedEncoder, model_config=sizes) for name in ("p0", "p1")}
    specs[shared.SHARED_ENCODER_ID] = RLModuleSpec(
        shared.SharedEncoder, pole.observation_space, pole.action_space, model_config=sizes
    )
    module = MultiRLModuleSpec(multi_rl_module_class=shared.VPGMultiRLModuleWithSharedEncoder, rl_module_specs=specs)
    config = (
        VPGConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .learners(learner_class=VPGTorchLearnerSharedOptimizer)
        .training(num_episodes_per_train_batch=10, lr=1e-2)
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, episode, **_: f"p{agent}")
        .rl_module(rl_module_spec=module)
    )
    return rllib_rate(config, runners, WARM_UP, TIMED)


def many_agents(mapping, agents):
    """The poles cannot fall in so short an episode, so every agent acts at every step."""
    settings = {"env_kwargs": {"agents": agents, "max_cycles": 7}, "mapping": mapping, "accelerate": "off"}
    settings |= {"num_envs": 4, "rollout_steps": 32, "epochs": 4, "threads": 1}
    return agents * graftrl_rate("ppo", "pettingzoo:graftrl/cartpoles-v0", 1, AGENT_STEPS // agents, **settings)


WORKLOADS = {
    "shared-encoder": Workload(
        "VPG on two CartPoles, 10 episodes an update, an encoder of 64 under a head of 64 for each",
        {"graftrl": Contender(ours), "RLlib": Contender(rllib, "rllib", variants=(0, 1, 2))},
        {("graftrl", "RLlib"): 15},
    ),
    "many-agents": Workload(
        "eager PPO on 4 envs of independent CartPoles, 32 steps a rollout, 4 epochs in batches of 64",
        {
            f"{label}, {agents}": Contender(functools.partial(many_agents, mapping), variants=(agents,))
            for mapping, label in MAPPINGS.items()
            for agents in (3, 30)
        },
        # A cost for each agent that grew with their number would give 0.1.
        {(f"{label}, 30", f"{label}, 3"): 0.8 for label in MAPPINGS.values()},
        unit="agent steps/s",
    ),
}


def cartpoles(seed):
    """The mean combined return of the last 100 training episodes must reach 600 within 100,000 steps."""
    import graftrl

    def stop(run, metrics):
        if metrics["episode_return"] >= 600:
            run.stop()

    with graftrl.make("shared-encoder-vpg", seed=seed, quiet=True, callbacks=[stop]) as run:
        last = run.train().history[-1]
    return last["episode_return"] >= 600 and last[
        "steps"
    ] <= 100_000, f"{last['episode_return']:.0f} at {last['steps']:,}"


def evaluations(name, seed, episodes, *changes):
    import graftrl

    with (
        graftrl.make(config=SETTINGS / f"{name}.toml", seed=seed, quiet=True) as run,
        tempfile.TemporaryDirectory() as out,
    ):
        run.train().save(out)
        return [graftrl.evaluate(out, episodes=episodes, **changed) for changed in changes]


def spread(seed):
    """MAPPO must lose at most three quarters of what random agents do."""
    trained, random = evaluations("mappo-simple-spread", seed, 200, {}, {"seats": {"agent": "random"}})
    return (
        trained.mean >= 0.75 * random.mean,
        f"{trained.mean:.1f} ± {trained.std:.1f}, random {random.mean:.1f} ± {random.std:.1f}",
    )


def tic_tac_toe(seed):
    """Self-play must lose under 5% of its games to a random player, in either seat."""
    seats = [{"seats": {other: "random"}} for other in ("player_2", "player_1")]
    played = evaluations("self-play-tic-tac-toe", seed, 2000, *seats)
    lost = [statistics.fmean(score < 0 for score in games.returns) for games in played]
    return max(lost) < 0.05, f"lost {lost[0]:.2%} moving first, {lost[1]:.2%} moving second"


if __name__ == "__main__":
    check = {"cartpoles": cartpoles, "spread": spread, "tic-tac-toe": tic_tac_toe}[sys.argv[1]]
    for seed in map(int, sys.argv[2:]):
        met, outcome = check(seed)
        print(f"seed {seed}: {outcome}: {'met' if met else 'MISSED'}", flush=True)
