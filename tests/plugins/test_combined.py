"""Where one plugin's parts meet another's."""

import numpy as np
import pytest
import torch
from torch import nn

import graftrl
from graftrl_offline import ope
from helpers import assert_same_state, small_ppo

CARTPOLES = "pettingzoo:graftrl/cartpoles-v0"
QUIET = {"seed": 0, "quiet": True}


@pytest.mark.parametrize("shared", [False, True])
def test_evaluating_several_agents_leaves_batch_statistics_alone(shared):
    algo = small_ppo(CARTPOLES, encoder=lambda: nn.BatchNorm1d(4), shared_encoder=shared).train(until=64)
    before = {name: value.clone() for name, value in algo.module.named_buffers()}
    algo.evaluate(2)
    assert_same_state(dict(algo.module.named_buffers()), before)


def test_a_frozen_shared_encoder_keeps_its_statistics():
    frozen = nn.BatchNorm1d(4).requires_grad_(False)
    algo = graftrl.make("shared-encoder-vpg", encoder=frozen, **QUIET).train(until=1)
    assert algo.module.encoder.num_batches_tracked == 0


def test_a_policys_misshapen_column_is_refused():
    class Transposing(graftrl.Learner):
        def prepare(self, rollout):
            return rollout | {"mine": rollout["reward"].t()}

    with pytest.raises(graftrl.GraftError, match="The column 'mine'"):
        small_ppo(CARTPOLES, learner=Transposing).train()


def coin_flips():
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(size=600), "action": rng.integers(2, size=600), "reward": rng.integers(2, size=600)}
    return columns | {"propensity": np.full(600, 0.5)}


def test_cloning_does_not_take_the_reward_for_a_feature(tmp_path):
    graftrl.make("bc", data=coin_flips(), features="*", epochs=1, out=tmp_path, **QUIET).train()
    assert graftrl.load_policy(tmp_path).act({"x": 0.5}) in (0, 1)


def test_rows_that_an_earlier_run_trained_on_support_no_conclusion(tmp_path):
    columns = {"data": coin_flips(), "features": "x", "propensity": "propensity", "epochs": 1} | QUIET
    graftrl.make("reinforce", holdout=0, out=tmp_path / "first", **columns).train()
    second = graftrl.make("reinforce", init_from=tmp_path / "first", out=tmp_path / "second", **columns).train()
    assert "may have seen these rows" in str(second.evaluate())
    assert "trained on" in str(ope(tmp_path / "second", columns["data"]))


def test_a_stage_without_an_env_resumes_on_a_replay(tmp_path):
    learning = {"losses": "dqn", "storage": "replay"}
    stages = {"fill": learning | {"steps": 64}, "drill": learning | {"steps": 4096, "env": "none"}}
    sizes = {"num_envs": 1, "rollout_steps": 32, "batch_size": 8, "learning_starts": 8, "iteration_steps": 1}

    def pipeline(**more):
        return graftrl.make("pipeline", "CartPole-v1", module="dqn", stages=stages, **sizes | QUIET | more)

    pipeline(out=tmp_path).train(until=65)
    resumed = graftrl.load(tmp_path, quiet=True)
    assert 64 < resumed.steps < 4096
    torch.testing.assert_close(
        resumed.train().module.state_dict(), pipeline().train().module.state_dict(), rtol=0, atol=0
    )


def test_an_open_ended_stage_leaves_later_stages_their_steps_and_a_schedule_hides_no_metric():
    stages = {"a": {"losses": "ppo", "until": "episode_return > 999"}, "b": {"losses": "ppo", "steps": 128}}
    sizes = {"steps": 256, "num_envs": 2, "rollout_steps": 32, "epochs": 1, "entropy": "0.01..0"}
    history = graftrl.make("pipeline", "CartPole-v1", stages=stages, **sizes | QUIET).train().history
    assert [line["stage"] for line in history] == ["a", "a", "b", "b"]
    assert history[0]["a/main/entropy"] == pytest.approx(np.log(2), abs=0.01)
