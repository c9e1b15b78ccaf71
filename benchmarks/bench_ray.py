"""Workers beside RLlib's env runners, and on an env that waits. Run as a script, it measures each exchange."""

import functools
import statistics
import time

import gymnasium

import envs
from harness import Contender, Workload, graftrl_rate, rllib_rate, steady_rate

ROLLOUT = 8 * 256


class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


def make(env, **settings):
    import graftrl

    return graftrl.make("ppo", env, **{"seed": 0, "quiet": True, "accelerate": "off", "threads": 1} | settings)


def collecting(workers):
    with make("CartPole-v1", wrappers=Waiting, workers=workers, num_envs=workers) as run:

        def collect_until(steps):
            while run.steps < steps:
                run.collector.collect(run.module)
            return run.steps

        return steady_rate(collect_until, 1, 3 * 256 * workers)


def ours(workers):
    return graftrl_rate("ppo", "CartPole-v1", 2 * ROLLOUT, 24 * ROLLOUT, workers=workers, normalize=False)


def rllib(runners):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    networks = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_envs_per_env_runner=8 // runners, rollout_fragment_length=256)
        .training(train_batch_size_per_learner=ROLLOUT, minibatch_size=64, num_epochs=10, lr=3e-4, use_kl_loss=False)
        .rl_module(model_config=networks)
    )
    return rllib_rate(config, runners, ROLLOUT, 5 * ROLLOUT)


WORKLOADS = {
    "ray-cartpole": Workload(
        "PPO on CartPole-v1 with two workers, 8 envs × 256 steps, batch 64, 10 epochs",
        {"graftrl": Contender(ours, variants=(2,)), "RLlib": Contender(rllib, "rllib", variants=(2,))},
        {("graftrl", "RLlib"): 3},
    ),
    "ray-waiting": Workload(
        "collecting from CartPole-v1 that waits 5 ms a step, with one env for each worker",
        {"8 workers": Contender(collecting, variants=(8,)), "1 worker": Contender(collecting, variants=(1,))},
        {("8 workers", "1 worker"): 6},
    ),
}


def timed(work, repeats):
    """The median milliseconds of a call, and the mean of this process's CPU, after one to warm up."""
    work()
    times, began = [], time.process_time()
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times), 1e3 * (time.process_time() - began) / repeats


def rollout_exchange(title, env, repeats, **settings):
    with make(env, **settings) as run:
        reports = []

        def collect():
            began = time.perf_counter()
            run.collector.collect(run.module)
            reports.append({"wall": time.perf_counter() - began} | run.collector.metrics())

        wall, cpu = timed(collect, repeats)
        exchange = 1e3 * statistics.median(report["wall"] - report["worker_seconds"] for report in reports[1:])
        sizes = f"{reports[-1]['weights_bytes']:,.0f} B out, {reports[-1]['rollout_bytes']:,.0f} B back"
        print(f"{title}: {sizes}; {wall:.2f} ms, of which {exchange:.2f} exchange; {cpu:.2f} ms of the run's CPU")


def gradient_exchange(title, env, rows, repeats, **settings):
    import graftrl

    settings |= {"num_envs": 8, "rollout_steps": rows // 8, "batch_size": None, "epochs": 1}
    with make(env, **settings) as one, make(env, learners=2, **settings) as two, graftrl.hardware.threads(1):
        one.buffer.add(one.prepare(one.learner, one.collector.collect(one.module)))
        [batch] = one.buffer.batches()
        half = graftrl.tree.map(lambda column: column[: rows // 2], batch)
        steps = [(one, batch), (one, half), (two, batch)]
        whole, shard, both = (timed(functools.partial(run.learner.update, part), repeats)[0] for run, part in steps)
        sizes = ", ".join(f"{name} {size:,}" for name, size in two.cluster.learners.exchanged.items())
        print(f"{title}: {sizes}; one learner {whole:.2f} ms, on half the rows {shard:.2f}; two learners {both:.2f}")


if __name__ == "__main__":
    from graftrl_ray import session

    with session.connected(None):
        rollout_exchange("CartPole, 1 worker, 8 × 1", "CartPole-v1", 300, workers=1, rollout_steps=1)
        rollout_exchange("CartPole, 4 workers, 8 × 1", "CartPole-v1", 300, workers=4, rollout_steps=1)
        rollout_exchange("CartPole, 1 worker, 8 × 256", "CartPole-v1", 20, workers=1)
        rollout_exchange("Frames, 1 worker, 8 × 1", envs.Frames, 30, workers=1, rollout_steps=1, hidden=())
        rollout_exchange("Frames, 1 worker, 8 × 128", envs.Frames, 5, workers=1, rollout_steps=128, hidden=())
        gradient_exchange("CartPole 64×64, batch 64", "CartPole-v1", 64, 200)
        gradient_exchange("CartPole 1024×1024, batch 4,096", "CartPole-v1", 4096, 4, hidden=(1024, 1024))
        gradient_exchange("Frames, batch 256", envs.Frames, 256, 6, hidden=())
