import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import graftrl
from graftrl_pipeline import TeachingCollector
from helpers import VECTOR, Sampling, assert_same_state
from plugins.pipeline.small import Advised, Bandit, Dial, lean, one_stage


def rollout_of(env, **settings):
    collector = TeachingCollector(graftrl.Context(seeds=np.random.SeedSequence(0)), env=env, **settings)
    try:
        return collector.collect(Dial(collector.spaces))
    finally:
        collector.close()


def test_forced_steps_take_the_experts_action_and_have_no_weight():
    rollout = rollout_of(Bandit, expert=lambda obs: 1, teacher_forcing=0.25, num_envs=8, rollout_steps=128)
    forced = rollout["forced"]
    assert forced.float().mean() == pytest.approx(0.25, abs=0.05)
    assert rollout["expert_action"].all()
    assert rollout["action"][forced].all()
    assert rollout["action"][~forced].float().mean() == pytest.approx(0.5, abs=0.07)
    assert torch.equal(rollout["reward"], rollout["action"].float())
    assert torch.equal(rollout["weight"], (~forced).float())
    assert rollout_of(Bandit, expert=lambda obs: 1, teacher_forcing=1, train_on_forced=True)["weight"].all()


def test_ppo_learns_nothing_from_forced_steps_and_dagger_does():
    def moved(losses):
        run = one_stage(expert=lean, teacher_forcing=1, losses=losses)
        before = [parameter.clone() for parameter in run.module.parameters()]
        return not all(map(torch.equal, before, run.train().module.parameters()))

    assert [moved("ppo"), moved("dagger"), moved("ppo,dagger")] == [False, True, True]


@pytest.mark.parametrize("vector", ["sync", "subprocess", *AutoresetMode])
def test_the_infos_expert_action_belongs_to_the_present_observation(vector):
    if isinstance(vector, str):
        settings = {"env": Advised, "vector": vector, "num_envs": 2}
    else:
        settings = {"env": SyncVectorEnv([Advised] * 2, autoreset_mode=vector)}
    rollout = rollout_of(expert="info", teacher_forcing=1, rollout_steps=8, **settings)
    for column in ("expert_action", "action", "reward"):
        assert rollout[column][:, 1][rollout["valid"][:, 1]][:6].tolist() == [0, 1, 2, 0, 1, 2]


def test_a_run_with_an_expert_in_the_info_resumes(tmp_path):
    make = functools.partial(one_stage, Advised, steps=64, expert="info", teacher_forcing=0.5, losses="dagger")
    make().train(until=32).save(tmp_path)
    assert_same_state(graftrl.load(tmp_path, trust=True, quiet=True).train().state_dict(), make().train().state_dict())


@pytest.mark.parametrize("from_info", [False, True])
def test_the_expert_speaks_in_the_envs_units(from_info):
    space = spaces.Dict(move=spaces.Box(10, 20, (2,)), pair=spaces.Tuple([spaces.Discrete(3, start=-1)] * 2))
    action = {"move": [15, 25.0], "pair": (-1, 1)}

    class Advising(gymnasium.Wrapper):
        def reset(self, **keywords):
            return self.env.reset(**keywords)[0], {"expert_action": action}

        def step(self, taken):
            assert taken["move"].tolist() == [15, 20]
            return *self.env.step(taken)[:4], {"expert_action": action}

    expert = "info" if from_info else lambda obs: action
    settings = {"expert": expert, "teacher_forcing": 1, "num_envs": 3, "rollout_steps": 4}
    labels = rollout_of(lambda: Advising(Sampling(VECTOR, space)), **settings)["expert_action"]
    assert labels["move"][-1].tolist() == [[0, 1]] * 3
    assert [part[-1].tolist() for part in labels["pair"]] == [[0] * 3, [2] * 3]


@pytest.mark.parametrize("action", [2, -1, 0.5, np.nan, None, "left", [0, 1]])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(graftrl.GraftError, match="not all in Discrete"):
        rollout_of(Bandit, expert=lambda obs: action, num_envs=2)


def test_an_action_that_the_mask_forbids_is_refused():
    class Masked(Bandit):
        def action_masks(self):
            return [True, False]

    assert not rollout_of(Masked, expert=lambda obs: 0, rollout_steps=2)["expert_action"].any()
    assert one_stage(Masked, expert=lambda obs: 0, losses="dagger").train().steps == 32
    with pytest.raises(graftrl.GraftError, match="mask of env 0 forbids"):
        rollout_of(Masked, expert=lambda obs: 1)
