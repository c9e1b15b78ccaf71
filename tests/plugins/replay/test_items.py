"""What every replay buffer does, shown on Python objects and on tensors."""

import collections
import enum
import runpy
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graftrl
import graftrl.checkpoint
from graftrl import GraftError
from graftrl_replay import Eviction, ReplayBuffer, Sampler, TensorReplay
from helpers import assert_same_state


def filled(items, **chosen):
    buffer = ReplayBuffer(**{"capacity": 100, "batch_size": 2, "seed": 0} | chosen)
    for item in items:
        buffer.add(item, version=item if isinstance(item, int) else 0)
    return buffer


def test_the_worked_examples():
    buffer = filled([0, 1], max_age=1)
    buffer.evict(version=2)
    assert buffer.items() == [1]
    assert sorted(filled([0, 1, 2], max_age=1).sample(version=2)[0]) == [1, 2]
    shards = filled(range(10), shards=3).sample()
    assert [len(shard) for shard in shards] == [2, 2, 2]
    assert len({item for shard in shards for item in shard}) == 6


def test_too_few_items_give_nothing_and_use_nothing_up():
    buffer = filled("a", max_uses=1)
    assert buffer.sample() is None
    buffer.add("b")
    assert sorted(buffer.sample()[0]) == ["a", "b"]
    assert buffer.sample() is None
    assert len(buffer) == 0


def test_the_generator_is_its_own():
    first, second = filled(range(50)), filled(range(50))
    before = np.random.get_state()[1].copy(), torch.get_rng_state()
    assert [first.sample() for _ in range(5)] == [second.sample() for _ in range(5)]
    assert_same_state(before, (np.random.get_state()[1], torch.get_rng_state()))
    assert filled(range(50), seed=1).sample() != filled(range(50)).sample()


OPERATIONS = st.tuples(
    st.sampled_from(["add", "add", "sample", "sample", "reload"]), st.integers(0, 6), st.integers(1, 9)
)


@settings(max_examples=150)
@given(
    st.lists(OPERATIONS, min_size=20, max_size=60),
    st.fixed_dictionaries(
        {
            "capacity": st.integers(4, 12),
            "batch_size": st.integers(1, 2),
            "shards": st.integers(1, 2),
            "max_age": st.none() | st.integers(0, 4),
            "max_uses": st.none() | st.integers(1, 2),
            "sampler": st.sampled_from(["uniform", "newest", "prioritized"]),
        }
    ),
    st.booleans(),
)
def test_it_behaves_as_a_plain_list_does(operations, chosen, tensors):
    def make():
        return (TensorReplay if tensors else ReplayBuffer)(seed=0, **chosen)

    def add(buffer, items, version):
        if tensors:
            return buffer.extend({"id": np.array(items)}, version=version)
        for item in items:
            buffer.add(item, version=version)

    def sample(buffer, version):
        shards = buffer.sample(version=version) or []
        return [item for shard in shards for item in (shard["id"].tolist() if tensors else shard)]

    def fresh(items):
        return [item for item in items if uses[item] < (chosen["max_uses"] or np.inf)]

    buffer, never_reloaded = make(), make()
    model, versions, uses = [], [], collections.Counter()
    count = chosen["batch_size"] * chosen["shards"]
    for operation, version, size in operations:
        if operation == "add":
            items = list(range(len(versions), len(versions) + size))
            versions += [version] * size
            for item in items:
                model = [*(model if len(model) < chosen["capacity"] else fresh(model)), item][-chosen["capacity"] :]
            add(buffer, items, version)
            add(never_reloaded, items, version)
        elif operation == "sample":
            max_age = np.inf if chosen["max_age"] is None else chosen["max_age"]
            model = [item for item in fresh(model) if version - versions[item] <= max_age]
            drawn = sample(buffer, version)
            assert drawn == sample(never_reloaded, version)
            assert len(drawn) == (count if len(model) >= count else 0)
            assert set(drawn) <= set(model)
            assert chosen["sampler"] == "prioritized" or len(set(drawn)) == len(drawn)
            assert chosen["sampler"] != "newest" or drawn == model[::-1][: len(drawn)]
            uses.update(set(drawn))
        else:
            state, buffer = buffer.state_dict(), make()
            buffer.load_state_dict(state)
        assert (buffer.ledger.serial[buffer.ledger.oldest(100)] - 1).tolist() == model


def frequencies(buffer, draws, size, version=0):
    drawn = [item for _ in range(draws) for item in buffer.sample(version=version)[0]]
    return np.bincount(drawn, minlength=size) / len(drawn)


def test_uniform_draws_are_even_with_and_without_holes():
    assert frequencies(filled(range(10), batch_size=3), 3000, 10) == pytest.approx([0.1] * 10, abs=0.015)
    buffer = filled([], batch_size=3, max_age=0)
    for item in range(9):
        buffer.add(item, version=int(item % 3 != 1))
    assert frequencies(buffer, 3000, 9, version=1) == pytest.approx([1 / 6, 0, 1 / 6] * 3, abs=0.015)


def prioritized(priorities, **chosen):
    """A buffer whose items are their own places in `priorities`."""
    buffer = TensorReplay(**{"sampler": "prioritized", "seed": 0, "batch_size": 100} | chosen)
    buffer.extend({"id": np.arange(len(priorities)), "weight": np.full(len(priorities), 2, np.float32)})
    everything = buffer.draw()[0]._replace(slots=buffer.ledger.oldest(len(buffer)))
    buffer.prioritize(everything, priorities)
    return buffer


@pytest.mark.parametrize("size", [400, 100_000])  # One level of sums, and three.
def test_prioritized_draws_have_the_right_frequencies_and_weights(size):
    kind = np.arange(size) % 4
    buffer = prioritized(np.array([1, 4, 9, 16])[kind], capacity=size, priority_exponent=0.5, priority_correction=0.5)
    batches = [buffer.sample()[0] for _ in range(400)]
    drawn = torch.cat([batch["id"] for batch in batches]).numpy()
    assert np.bincount(kind[drawn]) / len(drawn) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    assert np.bincount(drawn * 4 // size) / len(drawn) == pytest.approx([0.25] * 4, abs=0.01)
    # The stored weight of 2, times P^−β over that of the least likely item in the draw.
    assert batches[0]["weight"].numpy() == pytest.approx(2 / np.sqrt(1 + kind[batches[0]["id"]]), rel=1e-5)


@pytest.mark.parametrize("capacity", [500, 100_000])
def test_rounding_never_draws_an_empty_slot(capacity):
    buffer, rng = prioritized(np.ones(100), capacity=capacity, priority_exponent=1), np.random.default_rng(0)
    for _ in range(1000):
        [draw] = buffer.draw()
        assert draw.slots.max() < 100
        assert ((draw.weight > 0) & (draw.weight <= 1)).all()
        buffer.prioritize(draw, 10 ** rng.uniform(-12, 12, 100))


def test_a_new_item_has_the_highest_priority_and_not_that_of_the_one_it_replaced():
    buffer = filled([0, 1], capacity=2, batch_size=1, sampler="prioritized", priority_exponent=1)
    stale = buffer.draw()[0]._replace(slots=np.array([0, 1]))
    buffer.prioritize(stale, [9, 1])
    buffer.add(2)
    buffer.prioritize(stale, [0, 3])
    assert frequencies(buffer, 3000, 3) == pytest.approx([0, 0.25, 0.75], abs=0.03)


@pytest.mark.parametrize("priorities", [[1, -1], [1, np.nan], [1, np.inf], [1], [[1], [1]]])
def test_bad_priorities_are_refused(priorities):
    buffer = filled("ab", sampler="prioritised")
    with pytest.raises(GraftError, match="riorities"):
        buffer.prioritize(buffer.draw()[0], priorities)


def test_the_rules_can_be_replaced():
    class KeepTheFirst(Eviction):
        def surplus(self, count):
            return self.ledger.newest(count)

    class LeastUsed(Sampler):
        def draw(self, count):
            slots = self.ledger.oldest(len(self.ledger))
            return slots[self.ledger.uses[slots].argsort(kind="stable")[:count]], None

    buffer = filled("abcdef", capacity=4, eviction=KeepTheFirst, sampler=LeastUsed, collate="".join)
    assert [buffer.sample() for _ in range(3)] == [["ab"], ["cf"], ["ab"]]


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"sampler": "best"}, "uniform, prioritized, newest"),
        ({"eviction": len}, "subclass of graftrl_replay.Eviction"),
        ({"priority_exponent": 0.5}, "no effect"),
        ({"encode": str}, "go together"),
        ({"capacity": 3, "shards": 2}, "never fill a draw of 4"),
        ({"capacity": 10**13}, r"needs at least 1,120,000\.0 GB"),
    ],
)
def test_bad_settings_are_refused(chosen, message):
    with pytest.raises(GraftError, match=message):
        filled([], **chosen)


def test_updates_keep_pace_with_the_items():
    buffer, counts = filled([], learning_starts=6, train_every=3, gradient_steps=2), []
    for size in (3, 2, 1, 2, 7):
        for _ in range(size):
            buffer.add("x")
        counts.append(len(list(buffer.batches())))
    assert counts == [0, 0, 2, 0, 6]
    buffer.revisit()
    assert len(list(buffer.batches())) == 6


class Mood(enum.Enum):
    CALM = 1


class Turn(NamedTuple):
    text: str
    tokens: np.ndarray


@dataclass(frozen=True)
class Episode:
    turns: list[Turn]
    mood: Mood
    logits: torch.Tensor
    parent: "Episode | None" = None
    notes: dict = field(default_factory=dict)


def test_items_pass_through_a_checkpoint_as_copies(tmp_path):
    notes = {(1, 2): {b"\0"}, "score": np.float32(0.5), "$tensor": [None, float("inf")]}
    inner = Episode([], Mood.CALM, torch.zeros(0, 2))
    episode = Episode([Turn("hi", np.arange(3, dtype=np.int16))], Mood.CALM, torch.ones(2).bfloat16(), inner, notes)
    buffer, restored = (ReplayBuffer[Episode](capacity=4, batch_size=1) for _ in range(2))
    buffer.add(episode)
    state = buffer.state_dict()
    episode.logits.zero_()
    graftrl.checkpoint.write(tmp_path / "saved", {"buffer": state})
    restored.load_state_dict(graftrl.checkpoint.Checkpoint(tmp_path / "saved")["buffer"])
    [found] = restored.items()
    assert (found.mood, found.notes, found.turns[0].text) == (Mood.CALM, notes, "hi")
    assert (type(found.notes["score"]), found.turns[0].tokens.dtype) == (np.float32, np.int16)
    assert (found.logits.tolist(), found.logits.dtype, found.parent.logits.shape) == ([1, 1], torch.bfloat16, (0, 2))
    with pytest.raises(GraftError, match=r"hold a '\w+'. Load them into"):
        ReplayBuffer(capacity=4, batch_size=1).load_state_dict(state)
    with pytest.raises(GraftError, match="capacity=4, which cannot be changed"):
        ReplayBuffer[Episode](capacity=5, batch_size=1).load_state_dict(state)


class Opaque:
    def __init__(self, number):
        self.number = number


def test_a_type_that_cannot_be_saved_says_so_when_the_run_starts():
    class Declared(ReplayBuffer[list[Opaque]]):
        pass

    class Undeclared(ReplayBuffer):
        def add(self, item, *, version=0):
            super().add(Opaque(0), version=version)

    with pytest.raises(GraftError, match=r"cannot be saved: Opaque.*encode"):
        graftrl.make("dqn", "CartPole-v1", buffer=Declared)
    run = graftrl.make("dqn", "CartPole-v1", buffer=Undeclared, quiet=True)
    with pytest.raises(GraftError, match="cannot be saved: Opaque"):
        run.train()
    assert run.steps == 4


def test_a_type_can_bring_its_own_encoder():
    chosen = {"batch_size": 1, "encode": lambda item: item.number, "decode": Opaque}
    buffer, restored = ReplayBuffer[Opaque](**chosen), ReplayBuffer[Opaque](**chosen)
    buffer.add(Opaque(7))
    restored.load_state_dict(buffer.state_dict())
    assert restored.sample()[0][0].number == 7


def test_whole_episodes_can_be_the_items_of_a_run(tmp_path):
    def collate(episodes):
        return graftrl.tree.gather(lambda columns: torch.cat(columns).flatten(0, 1), episodes)

    chosen = {"buffer": "item-replay", "episodes": 1, "num_envs": 1, "batch_size": 3, "max_age": 4, "seed": 0}
    run = graftrl.make("vpg", "CartPole-v1", collate=collate, steps=400, out=tmp_path, quiet=True, **chosen).train()
    assert (len(run.buffer), run.learner.updates) == (5, run.version - 2)
    assert_same_state(graftrl.load(tmp_path, collate=collate).buffer.items(), run.buffer.items())


def test_tensors_keep_their_nests_shapes_and_dtypes():
    for dtype in (torch.float16, torch.bfloat16):  # NumPy has no bfloat16, so that takes the path of a GPU.
        item = {"a": {"b": torch.ones(2, 3, dtype=dtype), "c": (np.int8([1, 2]), True)}, "reward": 0.5}
        buffer = TensorReplay(capacity=2, batch_size=2, sampler="newest")
        buffer.add(item)
        item["a"]["b"] += 1
        buffer.add({"reward": 3, "a": item["a"]})
        [batch] = buffer.sample()
        assert (batch["a"]["b"].shape, batch["a"]["b"].dtype) == ((2, 2, 3), dtype)
        assert (batch["a"]["b"][:, 0, 0].tolist(), batch["reward"].tolist()) == ([2, 1], [3, 0.5])
        assert [leaf.dtype for leaf in batch["a"]["c"]] == [torch.int8, torch.bool]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"obs": 1.0, "count": 1}, r"'obs' has shape \[\], not \[2\]"),
        ({"obs": np.ones(2), "count": 0.5}, "'count' is stored as int64"),
        ({"obs": np.ones(2), "count": "one"}, "'count' is stored as int64"),
        ({"obs": np.ones(2), "total": 1}, "this item has 'obs', 'total'"),
        ({"obs": np.ones(2), "count": 1, "more": 1}, "this item has"),
    ],
)
def test_a_row_unlike_the_first_is_refused_and_evicts_nothing(item, message):
    buffer = TensorReplay(capacity=1, batch_size=1)
    buffer.add({"obs": np.zeros(2), "count": 7})
    with pytest.raises(GraftError, match=message):
        buffer.add(item)
    assert buffer.sample()[0]["count"].tolist() == [7]


def test_a_capacity_that_cannot_fit_is_refused_with_the_size_it_needs():
    with pytest.raises(GraftError, match=r"capacity=1,000,000 needs 40,000\.1 GB"):
        TensorReplay(save_contents=False).add({"obs": np.zeros(10**7, np.float32)})


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "replay_buffer.py"))
    assert "The newest after loading: Episode(prompt='Count to 3.'" in capsys.readouterr().out
