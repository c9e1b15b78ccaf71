import collections

import torch
from hypothesis import given
from hypothesis import strategies as st

import graftrl


def numbered(valid, recurrent=False):
    valid = torch.tensor(valid)
    rollout = {"number": torch.arange(valid.numel()).view(valid.shape), "valid": valid, "weight": 2.0 * valid}
    return rollout | {"state": rollout["number"]} if recurrent else rollout


grids = st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(st.booleans(), min_size=n, max_size=n), min_size=1))


@given(st.lists(grids, min_size=1, max_size=3), st.none() | st.integers(1, 20), st.booleans())
def test_each_valid_row_is_trained_on_once_an_epoch(grids, batch_size, recurrent):
    buffer = graftrl.RolloutBuffer(batch_size=batch_size, epochs=2, sequence_length=3)
    for valid in grids:
        rollout = numbered(valid, recurrent)
        buffer.add(rollout)
        real, seen = rollout["number"][rollout["valid"]].tolist(), collections.Counter()
        batches = [dict(batch) for batch in buffer.batches()]
        assert len({batch["weight"].shape for batch in batches}) <= 1
        for batch in batches:
            assert torch.equal(batch["weight"], 2.0 * batch["valid"])
            assert set(batch["number"].flatten().tolist()) <= set(real)
            seen.update(batch["number"][batch["valid"]].tolist())
            if recurrent:
                neighbours = batch["valid"][1:] & batch["valid"][:-1]
                assert (batch["number"].diff(dim=0)[neighbours] == len(valid[0])).all()
        assert seen == dict.fromkeys(real, 2)


def test_padding_is_spread_so_that_no_batch_is_nearly_empty():
    buffer = graftrl.RolloutBuffer(batch_size=64)
    buffer.add(numbered([[True]] * 130))
    assert sorted(int(batch["valid"].sum()) for batch in buffer.batches()) == [43, 43, 44]


def test_whole_rollouts_come_in_a_few_sizes():
    buffer, sizes = graftrl.RolloutBuffer(), set()
    for length in range(100, 1000, 7):
        buffer.add(numbered([[True]] * length))
        sizes |= {len(batch["weight"]) for batch in buffer.batches()}
    assert sizes == {128, 256, 512, 1024}


def test_feedback_to_stop_ends_the_batches():
    buffer = graftrl.RolloutBuffer(batch_size=1)
    buffer.add(numbered([[True]] * 9))
    count = 0
    for count, batch in enumerate(buffer.batches(), 1):
        buffer.feedback(batch, graftrl.Update(stop=count == 3))
    assert count == 3
