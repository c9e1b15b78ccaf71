"""Mappings, each policy's own settings, and loading."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import command_line
import graftrl
from graftrl.references import UntrustedError
from graftrl_dqn import DQNLearner
from graftrl_ppo import PPOLearner
from graftrl_vpg import VPGLearner
from helpers import Logits, assert_same_state, cli, small_ppo
from plugins.multiagent import games
from plugins.multiagent.games import Cues, Stays, Strangers, always_one, collected, run

TEAMS = {"agents": ["red_1", "red_10", "red_archer_0", "blue_0"]}


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


@pytest.mark.parametrize(
    ("settings", "lanes"),
    [
        ({}, {"red": 2, "red_archer": 1, "blue": 1}),
        ({"mapping": "one"}, {"all": 4}),
        ({"mapping": "each"}, dict.fromkeys(TEAMS["agents"], 1)),
        ({"mapping": lambda agent: agent[0]}, {"r": 3, "b": 1}),
        ({"seats": {"red": "us", "red_1": "captain"}}, {"captain": 1, "us": 2, "blue": 1}),
        ({"mapping": "one", "seats": {"blue": "random"}}, {"all": 3}),
    ],
)
def test_mappings(settings, lanes):
    algo = run(Cues, env_kwargs=TEAMS, num_envs=1, **settings)
    assert {name: own["valid"].shape[1] for name, own in algo.collector.collect(algo.module).items()} == lanes


def test_a_script_plays_and_is_scored_but_not_counted_in_the_combined_return():
    algo = run(Strangers, mapping=lambda agent: f"p{int(agent[6:]) % 2}", policies={"p1": {"script": always_one}})
    last = algo.train().history[-1]
    assert list(algo.module.members) == ["p0"]
    assert last["p1/episode_return"] == 1
    assert last["episode_return"] == last["p0/episode_return"] < 1
    assert algo.evaluate(3).policies["p1"] == [1, 1, 1]


@pytest.mark.parametrize("source", ["single", "several"])
def test_a_policy_starts_from_a_checkpoint_and_stays_if_frozen(source, tmp_path):
    poles = "pettingzoo:graftrl/cartpoles-v0"
    old = (small_ppo(seed=1) if source == "single" else small_ppo(poles, mapping="each", seed=1)).train()
    old.save(tmp_path / "old")
    own = {"init_from": tmp_path / "old", "frozen": True} | ({} if source == "single" else {"init_policy": "pole_0"})
    algo = small_ppo(poles, mapping="each", policies={"pole_1": own}, out=tmp_path / "new")
    before = weights(algo.module["pole_0"])
    algo.train()
    expected = weights(old.module if source == "single" else old.module["pole_0"])
    assert_same_state(weights(algo.module["pole_1"]), expected)
    assert not torch.equal(algo.module["pole_0"].actor[0].weight, before["actor.0.weight"])
    (tmp_path / "old").rename(tmp_path / "gone")
    assert_same_state(weights(graftrl.load(tmp_path / "new").module["pole_1"]), expected)


def test_where_a_policy_started_cannot_change_in_a_saved_run(tmp_path):
    run(Cues).save(tmp_path)
    for reopen in (graftrl.load, graftrl.evaluate):
        with pytest.raises(graftrl.GraftError, match=r"'policies\.same\.init_from' cannot change"):
            reopen(tmp_path, env=Cues, **{"policies.same.init_from": tmp_path})
    with pytest.raises(graftrl.GraftError, match=r"'policies\.same\.frozen' cannot change"):
        graftrl.load(tmp_path, env=Cues, **{"policies.same.frozen": True})


def test_an_evaluation_does_not_pass_over_a_misspelt_policy(tmp_path):
    run(Cues).save(tmp_path)
    with pytest.raises(graftrl.GraftError, match="Did you mean 'same'"):
        graftrl.evaluate(tmp_path, env=Cues, **{"policies.sane.script": "random"})
    played = graftrl.evaluate(tmp_path, env=Cues, **{"seats.same": "bot", "policies.bot.script": "random"})
    assert list(played.policies) == ["bot", "contrary"]


def test_policies_have_their_own_algorithms_and_settings(tmp_path):
    own = {"policies.contrary.algorithm": "dqn", "policies.contrary.learning_starts": 40, "policies.same.hidden": 5}
    algo = run(Cues, **own).train()
    assert {name: type(own) for name, own in algo.learner.members.items()} == {
        "same": PPOLearner,
        "contrary": DQNLearner,
    }
    assert algo.module["same"].config.hidden == (5,)
    assert algo.module["contrary"].learning_starts == 40
    assert {"same/kl", "contrary/q", "contrary/epsilon"} <= algo.history[-1].keys()
    algo.save(tmp_path / "run")
    assert graftrl.evaluate(tmp_path / "run", env=Cues) == algo.evaluate()
    for name, member in algo.module.members.items():
        assert_same_state(weights(graftrl.load_policy(tmp_path / "run", policy=name).module), weights(member))


def test_a_policys_learner_and_its_settings_are_both_kept(tmp_path):
    own = {
        "policies.pole_0.learner": "vpg",
        "policies.pole_0.learner.baseline": True,
        "policies.pole_2.script": "random",
    }
    small_ppo("pettingzoo:graftrl/cartpoles-v0", env_kwargs={"agents": 3}, mapping="each", **own).save(tmp_path / "run")
    learner = graftrl.load(tmp_path / "run", **{"policies.pole_0.learner.lr": 0.5}).learner.members["pole_0"]
    assert (type(learner), learner.config.baseline, learner.config.lr) == (VPGLearner, True, 0.5)
    assert graftrl.evaluate(tmp_path / "run", seats={"pole": "random"}).policies.keys() == {"random"}


def test_one_policys_early_stop_does_not_stop_another():
    algo = run(Cues, steps=32, lr=0.1, epochs=4, **{"policies.same.target_kl": 1e-9}).train()
    assert {name: own.updates for name, own in algo.learner.members.items()} == {"same": 2, "contrary": 8}


def test_a_policy_without_new_rows_does_not_train_on_its_old_ones():
    algo = run(lambda: Stays({"a": (1, 6), "b": (1, 2)}), num_envs=1, rollout_steps=2, epochs=1, steps=6).train()
    assert {name: own.updates for name, own in algo.learner.members.items()} == {"a": 3, "b": 1}


def test_past_versions_play_one_side_and_are_not_trained_on():
    chosen = []

    class Recording(Cues):
        def step(self, actions):
            chosen.append(actions)
            return super().step(actions)

    settings = {"module": Logits, "hidden": ..., "mapping": "one", "num_envs": 1, "rollout_steps": 100}
    algo = run(Recording, env_kwargs=TEAMS, pool_size=1, pool_share=1, **settings)
    with torch.no_grad():
        algo.module["all"].bias[0] = 100
        algo.collector.collect(algo.module)
        algo.module["all"].bias[1] = 200
    chosen.clear()
    actions = collected(algo, 1, "action")["all"]
    present = [tuple(agent for agent, action in step.items() if action) for step in chosen]
    assert set(present) == {("red_1", "red_10"), ("red_archer_0",), ("blue_0",)}
    assert actions == [(1,)] * sum(map(len, present))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mapping": "one", "env_kwargs": {"agents": ["a", "wide"]}}, "'a' and 'wide' share .* mapping=each"),
        ({"mapping": "two"}, "expected prefix, one, each"),
        ({"mapping": len}, "must give a policy's name"),
        ({"seats.sane": "x"}, "no agent's name begins with 'sane'. Did you mean 'same_0'"),
        ({"seats.same": "train"}, "cannot be called 'train'"),
        ({"policies.sane.lr": 1}, "no agent has the policy 'sane'. Did you mean 'same'"),
        ({"policies.same.lrr": 1}, "The policy 'same': Unknown setting 'lrr'. Did you mean 'lr'"),
        ({"policies.same.num_envs": 1}, "Unknown setting 'num_envs'"),
        ({"policies.same": {"frozen": True, "lr": 1}}, "frozen.* 'lr'"),
        ({"policies.same": {"script": "random", "lr": 1}}, "no use for lr"),
        ({"policies.same.init_policy": "a"}, "needs init_from"),
        ({"policies.same.init_from": "nowhere"}, "There is no folder"),
        ({"mapping": "one", "policies.all.frozen": True}, "nothing to train"),
        ({"pool_every": 5}, "no effect"),
        ({"policies.same.central_critic": True}, "no effect: give the run central_critic=true"),
        ({"shared_size": 5}, "no effect"),
        ({"shared_encoder": True, "module": Logits, "hidden": ...}, "Logits has none"),
        ({"shared_encoder": True, "policies.same.encoder": torch.nn.Flatten()}, "shared_encoder=false"),
        ({"central_critic": True, "policies.same.algorithm": "dqn"}, "central_critic.* no effect"),
        ({"central_critic": True, "env": Strangers}, r"needs an env with state\(\)"),
        ({"env": Strangers, "mapping": "each"}, "'guest_4' has joined"),
        ({"env": "pettingzoo:mpe/simple_spred-v4"}, "Did you mean 'mpe/simple_spread-v4'"),
        ({"env": Cues()}, "a function that makes the env"),
        ({"env": lambda env=Cues(): env}, "the same one twice"),  # noqa: B008
        ({"env": dict}, "no PettingZoo"),
        ({"env_kwargs.size": 3}, "env_kwargs.* 'size'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(graftrl.GraftError, match=message):
        run(**{"env": Cues} | settings).train()


@pytest.mark.parametrize(
    "settings",
    [{"policies.same_0.lr": 1}, {"policies.same_0.frozen": True}, {"central_critic": True}, {"shared_encoder": True}],
)
def test_the_reference_algorithm_refuses_what_it_would_ignore(settings):
    with pytest.raises(graftrl.GraftError, match="would have no effect"):
        graftrl.make("shared-encoder-vpg", Cues, **settings)


def test_load_policy_asks_which_and_needs_its_mask(tmp_path):
    run(Cues, env_kwargs={"agents": ["masked_0", "wide_0"]}).save(tmp_path / "run")
    with pytest.raises(graftrl.GraftError, match="policy=NAME: masked, wide"):
        graftrl.load_policy(tmp_path / "run")
    with pytest.raises(graftrl.GraftError, match="Did you mean 'wide'"):
        graftrl.load_policy(tmp_path / "run", policy="wyde")
    policy = graftrl.load_policy(tmp_path / "run", policy="masked")
    assert policy.act(np.zeros(2), mask=[0, 0, 1]) == 2
    with pytest.raises(graftrl.GraftError, match="trained with action masks"):
        policy.act(np.zeros(2))


@pytest.mark.parametrize(
    "settings",
    [
        {"policies.pole_0.module": Logits},
        {"policies.pole_0.encoder": games.flatten},
        {"policies.pole_0.script": always_one},
        {"mapping": games.by_name},
        {"env": f"pettingzoo:{games.__file__}:Cues"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_code_that_a_checkpoint_names_needs_trust(settings, tmp_path):
    small_ppo(**{"env": "pettingzoo:graftrl/cartpoles-v0", "mapping": "each"} | settings).save(tmp_path / "run")
    for function in (graftrl.load, graftrl.evaluate):
        with pytest.raises(UntrustedError):
            function(tmp_path / "run")
    assert graftrl.load(tmp_path / "run", trust=True).steps == 0
    if settings.keys() & {"policies.pole_0.module", "policies.pole_0.encoder"}:
        with pytest.raises(UntrustedError):
            graftrl.load_policy(tmp_path / "run", policy="pole_0")
        assert graftrl.load_policy(tmp_path / "run", policy="pole_1").act([0, 0, 0, 0]) in (0, 1)


def test_the_command_line_trains_mappo_and_evaluates_it_beside_a_random_agent(tmp_path):
    settings = ["num_envs=2", "rollout_steps=25", "epochs=1", "central_critic=true", "policies.agent.lr=1e-3"]
    env = "pettingzoo:mpe/simple_spread-v4"
    trained = cli("train", "ppo", "--env", env, "--steps", 50, "--out", "run", *settings, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    again = graftrl.make(config=tmp_path / "run" / "config.toml", quiet=True).train()
    assert_same_state(again.state_dict(), graftrl.load(tmp_path / "run").state_dict())
    _, shown, _ = command_line.run("eval", tmp_path / "run", "--episodes", 2, "--json", "seats.agent_2=random")
    summary = json.loads(shown)
    assert summary["policies"].keys() == {"agent", "random"}
    assert summary["returns"] == pytest.approx([2 * score for score in summary["policies"]["agent"]])


def test_without_pettingzoo_a_policy_loads_and_training_says_what_to_install(tmp_path):
    run(Cues, mapping="one", shared_encoder=True).save(tmp_path / "run")
    code = """
import sys, graftrl
sys.modules["pettingzoo"] = None
print(graftrl.load_policy("run").act([1, 0]) in (0, 1))
graftrl.make("shared-encoder-vpg")
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True\n"
    assert done.stderr.strip().endswith("pip install pettingzoo")
