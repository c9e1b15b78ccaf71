import copy
import tomllib

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import graftrl
from helpers import Counting, assert_same_state, cli
from plugins.pipeline.small import SMALL, Bandit, Push, Reward, lean, on_dial, pipeline, weights


def demonstrations():
    obs = torch.linspace(-1, 1, 160).view(40, 4)
    rows = [{"obs": row, "expert_action": lean(row)} for row in obs]
    return torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)


def test_the_weights_carry_to_the_next_stage():
    actions = []
    stages = {
        "learn": {"steps": 320, "losses": "ppo", "lr": 0.05, "clip": 10},
        "show": {"steps": 32, "losses": "ppo", "env_kwargs": {"log": lambda action: actions.append(action)}},
    }
    run = pipeline(stages, Bandit)
    assert actions == []  # Checking the pipeline has stepped no env.
    run.train()
    assert actions == [1] * 32


def test_a_curriculum_changes_the_env_and_evaluation_keeps_the_runs():
    stages = {
        "easy": {"steps": 32, "losses": "ppo", "env_kwargs": {"length": 2}},
        "hard": {"steps": 32, "losses": "ppo"},
    }
    run = pipeline(stages, Counting, env_kwargs={"length": 8}, eval_every=1).train()
    shown = [[line[name] for name in ("stage", "steps", "stage_steps", "episode_return")] for line in run.history]
    assert shown == [["easy", 32, 32, 2], ["hard", 64, 32, 8]]
    assert [line["eval_return"] for line in run.history] == [8, 8]


def test_a_curriculum_may_move_the_bounds_of_observations():
    def wider():
        env = Bandit()
        env.observation_space = gymnasium.spaces.Box(-5, 5, (1,))
        return env

    assert on_dial({"s": {"steps": 4, "losses": "up", "env": wider}}, losses={"up": Push}).train().steps == 4


@pytest.mark.parametrize("until", ["main/loss <= -2", ["s/main/loss < 0", "episodes >= 12"], lambda m: m["steps"] > 8])
def test_a_metric_ends_a_stage(until):
    stages = {
        "s": {"steps": 400, "losses": "up", "until": until},
        "t": {"steps": 400, "losses": "up", "until": "steps>0"},
    }
    run = on_dial(stages, losses={"up": Push}, lr=1).train(until=10_000).train().train(until=10_000)
    assert [line["stage"] for line in run.history] == ["s", "s", "s", "t"]


def test_each_stage_has_its_whole_budget_and_its_own_schedules():
    run = on_dial({name: {"steps": 5, "losses": "up"} for name in "abcd"}, losses={"up": Push}, lr="1..0").train()
    assert run.config.steps == 20
    assert [line[f"{line['stage']}/main/lr"] for line in run.history] == pytest.approx([1, 0.2] * 4)


def test_the_last_stage_may_take_the_rest_of_the_runs_steps(tmp_path):
    stages = {"a": {"steps": 4, "losses": "up"}, "b": {"losses": "up"}}
    assert on_dial(stages, losses={"up": Push}, steps=12, out=tmp_path).train().steps == 12
    resumed = graftrl.load(tmp_path, trust=True, steps=16, quiet=True).train()
    assert [line["stage"] for line in resumed.history] == ["a", "b", "b", "b"]


def test_frozen_parts_keep_their_weights_and_statistics_for_one_stage():
    stages = {
        "cold": {"steps": 64, "losses": "ppo", "freeze": ["trunk", "observations", "actor.*.bias"]},
        "warm": {"steps": 64, "losses": "ppo"},
    }
    run = pipeline(stages, encoder=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), epochs=2)
    first, second, third = weights(run.module), weights(run.train(until=64).module), weights(run.train().module)
    held = {name for name in first if torch.equal(first[name], second[name])}
    frozen = {name for name in first if name.startswith(("trunk", "observations"))} | {"actor.0.bias", "actor.2.bias"}
    assert held == frozen | {"reward_normalizer.shift"}
    assert {name for name in first if torch.equal(second[name], third[name])} == {"reward_normalizer.shift"}


def test_a_losss_own_layers_carry_to_the_next_stage():
    run = pipeline({name: {"steps": 32, "losses": "ppo,aux"} for name in "ab"}, losses={"aux": Reward})
    head = run.stage.components["main"].members["aux"].head
    untrained = weights(head)
    next_head = run.train(until=32).stage.components["main"].members["aux"].head
    assert next_head is not head
    assert not torch.equal(head.weight, untrained["weight"])
    assert_same_state(weights(next_head), weights(head))


def test_a_target_network_starts_from_the_weights_of_init_from(tmp_path):
    class Lagging(Push):
        def setup(self):
            self.target = graftrl.Target(self.module, every=100)

    stages = {"s": {"steps": 4, "losses": {"up": 2}}}
    on_dial(stages, losses={"up": Push}, lr=1, out=tmp_path).train()
    run = on_dial(stages, losses={"up": Lagging}, lr=1, init_from=tmp_path).train()
    assert (run.module.dial, run.stage.components["main"].members["up"].target.network.dial) == (-4, -2)


def encoder(space):
    return nn.Linear(4, 4)


def long_pipeline():
    both = {
        "rl": {"losses": {"ppo": 1, "aux": {"weight": "1..0", "epochs": 1}}, "batch_size": 16, "epochs": 2},
        "clone": {"storage": "demos", "losses": {"dagger": 0.5}},
    }
    taught = {"expert": lean, "teacher_forcing": "1..0", "storage": "replay", "losses": "dagger", "batch_size": 8}
    stages = {
        "clone": {"steps": 48, "storage": "demos", "losses": "dagger"},
        "taught": {"steps": 64, **taught},
        "both": {"steps": 96, "components": both, "freeze": "trunk", "env_kwargs": {"max_episode_steps": 9}},
        "again": {"steps": 64, **taught, "until": "stage_steps > 0"},
    }
    storages = {"demos": {"source": demonstrations, "gradient_steps": 3}, "replay": {"capacity": 80, "train_every": 8}}
    return pipeline(stages, storages=storages, losses={"aux": Reward}, encoder=encoder)


def test_a_run_resumes_bit_for_bit_from_every_iteration(tmp_path, notices):
    whole, saved = long_pipeline(), []
    while whole.steps_left > 0:
        saved.append(whole.save(tmp_path / str(whole.steps)))
        whole.train(until=whole.steps + 1)
    assert [line["stage"] for line in whole.history] == ["clone"] * 2 + ["taught"] * 2 + ["both"] * 3 + ["again"]
    unbroken = long_pipeline().train()
    assert_same_state(whole.state_dict(), unbroken.state_dict())
    for path in saved:
        resumed = graftrl.load(path, trust=True, quiet=True).train()
        assert_same_state(resumed.state_dict(), unbroken.state_dict())
        assert_same_state(resumed.history[-1], unbroken.history[-1])
    assert not notices()


def test_a_checkpoint_of_another_pipeline_is_refused(tmp_path):
    stages = {"a": {"steps": 32, "losses": "ppo"}, "b": {"steps": 32, "losses": "ppo"}}
    pipeline(stages).save(tmp_path / "staged")
    other = copy.deepcopy(stages)
    other["b"]["losses"] = "vpg"
    for changed in (other, {"a": stages["a"]}, dict(reversed(stages.items()))):
        with pytest.raises(graftrl.GraftError, match="another pipeline"):
            graftrl.load(tmp_path / "staged", stages=changed)
    graftrl.make("ppo", "CartPole-v1", **SMALL).save(tmp_path / "plain")
    with pytest.raises(graftrl.GraftError):
        graftrl.load(tmp_path / "plain", algorithm="pipeline", stages=stages)


def test_resuming_takes_changed_settings(tmp_path):
    pipeline({"a": {"steps": 32, "losses": "ppo"}}, lr=0.5, out=tmp_path).train()
    run = graftrl.load(tmp_path, quiet=True, lr=0.25, **{"stages.a.steps": 64}).train()
    assert (run.steps, run.config.steps, run.learner.config.lr) == (64, 64, 0.25)


def test_a_file_trains_and_its_code_needs_trust_only_to_resume(tmp_path):
    (tmp_path / "mine.py").write_text("open(__file__ + '.ran', 'w')\ndef expert(obs):\n    return 1\n")
    (tmp_path / "p.toml").write_text(
        'env = "CartPole-v1"\nrollout_steps = 4\n[stages.z]\nsteps = 32\nlosses = "ppo"\n'
        '[stages.a]\nsteps = 32\nexpert = "mine.py:expert"\nlosses = {dagger = "1..0", ppo = 1}\n'
    )
    done = cli("train", "pipeline", "--config", "p.toml", "--out", "run", "stages.z.steps=64", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (tmp_path / "mine.py.ran").unlink()

    assert graftrl.evaluate(tmp_path / "run", episodes=1).mean > 0
    assert graftrl.load_policy(tmp_path / "run").act(np.zeros(4)) in (0, 1)
    with pytest.raises(graftrl.references.UntrustedError, match=r"mine\.py:expert"):
        graftrl.load(tmp_path / "run")
    assert not (tmp_path / "mine.py.ran").exists()

    first = graftrl.load(tmp_path / "run", trust=True)
    assert [line["stage"] for line in first.history] == ["z", "z", "a"]
    assert tomllib.loads((tmp_path / "run" / "config.toml").read_text())["steps"] == 96
    again = graftrl.make(config=tmp_path / "run" / "config.toml", quiet=True).train()
    assert_same_state(again.module.state_dict(), first.module.state_dict())
