import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graftrl
from graftrl import returns
from helpers import rollout_of


def column(*values):
    return torch.tensor(values).float()[:, None]


def test_discounted_returns():
    rollout = rollout_of([1, 1, 1], terminated=[0, 0, 1])
    torch.testing.assert_close(returns.discounted(rollout, 0.99), column(2.9701, 1.99, 1))


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 5.5), (1, 0, 1), (1, 1, 1), (0, 0, 5.5)])
def test_a_time_limit_is_not_an_end(terminated, truncated, target):
    rollout = rollout_of([1], [terminated], [truncated], gamma=0.9)
    assert returns.gae(rollout, column(0), column(5), 0.95).item() == pytest.approx(target)
    assert returns.discounted(rollout, 0.9, column(5)).item() == pytest.approx(target)


def test_advantages_do_not_cross_a_truncation():
    rollout = rollout_of([1, 100], truncated=[1, 0])
    assert returns.gae(rollout, column(0, 0), column(0, 0), 1.0).flatten().tolist() == [1, 100]


def test_gae_by_hand():
    # δ = [1 + .5·2 − 1, 2 + .5·4 − 2] = [1, 2], and A₀ = 1 + .5·.5·2.
    rollout = rollout_of([1, 2], gamma=0.5)
    torch.testing.assert_close(returns.gae(rollout, column(1, 2), column(2, 4), 0.5), column(1.5, 2))


def test_invalid_rows_are_skipped_but_rows_of_no_weight_are_not():
    rollout = rollout_of([1, float("nan"), 2, 4], valid=[1, 0, 1, 1])
    rollout["weight"][2] = 0
    torch.testing.assert_close(returns.discounted(rollout, 0.5), column(3, 0, 4, 4))


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=70))
def test_discounted_equals_the_plain_loop(rows):
    expected, following = [], 7.0
    for reward, terminated, truncated, valid in reversed(rows):
        if valid:
            following = reward + 0.9 * (0 if terminated else 7 if truncated else following)
        expected.insert(0, following if valid else 0)
    rollout = rollout_of(*zip(*rows, strict=True))
    torch.testing.assert_close(returns.discounted(rollout, 0.9, column(*[7] * len(rows))), column(*expected))


def test_values_of_successors_at_each_kind_of_boundary():
    rollout = rollout_of([0] * 5, terminated=[0, 1, 0, 0, 0], truncated=[0, 0, 1, 0, 0])
    rollout |= {"obs": column(1, 2, 10, 20, 21), "next_obs": column(2, 3, 11, 21, 22)}
    value, next_value = returns.values(lambda rows: rows["obs"], rollout)
    assert value.flatten().tolist() == [1, 2, 10, 20, 21]
    assert next_value.flatten().tolist() == [2, 0, 11, 21, 22]


def test_values_with_a_trailing_dimension_are_refused():
    with pytest.raises(graftrl.GraftError, match="squeeze"):
        returns.gae(rollout_of([1, 1]), torch.zeros(2, 1, 1), column(0, 0), 1.0)


def test_weighted_statistics():
    values, weight = torch.tensor([1.0, 0, 0]), torch.tensor([1.0, 2, 2])
    assert graftrl.mean(values, weight).item() == pytest.approx(0.2)
    assert graftrl.std(values, weight).item() == pytest.approx(0.4)
    torch.testing.assert_close(graftrl.standardize(values, weight), torch.tensor([2, -0.5, -0.5]))
    assert graftrl.standardize(torch.full((7,), 0.35), torch.ones(7)).tolist() == [0] * 7
    assert graftrl.mean(values, 0 * weight).item() == 0


def test_successor():
    batch = {"obs": 1, "next_obs": 2, "state": 3, "next_state": 4, "reward": 5}
    assert graftrl.successor(batch) == batch | {"obs": 2, "state": 4}
