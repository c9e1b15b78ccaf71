"""What each policy's rollouts hold."""

import gc
import itertools
import tracemalloc

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import parallel_api_test

import graftrl
from graftrl_multiagent import CartPoles
from plugins.multiagent.games import Cues, Stays, Strangers, Turns, collected, rows_of, run

STEP = ("obs", "next_obs", "reward", "terminated")


def test_a_reward_on_the_opponents_turn_reaches_the_loser():
    moves = [("a", 10, {}), ("b", 20, {"a": -1, "b": 1})]
    rows = collected(run(lambda: Turns(moves), num_envs=1, rollout_steps=2), 1, *STEP, "discount")
    assert rows == {"a": [(10, -1, -1, True, 0)], "b": [(20, -1, 1, True, 0)]}


def test_the_successor_is_the_same_agents_next_view():
    moves = [("a", 10, {}), ("b", 20, {}), ("a", 11, {})]
    rows = collected(run(lambda: Turns(moves), num_envs=1, rollout_steps=3), 1, "obs", "next_obs")
    assert rows == {"a": [(10, 11), (11, -1)], "b": [(20, -1)]}


def test_agents_come_and_go_across_cuts():
    algo = run(lambda: Stays({"a": (1, 6), "b": (1, 2), "c": (4, 6)}), num_envs=1, rollout_steps=2)
    rows = collected(algo, 3, "obs", "next_obs")
    assert rows == {
        "a": [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6)],
        "b": [(100, 101), (101, 102)],
        "c": [(203, 204), (204, 205), (205, 206)],
    }
    assert algo.steps == 6
    returns = {"a/episode_return": 21, "b/episode_return": 203, "c/episode_return": 615}
    assert algo.collector.metrics() == {"episodes": 1, "episode_return": 839, "episode_length": 6} | returns


def test_a_waiting_agents_step_is_trained_on_after_the_cut():
    seen = []

    class Watching(graftrl.Learner):
        def loss(self, batch):
            seen.extend(batch["obs"][batch["valid"], 0].tolist())
            return self.module(batch)["value"]

    moves = [("ab"[t % 2], t, {}) for t in range(6)]
    run(lambda: Turns(moves), learner=Watching, num_envs=1, rollout_steps=3, epochs=1, steps=6).train()
    assert sorted(seen) == [0, 1, 2, 3, 4, 5]


@given(
    later=st.lists(st.tuples(st.integers(1, 7), st.integers(0, 6)), max_size=4),
    num_envs=st.integers(1, 3),
    cut=st.integers(1, 9),
)
def test_every_transition_of_a_parallel_env_arrives_once_and_in_order(later, num_envs, cut):
    stays = {f"agent_{i}": (first, min(first + span, 7)) for i, (first, span) in enumerate([(1, 6), *later])}
    algo = run(lambda: Stays(stays, truncate=["agent_1"]), num_envs=num_envs, rollout_steps=cut)
    lanes = {}
    for _ in range(7):
        rollout = algo.collector.collect(algo.module)["agent"]
        assert torch.equal(rollout["weight"], rollout["valid"].float())
        for lane in range(rollout["valid"].shape[1]):
            own = graftrl.tree.map(lambda column, lane=lane: column[:, lane : lane + 1], rollout)
            lanes.setdefault(lane, []).extend(rows_of(own, *STEP, "truncated") if own["valid"].any() else [])
    truth = [
        (100 * i + t - 1, 100 * i + t, 100 * i + t, t == last and i != 1, t == last and i == 1)
        for i, (first, last) in enumerate(stays.values())
        for t in range(first, last + 1)
    ]
    assert sorted(row for rows in lanes.values() for row in rows) == sorted(truth * cut * num_envs)
    for rows in lanes.values():
        assert all(a[3] or a[4] or a[1] == b[0] for a, b in itertools.pairwise(rows))


@given(order=st.text("abc", min_size=1, max_size=8), num_envs=st.integers(1, 2), cut=st.integers(1, 5))
def test_every_move_of_a_turn_based_env_arrives_once_with_all_its_rewards(order, num_envs, cut):
    moves = [(agent, t, dict.fromkeys(order, 2**t)) for t, agent in enumerate(order)]
    algo = run(lambda: Turns(moves), mapping="one", num_envs=num_envs, rollout_steps=cut)
    truth = []
    for t, agent in enumerate(order):
        again = order.find(agent, t + 1)
        truth.append((t, again, 2 ** (len(order) if again < 0 else again) - 2**t, again < 0))
    assert sorted(collected(algo, len(order), *STEP)["all"]) == sorted(truth * cut * num_envs)


def test_memory_is_flat_when_names_never_come_again():
    algo = run(Strangers, num_envs=50, rollout_steps=10)

    def held_after(episodes):
        for _ in range(episodes // 500):
            assert algo.collector.collect(algo.module)["guest"]["valid"].shape == (10, 100)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(1000), held_after(10_000)
    finally:
        tracemalloc.stop()
    assert after - before < 50_000  # The 20,000 names alone would take over a megabyte.


def test_a_hundred_agents_on_one_policy_act_in_one_forward_pass():
    algo = run(CartPoles, env_kwargs={"agents": 100}, num_envs=2, rollout_steps=5)
    algo.collector.collect(algo.module)
    passes = []
    algo.module["pole"].register_forward_hook(lambda module, inputs, outputs: passes.append(len(inputs[0]["obs"])))
    algo.collector.collect(algo.module)
    assert passes == [200] * 5


def test_whole_episodes_are_shared_out_among_the_envs():
    algo = run(lambda: Stays({"a": (1, 3), "b": (2, 2)}), episodes=5, num_envs=2, rollout_steps=...)
    for done in (1, 2):
        rows = collected(algo, 1, "obs")
        assert (len(rows["a"]), len(rows["b"]), algo.steps) == (15, 5, 15 * done)


def test_a_recurrent_state_follows_its_agent_and_starts_afresh():
    class Sum(graftrl.RLModule):
        def setup(self):
            self.logits = torch.nn.Parameter(torch.zeros(2))

        def initial_state(self):
            return torch.zeros(1)

        def forward(self, batch):
            total = batch["state"] + batch["obs"]
            return {"dist": self.distribution(self.logits + 0 * total, batch), "state": total}

    moves = [("a", 1, {}), ("b", 10, {}), ("a", 2, {}), ("b", 20, {})]
    algo = run(lambda: Turns(moves), module=Sum, hidden=..., mapping="one", num_envs=1, rollout_steps=1)
    rows = collected(algo, 8, "obs", "state", "next_state")["all"]
    assert sorted(rows) == sorted([(1, 0, 1), (2, 1, 3), (10, 0, 10), (20, 10, 30)] * 2)


def test_the_central_critic_sees_the_state_and_the_actor_does_not():
    algo = run(Cues, central_critic=True, num_envs=1)
    rollouts = algo.collector.collect(algo.module)
    same, contrary = rollouts["same"], rollouts["contrary"]
    for name in ("obs", "next_obs"):
        cues = torch.cat([own[name]["observation"][..., 1:] for own in (same, contrary)], -1)
        assert torch.equal(same[name]["env_state"], cues)
    other = same | {"obs": same["obs"] | {"env_state": 1 - same["obs"]["env_state"]}}
    first, second = algo.module["same"](same), algo.module["same"](other)
    assert torch.equal(first["dist"].logits, second["dist"].logits)
    assert (first["value"] != second["value"]).all()


def test_info_columns_arrive_with_their_step():
    algo = run(lambda: Stays({"a": (1, 3)}), info_columns="cost", num_envs=1, rollout_steps=3)
    assert collected(algo, 1, "obs", "cost") == {"a": [(0, 0.5), (1, 1), (2, 1.5)]}


def test_only_the_policies_with_masks_get_them():
    algo = run(Cues, env_kwargs={"agents": ["masked_0", "wide_0"]})
    rollouts = algo.collector.collect(algo.module)
    assert "action_mask" not in rollouts["wide"]
    for name in ("action_mask", "next_action_mask"):
        assert rollouts["masked"][name].flatten(0, 1).unique(dim=0).tolist() == [[True, True, False]]


def test_any_spaces_are_served_to_modules_and_to_the_random_player():
    observation = spaces.Dict(cell=spaces.Discrete(3, start=-1), pair=spaces.Tuple([spaces.MultiBinary(2)] * 2))
    action = spaces.Dict(move=spaces.Box(2, 3, (2,)), say=spaces.MultiDiscrete([2, 3], start=[5, -1]))

    class Nested(Stays):
        def observation_space(self, agent):
            return observation

        def action_space(self, agent):
            return action

        def look(self, agents):
            return {agent: observation.sample() for agent in agents}

        def reset(self, seed=None, options=None):
            obs, _ = super().reset()
            return obs, {agent: {"action_mask": [0, 1, 1, 0, 1]} for agent in obs}

        def step(self, actions):
            for chosen in actions.values():
                assert action.contains(chosen)
                said.add(tuple(chosen["say"]))
            obs, info = self.reset()
            return obs, dict.fromkeys(obs, 0), {}, {}, info

    said = set()
    run(lambda: Nested({"a": (1, 1), "b": (1, 1)}), seats={"b": "random"}, steps=64).train()
    assert said == {(6, -1), (6, 1)}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, np.array([np.nan, 0]), "observation of 'contrary_0' in env 0, at step 3 .* NaN"),
        (0, np.zeros(3), r"observation of 'contrary_0' .* shape \(3,\)"),
        (0, None, "'contrary_0' .* has no observation"),
        (1, np.inf, "reward of 'contrary_0' in env 0, at step 3 .* inf"),
        (4, {"action_mask": [1, 0]}, "action_mask, but its policy had none at reset"),
    ],
)
def test_a_faulty_step_is_named(place, value, message):
    class Faulty(Cues):
        def step(self, actions):
            outcome = super().step(actions)
            if self.t == 3:
                outcome[place]["contrary_0"] = value
            return outcome

    with pytest.raises(graftrl.GraftError, match=message):
        run(Faulty, mapping="one").train()


def test_an_agent_that_vanishes_has_terminated():
    class Vanishing(Stays):
        def step(self, actions):
            return [{a: v for a, v in part.items() if a in self.agents} for part in super().step(actions)]

    rows = collected(run(lambda: Vanishing({"a": (1, 2)}), num_envs=1, rollout_steps=2), 1, *STEP)
    assert rows == {"a": [(0, 1, 1, False), (1, 1, 0, True)]}


def test_both_forms_of_one_env_give_the_same_returns():
    def turn_based():
        return pettingzoo.make("aec", "mpe/simple_spread-v4")

    parallel = run("pettingzoo:mpe/simple_spread-v4").evaluate(2)
    assert run(turn_based).evaluate(2).returns == pytest.approx(parallel.returns)


def test_the_cartpoles_keep_to_pettingzoos_api():
    parallel_api_test(CartPoles(), num_cycles=100)
