import json

import numpy as np
import pytest

import graftrl
from graftrl_offline import TablePolicy, ope
from graftrl_offline.estimators import episode_terms

SMALL = {"action": [0, 1, 0, 1], "reward": [1, 0, 0, 1], "p": [0.25, 0.5, 0.5, 1], "w": [1, 2, 2, 1]}


def bandit(rows, seed, chances=(0.1, 0.3), shown=(0.8, 0.2)):
    rng = np.random.default_rng(seed)
    action = rng.choice(len(shown), rows, p=shown)
    return {"action": action, "reward": rng.random(rows) < np.take(chances, action), "p": np.take(shown, action)}


def subsampled(log, seed, reward="reward"):
    kept = (log[reward] != 0) | (np.random.default_rng([seed, 1]).random(len(log[reward])) < 0.1)
    return {name: column[kept] for name, column in log.items()} | {"w": np.where(log[reward][kept], 1, 10)}


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def test_the_worked_estimates():
    # The ratios are [2, 1, 1, .5], and with the weights [2, 2, 2, .5].
    plain, weighted = ope("uniform", SMALL, propensity="p"), ope("uniform", SMALL, propensity="p", weight="w")
    assert (plain.ips.value, plain.snips.value, plain.ess) == pytest.approx((2.5 / 4, 2.5 / 4.5, 4.5**2 / 6.25))
    assert plain.ips.error == pytest.approx(np.std([2, 0, 0, 0.5], ddof=1) / 2)
    gain = plain.differences["ips"]
    assert (gain.value, gain.error) == pytest.approx((0.125, np.std([1, 0, 0, -0.5], ddof=1) / 2))
    assert (weighted.ips.value, weighted.snips.value) == pytest.approx((2.5 / 6, 2.5 / 6.5))
    assert (weighted.logged.value, weighted.ess) == pytest.approx((2 / 6, 6.5**2 / 12.25))
    assert "cannot support a conclusion" in str(plain)


def test_the_worked_terms_of_episodes():
    first, ratio = np.array([1, 0, 1, 0, 1], bool), np.array([2, 3, 0, 5, 4.0])
    terms = episode_terms(first, ratio, np.array([1, 4, 1, 1, 1.0]), np.full(5, 2.0), np.full(5, 3.0), gamma=0.5)
    # The first: IPS = 2·1 + .5·6·4, and DR = (2·(1 − 2) + 3) + .5·(6·(4 − 2) + 2·3).
    assert terms == pytest.approx(np.array([[1, 6, 18, 14, 10, 3], [1, 0, 0, 0, 3, 1.5], [1, 4, 4, 4, -1, 1]]))


def test_weights_are_not_repeated_rows():
    log = bandit(5000, seed=0)
    plain = ope("uniform", log, propensity="p")
    heavy = ope("uniform", log | {"w": np.full(5000, 10)}, propensity="p", weight="w")
    assert (heavy.ips.error, heavy.dr.error, heavy.ess) == pytest.approx((plain.ips.error, plain.dr.error, plain.ess))
    fewer = ope("uniform", subsampled(log, 0), propensity="p", weight="w")
    assert fewer.ips.error > plain.ips.error
    assert fewer.ess < plain.ess / 5


@pytest.mark.parametrize("subsample", [False, True])
def test_estimates_are_unbiased_and_intervals_cover_the_truth(example, subsample):
    log, _ = example.simulate(20_000, seed=0)
    run = graftrl.make("reinforce", data=log, features="*", epochs=1, seed=0, quiet=True, **example.COLUMNS)
    policy = TablePolicy(run.train().module)
    truth = example.true_value(policy)
    logged = example.simulate(200_000, seed=0)[1].mean(0) @ [0.1, 0.15, 0.15, 0.2, 0.4]
    reports = []
    for seed in range(1, 201):
        log, _ = example.simulate(8000, seed)
        reports.append(ope(policy, subsampled(log, seed, "click"), weight="w") if subsample else ope(policy, log))
    for name in ("ips", "snips", "dr"):
        assert np.mean([getattr(report, name).value for report in reports]) == pytest.approx(truth, rel=0.03)
        # Three standard errors of a share of 200 are .046.
        assert 0.9 <= np.mean([covers(getattr(report, name), truth) for report in reports]) < 0.995
        assert 0.9 <= np.mean([covers(report.differences[name], truth - logged) for report in reports]) < 0.995
    assert ope(policy, subsampled(log, 0, "click")).ips.low > 3 * truth


def test_a_group_counts_once():
    # Each user's rows are copies, so they say no more than one does.
    log = bandit(400, seed=0)
    copies = {name: np.repeat(column, 25) for name, column in (log | {"user": np.arange(400)}).items()}
    once = ope("uniform", log, propensity="p").ips.error
    assert ope("uniform", copies, propensity="p", group="user").ips.error == pytest.approx(once, rel=0.05)
    assert ope("uniform", copies, propensity="p").ips.error == pytest.approx(once / 5, rel=0.05)


def test_the_reward_model_narrows_the_doubly_robust_interval():
    log, x = bandit(5000, seed=0), np.random.default_rng(1).normal(size=5000)
    report = ope("uniform", log | {"x": x, "reward": 5 + x * (2 * log["action"] - 1)}, propensity="p", features="x")
    assert report.dr.error < report.snips.error / 3
    assert report.dr.value == pytest.approx(5, abs=0.03)


def test_episodes_are_scored_by_their_discounted_return():
    # The second step pays 1 if both steps took action 1. For the uniform policy that is .5 · ¼.
    log = bandit(40_000, seed=0) | {"visit": np.arange(40_000) // 2}
    log["reward"] = np.stack([np.zeros(20_000), log["action"].reshape(-1, 2).all(1)], 1).ravel()
    report = ope("uniform", log, propensity="p", episode="visit", gamma=0.5)
    assert [report.ips.value, report.snips.value, report.dr.value] == pytest.approx([0.125] * 3, abs=0.013)
    assert (report.logged.value, report.verdict) == (pytest.approx(0.02, abs=0.003), "better")
    with pytest.raises(graftrl.GraftError, match=r"row 2, column 'w': evaluation needs one weight for a whole episode"):
        ope("uniform", log | {"w": np.arange(40_000) + 1}, propensity="p", episode="visit", weight="w")


@pytest.mark.parametrize(
    ("log", "settings", "verdict", "words"),
    [
        (bandit(5000, 0), {}, "better", "The policy is better"),
        (bandit(5000, 0, chances=(0.3, 0.1)), {}, "worse", "The policy is worse"),
        (bandit(5000, 0, shown=(0.5, 0.5)), {}, "inconclusive", "may well be 0"),
        (bandit(5000, 0, chances=(0, 0.01)), {}, "inconclusive", "rest on about"),
        (bandit(5000, 0, chances=(0, 0)), {}, "inconclusive", "rest on about 0 rewards"),
        (bandit(2000, 0, shown=(0.998, 0.002)), {}, "inconclusive", "effective sample size is only"),
        (bandit(5000, 0), {"actions": "2"}, "inconclusive", "33% of the policy's choices are actions that the log"),
        (bandit(5000, 0) | {"p": np.full(5000, 0.1)}, {}, "inconclusive", "the mean of π/b is 5"),
        (bandit(5000, 0) | {"day": np.arange(5000) % 7}, {"group": "day"}, "inconclusive", "only 7 independent"),
        (bandit(1, 0), {}, "inconclusive", "only 1 independent"),
    ],
)
def test_the_verdict_says_what_the_data_can_bear(log, settings, verdict, words):
    report = ope("uniform", log, propensity="p", **settings)
    assert (json.loads(json.dumps(report.summary(), allow_nan=False))["verdict"], report.policy) == (verdict, "uniform")
    assert words in str(report)


def test_an_action_that_the_policy_lacks_has_probability_zero(notices):
    policy = TablePolicy(graftrl.make("bc", data={"action": ["a"]}).module)
    report = ope(policy, {"action": ["a", "new"], "r": [1, 1], "p": [0.25, 0.75]}, reward="r", propensity="p")
    assert report.ips.value == 2
    assert "actions that the policy does not know" in notices()[-1]
    nothing = ope(policy, {"action": ["new"] * 2, "r": [1, 1], "p": [1, 1]}, reward="r", propensity="p")
    assert (nothing.summary()["snips"], nothing.ess, nothing.verdict) == (None, 0, "inconclusive")


def test_a_log_without_propensities_cannot_be_scored():
    with pytest.raises(graftrl.GraftError, match="propensity=COLUMN"):
        ope("uniform", SMALL)


def test_steps_without_episodes_are_not_scored_as_single_rows():
    log = {"action": [0, 1], "reward": [0, 1], "p": [0.5, 0.5], "t": [0, 1]}
    with pytest.raises(graftrl.GraftError, match="'step' would have no effect"):
        ope("uniform", log, propensity="p", step="t")
