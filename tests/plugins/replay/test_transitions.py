"""n-step returns, sequences and shared images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graftrl
from graftrl import tree
from graftrl_replay import Draw, TransitionReplay
from helpers import Counting, rollout_of


def steps(reward, first=0, **flags):
    """A `[T, 1]` rollout whose observations count up from `first`."""
    obs = first + torch.arange(len(reward)).float()[:, None]
    return rollout_of(reward, **flags) | {"obs": obs, "next_obs": obs + 1}


def everything(buffer):
    """Each row held, or the sequence that begins with it, from oldest to newest."""
    return buffer.read(Draw(buffer.ledger.oldest(len(buffer)), None))


def holding(*rollouts, **chosen):
    buffer = TransitionReplay(**{"capacity": 16, "batch_size": 4, "seed": 0} | chosen)
    for rollout in rollouts:
        buffer.add(rollout)
    return buffer


@pytest.mark.parametrize(("ending", "target"), [("truncated", 4), ("terminated", 2)])
def test_a_short_window_is_discounted_by_its_own_length(ending, target):
    batch = everything(holding(steps([1, 2, 100], gamma=0.5, **{ending: [False, True, False]}), n_step=3))
    assert batch["reward"][0] + batch["discount"][0] * 8 == target
    assert (batch["next_obs"][0], batch[ending][0]) == (2, True)


def test_no_window_crosses_the_write_position():
    buffer = holding(*[steps([reward], first=reward) for reward in range(1, 7)], capacity=4, n_step=3)
    assert everything(buffer)["reward"].tolist() == [12, 15, 11, 6]


def test_no_window_crosses_a_cut_or_joins_rows_that_do_not_meet():
    buffer = holding(steps([1]), steps([2], first=1), steps([4], first=7), n_step=3)
    buffer.cut()
    buffer.add(steps([8], first=8))
    assert everything(buffer)["reward"].tolist() == [3, 2, 4, 8]


def test_a_sequence_is_padded_where_its_stream_ends():
    batch = everything(holding(steps([1, 2, 3], terminated=[True, False, False]), sequence_length=2))
    assert batch["reward"].tolist() == [[1, 2, 3], [2, 3, 3]]
    assert batch["weight"].tolist() == batch["valid"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_a_sequences_priority_mixes_its_highest_and_its_mean():
    chosen = {"sequence_length": 3, "batch_size": 3, "sampler": "prioritized", "priority_exponent": 1}
    buffer = holding(steps([0, 0]), **chosen)
    for rows in buffer.batches():
        buffer.feedback(rows, graftrl.Update(torch.where(rows["valid"], 10 + 10 * rows["obs"], 1000)))
    # Those that were drawn: rows of [10, 20] give 0.9·20 + 0.1·15, and the last row alone 20.
    priorities = buffer.state_dict()["sampler"]["priorities"].round(3).tolist()
    assert priorities in ([19.5, 20], [19.5, 1], [1, 20])


class RunningSum(graftrl.RLModule):
    def setup(self):
        self.bias = torch.nn.Parameter(torch.zeros(2))

    def initial_state(self):
        return torch.zeros(1)

    def forward(self, batch):
        total, state = self.unroll(lambda x, state: (x + state, x + state), self.flat_obs(batch), batch)
        return {"dist": self.distribution(total + self.bias, batch), "total": total.squeeze(-1), "state": state}


@pytest.mark.parametrize("n_step", [1, 3])
def test_memory_is_right_along_sequences_and_along_their_successors(n_step):
    collector = graftrl.GymCollector(env=lambda: Counting(5), num_envs=2, rollout_steps=3)
    module = RunningSum(collector.spaces)
    batch = everything(holding(*[collector.collect(module) for _ in range(4)], capacity=20, n_step=n_step))
    assert batch["valid"].shape == (4, 20)
    for view in (batch, graftrl.successor(batch)):
        count = view["obs"].squeeze(-1)
        assert torch.equal(module(view)["total"][batch["valid"]], (count * (count + 1) / 2)[batch["valid"]])


def picture(number):
    return np.full((36, 36), number, np.uint8)


def test_an_image_is_stored_once_and_the_last_of_an_episode_is_kept():
    rollout = steps([0] * 6, truncated=[False, False, True] * 2)
    pictures = {"obs": [0, 1, 2, 0, 1, 2], "next_obs": [1, 2, 3, 1, 2, 3]}
    rollout |= {name: torch.tensor(np.array([[picture(n)] for n in numbers])) for name, numbers in pictures.items()}
    buffer = holding(rollout)
    assert {name: everything(buffer)[name][:, 0, 0].tolist() for name in pictures} == pictures
    stored = [leaf for leaf in tree.leaves(buffer.state_dict()) if getattr(leaf, "dtype", None) == torch.uint8]
    assert sum(leaf.numel() for leaf in stored) == 8 * 36 * 36


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 4), st.sampled_from([5, 150]), st.booleans(), st.booleans())
def test_windows_match_those_worked_from_plain_lists(seed, n_step, capacity, images, evicts):
    """With padding, a growing number of streams, eviction out of order, and reloading."""
    rng = np.random.default_rng(seed)
    chosen = {"capacity": capacity, "n_step": n_step, "batch_size": 2, "max_uses": 1 if evicts else None}
    buffer, rows, last = holding(**chosen), [], {}
    ending = rng.choice([0.1, 0.9])  # Short episodes overflow into the second table of images.

    def row(stream, valid):
        before = last.get(stream)
        goes_on = before is not None and not (before["terminated"] or before["truncated"])
        terminated, truncated = rng.random(2) < ending
        obs, next_obs = rng.integers(2**40, size=2)
        made = {
            "obs": before["next_obs"] if goes_on else obs,
            "next_obs": next_obs,
            "reward": np.float32(rng.integers(9)),
        }
        made |= {"terminated": terminated, "truncated": truncated, "discount": np.float32(0.5 * ~terminated)}
        made |= {"valid": valid, "weight": np.float32(valid), "id": len(rows)}
        if valid:
            if goes_on:
                following[before["id"]] = made["id"]
            rows.append(made)
            last[stream] = made
        return made | {name: np.full(128 if images else 1, made[name]) for name in ("obs", "next_obs")}

    following = {}
    for streams in (1, 2, 2, 3, 3):
        length = rng.integers(1, 60)
        lengths = np.minimum(rng.integers(2 * length, size=streams), length)
        grid = [tree.gather(np.array, [row(n, t < lengths[n]) for n in range(streams)]) for t in range(length)]
        buffer.add(tree.map(torch.from_numpy, tree.gather(np.array, grid)))
        buffer.sample()
        state, buffer = buffer.state_dict(), holding(**chosen)
        buffer.load_state_dict(state)

    batch = everything(buffer)
    held = batch["id"].tolist()
    assert evicts or held == list(range(len(rows)))[-capacity:]
    for place, start in enumerate(held):
        window = [rows[start]]
        while len(window) < n_step and following.get(window[-1]["id"]) in held:
            window.append(rows[following[window[-1]["id"]]])
        assert batch["reward"][place] == sum(0.5**k * step["reward"] for k, step in enumerate(window))
        assert batch["discount"][place] == 0.5 ** len(window) * ~window[-1]["terminated"]
        assert (batch["obs"][place] == window[0]["obs"]).all()
        assert (batch["next_obs"][place] == window[-1]["next_obs"]).all()
