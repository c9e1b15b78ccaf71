import copy
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import graftrl
from graftrl import GraftError
from graftrl_nets import ActorCritic
from helpers import VECTOR, Counting, Logits, Sampling, assert_same_state, small_ppo


def collect(env, seed=0, module=ActorCritic, **settings):
    context = graftrl.Context(gamma=0.9, seeds=np.random.SeedSequence(seed))
    collector = graftrl.GymCollector(context, env=env, **settings)
    rollout = collector.collect(module(collector.spaces))
    collector.close()
    return rollout, collector


def fresh_arrays(**keywords):
    return gymnasium.wrappers.TransformObservation(Counting(**keywords), np.copy, VECTOR)


def valid(rollout, name):
    return rollout[name][rollout["valid"]].flatten().tolist()


@pytest.mark.parametrize("mode", [*AutoresetMode, "sync", "subprocess"])
@pytest.mark.parametrize("by_episodes", [False, True])
def test_every_autoreset_mode_gives_the_same_transitions(mode, by_episodes):
    length = {"episodes": 2} if by_episodes else {"rollout_steps": 7 if mode is AutoresetMode.NEXT_STEP else 6}
    if isinstance(mode, str):
        rollout, collector = collect(Counting, vector=mode, info_columns="cost", **length)
    else:
        rollout, collector = collect(SyncVectorEnv([fresh_arrays], autoreset_mode=mode), info_columns="cost", **length)
    assert valid(rollout, "obs") == [0, 1, 2] * 2
    assert valid(rollout, "next_obs") == [1, 2, 3] * 2
    assert valid(rollout, "cost") == [0, 0.5, 0.75] * 2
    assert valid(rollout, "discount") == pytest.approx([0.9, 0.9, 0] * 2)
    assert collector.steps == 6
    assert collector.metrics() == {"episodes": 2, "episode_return": 3, "episode_length": 3}


def test_a_truncation_keeps_its_discount_and_its_last_observation():
    rollout, _ = collect(Counting, env_kwargs={"truncate": True}, rollout_steps=4)
    assert valid(rollout, "next_obs") == [1, 2, 3, 1]
    assert valid(rollout, "discount") == pytest.approx([0.9] * 4)


@pytest.mark.parametrize("vector", ["sync", "native"])
def test_whole_episodes_are_counted_exactly_and_padded_with_real_rows(vector):
    rollout, collector = collect("CartPole-v1", num_envs=3, episodes=10, vector=vector)
    assert sum(valid(rollout, "terminated")) == 10
    assert collector.steps == rollout["valid"].sum() == rollout["weight"].sum()
    padding = rollout["obs"][~rollout["valid"]]
    assert len(padding) > 0
    assert (padding == rollout["obs"][0, 0]).all()


def test_an_env_that_has_done_its_share_is_not_stepped():
    lengths = iter([2, 9])
    _, collector = collect(lambda: Counting(next(lengths)), num_envs=2, episodes=2)
    assert [len(env.unwrapped.actions) for env in collector.envs.env.envs] == [2, 9]


def test_each_env_has_its_own_stream_from_the_seed():
    def starts(seed):
        return [tuple(row) for row in collect("CartPole-v1", seed, num_envs=4, rollout_steps=1)[0]["obs"][0].tolist()]

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 8


def test_the_batch_keeps_the_action_that_was_drawn():
    class Wide(Logits):
        def forward(self, batch):
            return {"dist": self.distribution(torch.full_like(batch["obs"], 3.0), batch)}

    kwargs = {"action_space": spaces.Box(-1, 1, (1,))}
    rollout, collector = collect(Counting, module=Wide, env_kwargs=kwargs, rollout_steps=20)
    received = np.array(collector.envs.env.envs[0].unwrapped.actions)
    assert rollout["action"].max() > 3
    np.testing.assert_array_equal(received, rollout["action"][:, 0].clamp(-1, 1))
    torch.testing.assert_close(
        rollout["log_prob"], torch.distributions.Normal(3, 1).log_prob(rollout["action"][..., 0])
    )


def test_the_first_ratio_is_one_under_normalisation():
    with small_ppo("Pendulum-v1", normalize=True) as algo:
        rollout = algo.train(until=64).collector.collect(algo.module)
        torch.testing.assert_close(algo.module(rollout)["dist"].log_prob(rollout["action"]), rollout["log_prob"])


def test_the_normaliser_travels_with_the_policy(tmp_path):
    with small_ppo(Counting, normalize="obs") as algo:
        [(_, normalizer)] = algo.module.observations.normalizers
        normalizer.record(torch.tensor([[90.0], [90.0], [90.0]]))
        normalizer.record(torch.tensor([[110.0], [110.0], [110.0]]))
        normalizer.commit()
        algo.save(tmp_path)
    loaded = graftrl.load_policy(tmp_path).module
    assert loaded.flat_obs({"obs": torch.tensor([[110.0]])}).item() == pytest.approx(1)


def test_rewards_are_scaled_by_the_deviation_of_their_running_sum():
    # With γ = 0.9 the sums are 1 and 1.9, whose deviation is 0.45. The reported return stays the env's.
    module = functools.partial(ActorCritic, normalize="reward")
    rollout, collector = collect(Counting, module=module, env_kwargs={"length": 2}, rollout_steps=4)
    assert valid(rollout, "reward") == pytest.approx([1 / 0.45] * 4)
    assert collector.metrics()["episode_return"] == 2


@pytest.mark.parametrize("env", ["CartPole-v1", SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")])])
def test_evaluating_changes_no_state_of_the_run(env):
    with small_ppo(env, num_envs=...) as algo:
        before = copy.deepcopy(algo.train(until=32).state_dict())
        callers_stream = torch.get_rng_state()
        first = algo.evaluate(5, deterministic=False)
        assert_same_state(before, algo.state_dict())
        assert torch.equal(callers_stream, torch.get_rng_state())
        assert algo.evaluate(5, deterministic=False) == first
        assert len(first.returns) == 5
        assert first.returns == first.lengths


def test_wrappers_and_eval_env():
    double = functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward)
    with small_ppo(Counting, wrappers=[double], eval_env=lambda: Counting(5)) as algo:
        assert algo.train(until=1).history[-1]["episode_return"] == 6
        assert algo.evaluate(2).returns == [10, 10]


def test_columns_from_the_module_and_the_env_reach_the_loss():
    seen = {}

    class Noting(Logits):
        def forward(self, batch):
            return super().forward(batch) | {"columns": {"twice": 2 * batch["obs"][:, 0]}}

    class Reading(graftrl.Learner):
        def loss(self, batch):
            seen.update(batch)
            return self.module(batch)["dist"].entropy()

    small_ppo(Counting, module=Noting, learner=Reading, info_columns="cost", hidden=..., normalize=False).train(1)
    assert torch.equal(seen["twice"], 2 * seen["obs"][:, 0])
    assert set(seen["cost"].tolist()) == {0, 0.5, 0.75}


@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_raises_before_any_update_naming_env_and_step(what, bad):
    class Spoiling(Counting):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            if len(self.actions) < 5:
                return obs, reward, *rest
            return (obs, bad, *rest) if what == "reward" else (obs + bad, reward, *rest)

    kinds = iter([Counting, Spoiling])
    with small_ppo(lambda: next(kinds)()) as algo:
        with pytest.raises(GraftError, match=f"Env 1 gave a NaN or infinite {what} at step (10|12) "):
            algo.train()
        assert algo.learner.updates == 0


def test_an_endless_episode_is_cut_in_evaluation_and_refused_in_training(monkeypatch, notices):
    monkeypatch.setattr("graftrl.gym.collector.MAX_EPISODE_STEPS", 50)
    algo = small_ppo(lambda: Counting(10**9), episodes=1, rollout_steps=...)
    assert algo.evaluate(2).returns == [51, 51]
    assert "cut short" in notices()[0]
    with pytest.raises(GraftError, match="time limit"):
        algo.train()


@pytest.mark.parametrize(
    ("method", "outcome", "message"),
    [
        ("reset", np.int64(0), "`reset` must return"),
        ("reset", (0.5, {}), "type float64"),
        ("reset", ([0], {}), r"shape \(1,\)"),
        ("step", (0, 1.0, False, {}), "`step` must return"),
        ("step", (0, 1.0, False, False, None), "`step` must return"),
        ("step", (0, [1, 2], False, False, {}), "one number"),
        ("step", (7, np.ones(1), False, False, {}), "outside its space"),
        ("reset", (0, {"action_mask": [0, -np.inf]}), "must hold 1"),
    ],
)
def test_an_envs_mistake_is_named(method, outcome, message):
    env = Sampling(spaces.Discrete(3), spaces.Discrete(2))
    setattr(env, method, lambda *arguments, **keywords: outcome)
    with pytest.raises(GraftError, match=message):
        collect(lambda: env)


def test_the_users_env_wins_over_a_registered_one_of_its_name(tmp_path):
    (tmp_path / "mine.py").write_text("from helpers import Counting as Pendulum")
    assert collect(f"{tmp_path}/mine.py:Pendulum")[1].spaces.action == spaces.Discrete(2)


@pytest.mark.parametrize("spoil", [torch.t, torch.flatten, lambda column: column[1:], torch.Tensor.numpy])
def test_a_column_from_prepare_must_have_a_value_for_each_row(spoil):
    class Adding(graftrl.Learner):
        def prepare(self, rollout):
            return rollout | {"mine": spoil(rollout["reward"])}

    with pytest.raises(GraftError, match="The column 'mine'"):
        small_ppo(learner=Adding).train()


def test_a_misshapen_observation_is_not_broadcast():
    env = Sampling(spaces.Box(0, 1, (3,)), spaces.Discrete(2))
    env.step = lambda action: (np.zeros(1, np.float32), 0, False, False, {})
    with pytest.raises(GraftError, match=r"shape \(1,\)"):
        collect(lambda: env)
