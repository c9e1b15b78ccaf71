"""Workers and learners on one real cluster. They are in one file so that it starts once."""

import copy
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import psutil
import pytest
import torch

import graftrl
import pages
from graftrl import GraftError, Loss, Term
from graftrl_ray import Asynchronous
from helpers import VECTOR, Counting, assert_same_state, small_ppo

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The actors cannot import a test.
EAGER = {"seed": 0, "quiet": True, "accelerate": "off"}


def ask(crew, question):
    """What a function of its resident gives in each actor."""
    import ray

    return ray.get(
        [crew.actors[i].__ray_call__.remote(lambda host: question(host._resident)) for i in range(crew.size)]
    )


def places(crew):
    import ray

    return ask(crew, lambda _: (os.getpid(), ray.get_runtime_context().get_node_id()))


def next_rollout(run):
    return run.collector.collect(run.module)


def rollouts_of(run):
    """A list that gets each rollout that the run trains on."""
    rollouts, prepare = [], run.prepare
    run.prepare = lambda learner, rollout: rollouts.append(rollout) or prepare(learner, rollout)
    return rollouts


def test_a_wrong_address_is_refused_at_once(cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "no port"):
            with pytest.raises(GraftError, match=r"Cannot connect to Ray at address|cannot use address"):
                small_ppo(workers=1, address=address).train()


@pytest.mark.parametrize("algorithm", ["ppo", "appo"])
def test_cartpole_is_solved_while_a_worker_and_then_a_node_is_killed(algorithm, cluster, notices):
    second = cluster.add_node()
    quick = {"rollout_steps": 64, "batch_size": 256, "epochs": 8, "lr": 1e-3} if algorithm == "ppo" else {}
    with graftrl.make(algorithm, "CartPole-v1", workers=2, address=cluster.address, **EAGER | quick) as run:
        crew = run.train(until=512).collector.crew
        on_node = {node: pid for pid, node in places(crew)}
        assert on_node.keys() == {cluster.head_node.node_id, second.node_id}
        os.kill(on_node[cluster.head_node.node_id], signal.SIGKILL)
        while not run.cluster.restarts:
            run.train(until=run.steps + 1)
        cluster.remove_node(second, allow_graceful=False)
        while run.cluster.restarts < 2 or not all_answer(crew):
            assert run.train(until=run.steps + 1).steps < 500_000
        assert {node for _, node in places(crew)} == {cluster.head_node.node_id}
        assert sum("died, and starts again" in line for line in notices()) == run.cluster.restarts
        resumed_at = run.steps
        while run.train(until=run.steps + 4096).evaluate().mean < 475:
            assert run.steps < resumed_at + 100_000
        workers = [psutil.Process(pid) for pid, _ in places(crew)]
    assert psutil.wait_procs(workers, timeout=15)[1] == []


def all_answer(crew):
    import ray

    try:
        return places(crew)
    except ray.exceptions.RayActorError:
        return False


@pytest.mark.usefixtures("ray_here")
class TestWorkers:
    def test_ten_episodes_over_three_workers_are_ten_and_no_two_alike(self):
        with graftrl.make("vpg", "CartPole-v1", workers=3, **EAGER) as run:
            rollout = next_rollout(run)
            assert (rollout["terminated"] & rollout["valid"]).sum() == 10
            assert len(rollout["obs"][0].unique(dim=0)) == 10
            metrics = run.collector.metrics()
            assert run.steps == rollout["valid"].sum() == round(10 * metrics["episode_return"])
            assert metrics["episodes"] == 10

    def test_normalisers_equal_those_that_saw_every_row(self):
        class Keeping(graftrl.GymCollector):
            def collect(self, module):
                rollout = super().collect(module)
                return rollout | {"seen": module.flat_obs(rollout)}

        with small_ppo(workers=2, num_envs=3, collector=Keeping, gamma=0.5) as run:
            alone, discounted = copy.deepcopy(run.module), 0.0
            for _ in range(3):
                rollout = next_rollout(run)
                columns = {name: rollout[name].numpy() for name in ("obs", "terminated", "truncated", "valid")}
                alone.observations.normalizers[0][1].commit()
                torch.testing.assert_close(rollout["seen"], alone.flat_obs(rollout))
                columns["reward"] = np.ones((16, 3))
                expected, discounted = graftrl.finish_rollout(columns, alone, run.context, discounted)
                torch.testing.assert_close(rollout["reward"], expected["reward"])
                torch.testing.assert_close(run.module.state_dict(), alone.state_dict(), rtol=1e-12, atol=1e-12)
            assert run.module.reward_normalizer.count == 3 * 16 * 3

    def test_a_resumed_run_equals_an_unbroken_one(self, tmp_path, notices):
        settings = {"workers": 2, "memory": "gru", "accelerate": "off", "steps": 192}
        with small_ppo(**settings) as unbroken:
            expected = unbroken.train().state_dict()
        with small_ppo(**settings, out=tmp_path) as broken:
            broken.train(until=64)
        with graftrl.load(tmp_path, quiet=True) as resumed:
            assert_same_state(resumed.train().state_dict(), expected)
        assert notices() == []

    def test_a_checkpoint_resumes_with_any_number_and_each_worker_has_its_weights_and_normaliser(self, tmp_path):
        with small_ppo(num_envs=3, steps=48, lr=0.05, accelerate="off", out=tmp_path) as run:
            episodes = run.train().history[-1]["episodes"]
        for stage, workers in enumerate([2, 3, 0, 1, None], 2):
            with graftrl.load(tmp_path, workers=workers, steps=48 * stage, quiet=True) as run:
                loaded, rollouts = copy.deepcopy(run.module), rollouts_of(run)
                metrics = run.train().history[-1]
                normalizer = loaded.observations.normalizers[0][1]
                normalizer.commit()
                assert normalizer.count == 48 * (stage - 1)
                [rollout] = rollouts
                torch.testing.assert_close(rollout["log_prob"], loaded(rollout)["dist"].log_prob(rollout["action"]))
                assert (run.steps, run.module.reward_normalizer.count) == (48 * stage, 48 * stage)
                assert metrics["episodes"] >= episodes
                episodes = metrics["episodes"]

    def test_warm_up_and_schedules_reach_the_workers_of_an_off_policy_run(self, notices):
        settings = {"learning_starts": 80, "rollout_steps": 40, "iteration_steps": 1, "steps": 240, "lr": 0}
        settings |= {"action_noise": "0.01..0", "batch_size": 8, "train_every": 40, "hidden": 8, "capacity": 300}
        with graftrl.make("td3", "Pendulum-v1", workers=2, **EAGER | settings) as run:
            rollouts = rollouts_of(run)
            assert run.train().learner.updates > 0
            assert notices() == ["graftrl: num_envs=1 is less than workers=2, so there are 2 envs."]
            noise = [(own["action"] - run.module(own)["dist"].mode).std().item() for own in rollouts]
            assert noise == pytest.approx([3**-0.5, 0.01 * 2 / 3, 0.01 / 3], rel=0.3)

    def test_what_the_run_changes_in_its_module_reaches_them_and_what_they_change_stays(self):
        from graftrl_nets import ActorCritic

        class Telling(ActorCritic):
            def setup(self):
                super().setup()
                self.gains, self.calls = [1.0], torch.zeros(())

            def act(self, batch, deterministic=False):
                self.calls += 1
                told = {"gain": torch.tensor(self.gains), "calls": self.calls[None].clone()}
                return super().act(batch, deterministic) | told

        with small_ppo(module=Telling, workers=1, num_envs=1, rollout_steps=2, accelerate="off") as run:
            first = next_rollout(run)
            run.module.gains[0], run.module.reward_normalizer.frozen = 5.0, True
            second = next_rollout(run)
            assert (first["gain"].tolist(), second["gain"].tolist()) == ([[1], [1]], [[5], [5]])
            assert second["calls"][0] == first["calls"][1] + 1
            assert run.module.reward_normalizer.count == 2
            assert torch.equal(second["reward"], first["reward"])

    def test_several_agents_keep_their_pool_of_opponents_across_numbers_of_workers(self, tmp_path):
        settings = {"mapping": "each", "pool_size": 5, "pool_every": 32, "workers": 2, "steps": 96}
        with small_ppo("pettingzoo:graftrl/cartpoles-v0", **settings, accelerate="off", out=tmp_path) as run:
            metrics = run.train().history[-1]
            assert metrics["steps"] == 96
            assert {"pole_0/loss", "pole_1/loss", "pole_1/episode_return"} <= metrics.keys()
            assert 0 < run.module["pole_0"].reward_normalizer.count <= 96
        with graftrl.load(tmp_path, workers=1, steps=128, quiet=True) as run:
            assert len(run.train().state_dict()["collector"]["pool"]["versions"]) == 4

    def test_a_collector_of_ones_own_runs_whole_in_each_worker(self):
        class Dice(graftrl.Collector):
            spaces = graftrl.Spaces(VECTOR, gymnasium.spaces.Discrete(2))
            evaluate = None

            def collect(self, module):
                self.steps += 4
                self.face = torch.rand(4, 1)
                return {"face": self.face, "valid": self.face >= 0, "weight": torch.ones(4, 1)}

            def metrics(self):
                return {"face": self.face.mean().item()}

        with graftrl.make("reinforce", collector=Dice, workers=2, **EAGER) as run:
            faces = torch.cat([next_rollout(run)["face"], next_rollout(run)["face"]])
            assert (run.steps, len(faces.unique())) == (16, 16)
            assert run.collector.metrics()["face"] == pytest.approx(faces.mean().item())

    def test_an_exception_in_an_env_arrives_with_its_traceback_and_ends_the_workers(self):
        class Failing(Counting):
            def step(self, action):
                return {}["the lost key"]

        with small_ppo(Failing, workers=2) as run:
            with pytest.raises(KeyError) as raised:
                run.train()
            assert 'return {}["the lost key"]' in "".join(traceback.format_exception(raised.value))
            assert (run.cluster.restarts, run.collector.crew) == (0, None)

    def test_an_exception_that_cannot_be_unpickled_is_not_taken_for_a_death(self):
        class SimulatorError(Exception):
            def __init__(self, code, text):
                super().__init__(f"{code}: {text}")

        class Failing(Counting):
            def step(self, action):
                raise SimulatorError(7, "jammed")

        with small_ppo(Failing, workers=1) as run:
            with pytest.raises(RuntimeError, match="SimulatorError: 7: jammed") as raised:
                run.train()
            assert 'raise SimulatorError(7, "jammed")' in str(raised.value)
            assert run.cluster.restarts == 0

    def test_a_worker_that_dies_in_its_first_rollout_comes_back_with_other_seeds(self, tmp_path):
        class Fatal(Counting):
            def reset(self, *, seed=None, options=None):
                if seed is not None:
                    self.first_seed = seed
                return super().reset(seed=seed, options=options)

            def step(self, action):
                first = not any(tmp_path.iterdir())
                (tmp_path / str(self.first_seed)).touch()
                return os._exit(1) if first else super().step(action)

        with small_ppo(Fatal, workers=1, num_envs=1) as run:
            run.train(until=1)
        assert len(list(tmp_path.iterdir())) == 2

    def test_a_mistake_found_in_a_worker_is_a_plain_message(self):
        class Undefined(Counting):
            def step(self, action):
                return self.count, float("nan"), False, False, {}

        with small_ppo(Undefined, workers=1) as run, pytest.raises(GraftError, match=r"^In worker 1: Env 0 gave a NaN"):
            run.train()

    def test_stale_rollouts_are_tagged_and_never_trained_on(self, tmp_path):
        """One worker is held up in its first rollout until the run is five versions on."""

        class Held(Counting):
            def step(self, action):
                while (tmp_path / "held").exists() and (tmp_path / "held").read_text() == str(os.getpid()):
                    self.late = True
                    time.sleep(0.01)
                return *super().step(action)[:4], {"late": self.__dict__.pop("late", False)}

        from graftrl_dqn import DQN, DQNLearner

        class Watching(DQNLearner):
            def after_step(self, batch):
                assert not batch["late"].any()

        class AsyncDQN(Asynchronous, DQN):
            pass

        settings = {"workers": 2, "num_envs": 2, "info_columns": "late", "rollout_steps": 1, "iteration_steps": 1}
        settings |= {"max_age": 2, "learning_starts": 0, "batch_size": 2, "train_every": 1, "capacity": 100}
        with graftrl.make(AsyncDQN, Held, learner=Watching, hidden=8, **EAGER | settings) as run:
            (tmp_path / "held").write_text(str(places(run.train(until=1).collector.crew)[0][0]))
            run.train(until=run.steps + 40)
            (tmp_path / "held").unlink()
            since = len(run.history)
            while max(line["policy_lag"] for line in run.history[since - 1 :]) <= 2:
                assert run.train(until=run.steps + 1).steps < 2000
            assert run.learner.updates > 10
            assert run.history[-1]["buffer_size"] <= 3 * 2


class Statistical(graftrl.Learner):
    """Uses all that spans a batch. Its `offset` is reached by no loss, and its `factor` is a Python number."""

    def setup(self):
        self.offset, self.factor = torch.nn.Parameter(torch.ones(())), 1.0

    def optimizer(self, parameters):
        # Unlike Adam, this shows a gradient of the wrong size.
        return torch.optim.SGD(parameters, self.config.lr, momentum=0.5, weight_decay=0.01)

    def loss(self, batch):
        value, weight = self.module(batch)["value"], batch["weight"]
        error = value - batch["reward"]
        spread = graftrl.standardize(value, weight) * batch["reward"] + graftrl.std(error, weight)
        terms = {"own": self.factor * error.square() + spread}
        if self.config.micro_batch_size is None:
            terms["other"] = Term(error.abs(), batch["other"])
        metrics = {"error": error, "rare": Term(value, batch["other"]), "mean": graftrl.mean(value, weight)}
        return Loss(terms, metrics, priority=error.abs(), stop=graftrl.mean(batch["reward"], weight) > 50)


def made_up(weight, seed=0):
    weight, random = torch.tensor(weight).float(), torch.Generator().manual_seed(seed)
    rows = {name: torch.randn(len(weight), generator=random) for name in ("reward", "other")}
    obs = torch.randn(len(weight), 4, generator=random)
    return {"obs": obs, "reward": rows["reward"], "other": rows["other"].relu(), "weight": weight, "valid": weight > 0}


def assert_same_learning(many, one, **tolerances):
    torch.testing.assert_close(many.module.state_dict(), one.module.state_dict(), **tolerances)
    found, expected = many.learner.metrics(), one.learner.metrics()
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    return found


@pytest.mark.usefixtures("ray_here")
class TestLearners:
    @pytest.mark.parametrize(("learners", "more"), [(2, {}), (3, {"max_grad_norm": 0.1}), (3, {"micro_batch_size": 4})])
    def test_they_give_the_weights_of_one_learner_on_the_joined_batch(self, learners, more):
        settings = {"learner": Statistical, "lr": 0.05, "accelerate": "off"} | more
        weights = [[5, 3, 1, 0.5, 0.1, 0.1, 0.2], [0, 0, 0, 0, 1, 2, 0.5], [1, 2, 0, 0, 0, 0], [0, 0, 0, 0], [1, 3]]
        batches = [made_up(weight, seed) for seed, weight in enumerate(weights)]
        broken, too_far = made_up([1] * 6), made_up([9, 9, 9, 9, 1, 1])
        broken["reward"][-1] = torch.nan
        too_far["reward"][:2] = 500
        if "micro_batch_size" in more:  # A piece without weight has no deviation, with one learner either.
            batches = [batches[0], made_up([1, 2, 3, 4] * 3 + [1, 5])]
        else:
            del batches[3]
        with small_ppo(**settings) as one, small_ppo(**settings, learners=learners) as many:
            first = copy.deepcopy(one.module.state_dict())
            for batch in [*batches, broken, too_far, batches[0]]:
                expected, found = one.learner.update(batch), many.learner.update(batch)
                torch.testing.assert_close(found.priority, expected.priority, equal_nan=True)
                assert found.stop == expected.stop == (batch is too_far)
                one.learner.factor = many.learner.factor = one.learner.factor / 2
            assert assert_same_learning(many, one)["skipped_updates"] == 1
            assert many.learner.offset == 1
            assert (one.module.critic[0].weight - first["critic.0.weight"]).abs().max() > 1e-3
            assert many.cluster.learners.exchanged["gradient"] > 0
            assert many.cluster.restarts == 0

    def test_equal_values_standardise_to_exactly_zero(self):
        class Flat(graftrl.Learner):
            def loss(self, batch):
                standard = graftrl.standardize(batch["reward"], batch["weight"])
                return Loss(self.module(batch)["value"] * standard, priority=standard * batch["weight"])

        batch = made_up([0, 0, 0, 0.3, 0.7, 1.1]) | {"reward": torch.tensor([9, 9, 9, 0.35, 0.35, 0.35])}
        with small_ppo(learner=Flat, learners=2, accelerate="off") as run:
            assert run.learner.update(batch).priority.tolist() == [0] * 6

    @pytest.mark.parametrize(
        ("algorithm", "env", "settings"),
        [
            ("ppo", "CartPole-v1", {"memory": "gru", "sequence_length": 4, "lr": "3e-3..0", "clip": "0.01..0.3"}),
            ("ppo", "pettingzoo:graftrl/cartpoles-v0", {"mapping": "each", "shared_encoder": True}),
            ("shared-encoder-vpg", None, {"episodes": 2, "steps": 100}),
            ("td3", "Pendulum-v1", {"target_noise": 0, "tau": 0.3, "sampler": "prioritized"}),
        ],
        ids=["recurrent", "shared encoder", "terms by policy", "two objectives"],
    )
    def test_whole_runs_learn_as_with_one(self, algorithm, env, settings):
        if algorithm == "ppo":
            settings = settings | {"num_envs": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 2, "steps": 96}
        if algorithm == "td3":
            settings = settings | {"learning_starts": 20, "steps": 36, "iteration_steps": 4, "batch_size": 9}
            settings |= {"capacity": 100}
        settings = EAGER | settings | {"hidden": 8}
        with (
            graftrl.make(algorithm, env, **settings) as one,
            graftrl.make(algorithm, env, learners=2, **settings) as two,
        ):
            assert_same_learning(two.train(), one.train(), rtol=1e-4, atol=1e-5)
            for found, expected in zip(two.history, one.history, strict=True):
                numbers = [name for name in expected if expected[name] is not None and name != "seconds"]
                assert [found[n] for n in numbers] == pytest.approx([expected[n] for n in numbers], rel=1e-3, abs=1e-4)
            assert two.cluster.learners.exchanged

    def test_sac_learns_as_with_one_given_the_same_noise_and_each_shard_draws_its_own(self, notices):
        from graftrl_nets import Squashed
        from graftrl_sac import SACLearner, SACModule

        class Foregone(Squashed):
            def rsample(self):
                return self.squash(self.normal.mean + self.normal.std * (7 * self.normal.mean.detach()).sin())

            sample = rsample

        class Noiseless(SACModule):
            def policy(self, mean, log_std):
                return Foregone(mean, log_std.clamp(-20, 2))

        class Drawing(SACLearner):
            def loss(self, batch):
                return Loss(0 * batch["reward"], priority=torch.rand_like(batch["reward"])) + super().loss(batch)

        settings = {"module": Noiseless, "learner": Drawing, "hidden": 8, "batch_size": 8, "capacity": 100}
        settings |= {"learning_starts": 20, "iteration_steps": 10, "steps": 30, "lr": 1e-2, "seed": 0, "quiet": True}
        one = graftrl.make("sac", "Pendulum-v1", **settings)
        with one, graftrl.make("sac", "Pendulum-v1", learners=2, **settings) as two:
            assert_same_learning(two.train(until=30), one.train(), rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(two.learner.log_temperature, one.learner.log_temperature)
            [batch] = two.buffer.sample()
            assert len(torch.cat([two.learner.update(batch).priority for _ in range(2)]).unique()) == 16
        assert notices() == [
            "graftrl: the update runs eagerly: a captured graph cannot hold the exchanges among learners"
        ]

    @pytest.mark.parametrize(
        ("row", "error", "message"), [(0, KeyError, "mine"), (5, KeyError, "mine"), (3, GraftError, "must not branch")]
    )
    def test_a_fault_on_one_shard_is_raised_and_nobody_waits(self, row, error, message):
        class Faulty(Statistical):
            def loss(self, batch):
                if (batch["reward"] == 77).any():
                    if error is KeyError:
                        raise KeyError("mine")
                    graftrl.mean(batch["reward"], batch["weight"])
                    return self.module(batch)["value"] * graftrl.mean(batch["reward"], batch["weight"])
                return super().loss(batch)

        batch = made_up([1] * 6)
        with small_ppo(learner=Faulty, learners=3, accelerate="off") as run:
            with pytest.raises(error, match=message):
                run.learner.update(batch | {"reward": batch["reward"].index_fill(0, torch.tensor(row), 77)})
            assert run.learner.update(batch).priority.shape == (6,)
            assert run.cluster.restarts == 0

    def test_one_that_dies_is_replaced_and_no_step_is_lost(self):
        settings = {"learner": Statistical, "lr": 0.05, "accelerate": "off"}
        with small_ppo(**settings) as one, small_ppo(**settings, learners=3) as three:
            for seed in range(3):
                for run in (one, three):
                    run.learner.update(made_up([1, 2, 3, 4, 5, 6], seed))
                if not seed:
                    os.kill(places(three.cluster.learners.crew)[1][0], signal.SIGKILL)
            assert three.cluster.restarts == 1
            assert_same_learning(three, one)


@pytest.mark.usefixtures("ray_here")
def test_grpo_asks_the_same_questions_with_workers_and_takes_the_same_step_with_learners(tmp_path):
    makers = runpy.run_path(str(Path(__file__).parent.parent / "text" / "conftest.py"))
    tiny = makers["tiny"].__wrapped__()()
    rows = [{"question": "7" * (i % 5 + 1) + f"{i:02}", "answer": i % 10} for i in range(40)]
    settings = {"data": rows, "reward_fn": lambda reply, row: len(set(reply)), "max_reply_tokens": 4, "lr": 1e-3}
    settings |= {"prompts_per_step": 3, "group_size": 4, "steps": 2, "kl": 0.1, "seed": 0, "quiet": True} | tiny

    def questions(run):
        return [episode.prompt for episode in run.collector.latest]

    with graftrl.make("grpo", **settings) as one:
        one.train()
        with graftrl.make("grpo", **settings, learners=2) as two:
            assert_same_learning(two.train(), one, rtol=1e-3, atol=1e-4)
        with graftrl.make("grpo", **settings, workers=2, out=tmp_path) as spread:
            metrics = spread.train().history[-1]
            assert questions(spread) == questions(one)
            assert metrics["ratio"] == pytest.approx(1, abs=1e-4)  # They sampled with the weights of the last step.
            assert metrics["episode_return"] == pytest.approx(np.mean([e.reward for e in spread.collector.latest]))


@pytest.mark.usefixtures("ray_here")
def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(pages.ROOT / "docs" / "ray.md")
    saved = graftrl.open_checkpoint(tmp_path / "runs" / "spread")
    assert (saved["settings"]["workers"], len(saved["collector"]["workers"])) == (3, 3)


@pytest.mark.usefixtures("ray_here")
def test_deaths_past_max_restarts_end_the_run():
    """It is the last, since it uses up actors that the others pass on."""

    class Fatal(Counting):
        def step(self, action):
            os._exit(1)

    with small_ppo(Fatal, workers=1, max_restarts=1) as run:
        with pytest.raises(GraftError, match="worker 1 of 1 died, and max_restarts=1 allows no more"):
            run.train()
        assert run.cluster.restarts == 1
