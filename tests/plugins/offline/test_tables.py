import json
import re
import runpy
import subprocess
import sys

import hypothesis
import numpy as np
import polars
import pytest
import torch
from hypothesis import strategies

import command_line
import graftrl
from graftrl_offline import TableCollector, TablePolicy, ope
from graftrl_offline.store import EpisodeStore, RowStore
from graftrl_reinforce import Reinforce
from helpers import assert_same_state, cli

QUIET = {"seed": 0, "quiet": True}


def one_pass(data, **settings):
    """The rows that are trained on, flat."""
    collector = TableCollector(graftrl.Context(0.5, seeds=np.random.SeedSequence(0)), data=data, **settings)
    return graftrl.tree.map(lambda column: column[:, 0], collector.collect(graftrl.RLModule(collector.spaces)))


def numbered(count, **columns):
    """A log whose propensities tell its rows apart."""
    usual = {"action": np.zeros(count, int), "reward": np.arange(count) % 10 == 0}
    return usual | {"p": np.arange(1, count + 1) / 2**14} | columns


def numbers_of(rows):
    return (rows["propensity"] * 2**14 - 1).long().numpy()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, example):
    """A run on a file, and the file."""
    folder = tmp_path_factory.mktemp("table")
    polars.DataFrame(example.simulate(60_000, seed=0)[0]).write_csv(folder / "log.csv")
    columns = [f"{name}={column}" for name, column in example.COLUMNS.items()]
    options = ["--data", "log.csv", "--out", "run", "--seed", 0, "epochs=2", "features=segment,age"]
    done = cli("train", "reinforce", *options, *columns, cwd=folder)
    assert "The policy is better than the logging policy" in done.stderr, done.stderr
    return folder / "run", folder / "log.csv"


@hypothesis.given(strategies.lists(strategies.integers(1, 40), min_size=1, max_size=6), strategies.integers(1, 50))
def test_a_pass_deals_each_row_once_and_keeps_episodes_whole(counts, size):
    rng, ids = np.random.default_rng(0), np.arange(sum(counts))
    rows = RowStore(rng)
    for block in np.split(ids, np.cumsum(counts)):
        rows.add({"id": block, "twice": {"wide": np.stack([block, block], 1).astype(np.float32)}})
    dealt = [rows.read(part) for part in rows.plan(rng, size)]
    assert sorted(np.concatenate([part["id"] for part in dealt])) == ids.tolist()
    assert all((part["id"] == part["twice"]["wide"].T).all() and len(part["id"]) <= size for part in dealt)

    ends = np.isin(ids + 1, np.cumsum(counts))
    episodes = EpisodeStore({"id": ids, "terminated": ends, "truncated": ends & False})
    dealt = [episodes.read(part) for part in episodes.plan(rng, size)]
    assert sorted(np.concatenate([part["id"] for part in dealt])) == ids.tolist()
    assert all(part["terminated"][-1] and (np.diff(part["id"]) == 1)[~part["terminated"][:-1]].all() for part in dealt)


def test_each_rollout_of_a_sorted_log_is_a_sample_of_all_of_it():
    store, rng = RowStore(np.random.default_rng(0)), np.random.default_rng(1)
    for block in np.split(np.arange(100_000), 10):
        store.add({"id": block})
    passes = [[store.read(part)["id"] for part in store.plan(rng, 2000)] for _ in range(2)]
    for rollout in passes[0]:
        assert np.histogram(rollout, 20, (0, 100_000))[0] == pytest.approx(100, abs=50)
    assert np.isin(passes[0][0], passes[1][0]).mean() < 0.5


def test_subsampling_keeps_every_reward_and_the_total_weight_and_follows_the_holdout():
    log = numbered(10_000, w=np.full(10_000, 2))
    full = one_pass(log, propensity="p", weight="w")
    some = one_pass(log, propensity="p", weight="w", keep_negatives=0.25)
    assert len(full["weight"]) == pytest.approx(8000, rel=0.02)
    assert set(numbers_of(some)) < set(numbers_of(full))
    assert some["reward"].sum() == full["reward"].sum()
    assert torch.equal(some["weight"], torch.where(some["reward"] > 0, 2.0, 8.0))
    assert some["weight"].sum().item() == pytest.approx(full["weight"].sum().item(), rel=0.07)
    collector = TableCollector(data=log, propensity="p", keep_negatives=0.25)
    report = collector.evaluate(graftrl.make("reinforce", data=log, propensity="p").module)
    assert report.rows == 10_000 - len(full["weight"])


def test_a_group_is_held_out_whole_and_lends_nothing_to_the_encoding():
    user = np.arange(2000) % 100
    log = numbered(2000, user=user)
    seen = user[numbers_of(one_pass(log, propensity="p", group="user"))]
    assert set(np.bincount(seen)) == {0, 20}
    encoding = TableCollector(data=log, propensity="p", group="user", categories="user").encoding
    assert set(encoding.categories["user"]) == set(map(str, seen))


STEPS = {
    "visit": ["b", "a", "a", "b", "a"],
    "step": [2, 3, 1, 1, 2],
    "x": [2, 3, 1, 1, 2],
    "action": [0] * 5,
    "reward": [0, 4, 1, 0, 2],
}
EPISODES = {"episode": "visit", "step": "step", "features": "x"}


def test_steps_are_put_in_order_and_returns_stay_in_their_episode():
    rows = one_pass(STEPS, **EPISODES)
    assert sorted(graftrl.returns.discounted(rows, 0.5).tolist()) == [0, 0, 3, 4, 4]
    going = ~rows["terminated"]
    assert torch.equal(rows["next_obs"]["numbers"][going], rows["obs"]["numbers"][going.roll(1)])
    assert rows["discount"].tolist() == (0.5 * going).tolist()
    # An episode with any reward is kept whole.
    assert sorted(one_pass(STEPS, keep_negatives=1e-6, **EPISODES)["reward"].tolist()) == [1, 2, 4]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([2, 4, 1, 1, 2], "row 2, column 'step': the episode 'a' lacks step 3"),
        ([1, 3, 1, 1, 2], "'b' has step 1 twice"),
    ],
)
def test_an_episode_with_a_step_too_few_or_too_many_is_named(steps, message):
    with pytest.raises(graftrl.GraftError, match=message):
        one_pass(STEPS | {"step": steps}, **EPISODES)


def test_propensities_undo_the_logging_policys_bias():
    # "rare" pays twice as often, but "common" was shown nine times as often, and has more clicks in all.
    rng = np.random.default_rng(0)
    rare = rng.random(5000) < 0.1
    log = {"action": np.where(rare, "rare", "common"), "reward": rng.random(5000) < np.where(rare, 0.6, 0.3)}
    log["p"] = np.where(rare, 0.1, 0.9)

    def choice(**settings):
        run = graftrl.make("reinforce", data=log, epochs=8, lr=0.02, centre_returns=False, **settings, **QUIET)
        return TablePolicy(run.train().module).act({})

    assert (choice(), choice(propensity="p")) == ("common", "rare")


def test_the_shared_scorer_ranks_an_action_that_was_never_logged():
    rng = np.random.default_rng(0)
    affinity, action = rng.normal(size=(8000, 11)), rng.integers(10, size=8000)
    log = {f"user-item_affinity_{item + 5}": affinity[:, item] for item in range(11)}
    log |= {"action": action + 5, "reward": affinity[np.arange(8000), action] > 1}
    settings = {"action_features": "user-item_affinity_*", "actions": "15", "centre_returns": False}
    run = graftrl.make("reinforce", data=log, epochs=3, **settings, **QUIET).train()
    policy = TablePolicy(run.module)
    assert np.mean(np.array(policy.act(log)) == affinity.argmax(1) + 5) > 0.75
    assert policy.act({name: 3.0 * name.endswith("15") for name in log}) == 15


@pytest.mark.parametrize(
    ("mask", "columns", "row"),
    [
        ("ok_*", {"ok_a": [1, 0, 1], "ok_b": [True] * 3, "ok_c": [0, 1, 1]}, {"ok_a": 0, "ok_b": 1, "ok_c": 1}),
        ("shown", {"shown": [["a", "b"], ["b", "c"], ["a", "b", "c"]]}, {"shown": ["c", "b"]}),
        ("shown", {"shown": ["a|b", '["b", "c"]', "c, b, a"]}, {"shown": "b|c"}),
    ],
)
def test_masks_hold_in_training_acting_and_evaluation(mask, columns, row):
    log = {"action": ["a", "b", "c"], "reward": [1, 0, 0], "p": [0.25, 0.5, 1]} | columns
    rows = one_pass(log, mask=mask, propensity="p", holdout=0)
    assert rows["action_mask"][rows["action"].argsort()].int().tolist() == [[1, 1, 0], [0, 1, 1], [1, 1, 1]]
    assert ope("uniform", log, mask=mask, propensity="p").ips.value == pytest.approx(0.5 / 0.25 / 3)

    policy = TablePolicy(graftrl.make("reinforce", data=log, mask=mask, **QUIET).train().module)
    assert policy.probabilities(row)["a"] == 0
    assert {label for label, _ in policy.top_k(row, 3)} == {"b", "c"}
    assert policy.act({}, mask=["c", "a"]) == "a"
    with pytest.raises(graftrl.GraftError, match="has no column"):
        policy.act({})
    with pytest.raises(graftrl.GraftError, match=r"row 2, column 'action': the action must be one that .* allows"):
        one_pass(log | {"action": ["b", "a", "c"]}, mask=mask)


def test_a_saved_policy_acts_on_raw_rows(trained):
    policy = graftrl.load_policy(trained[0])
    row = {"segment": "regular", "age": 20, "unrelated": None}
    chances = policy.probabilities(row)
    assert (list(chances), sum(chances.values())) == (["book", "film", "game", "song", "toy"], pytest.approx(1))
    assert policy.top_k(row, 2) == sorted(chances.items(), key=lambda item: -item[1])[:2]
    assert policy.act(row) == "game"
    rows = [row, {"segment": " new", "Age": "69.5"}]
    assert policy.act(rows) == policy.act(polars.DataFrame({"segment": ["regular", "new"], "age": [20.0, 69.5]}))
    assert policy.act(rows) == ["game", "book"]
    for bad, message in [({"age": 3}, "no column 'segment'"), (row | {"age": None}, "'age': the cell is empty")]:
        with pytest.raises(graftrl.GraftError, match=message):
            policy.act(bad)


def test_a_clone_draws_as_the_log_did_and_treats_a_new_category_as_any():
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 6000, p=[0.6, 0.3, 0.1])
    run = graftrl.make(
        "bc", data={"kind": kind, "action": kind * 10}, categories="kind", epochs=20, lr="0.01..0", **QUIET
    )
    policy = TablePolicy(run.train().module)
    assert policy.act([{"kind": 2}, {"kind": "1"}, {"kind": 0.0}]) == [20, 10, 0]
    chances = policy.probabilities({"kind": "never seen"})
    assert chances == pytest.approx({0: 0.6, 10: 0.3, 20: 0.1}, abs=0.07)
    torch.manual_seed(0)
    drawn = policy.act([{"kind": "never seen"}] * 4000, deterministic=False)
    assert np.bincount(drawn)[::10] / 4000 == pytest.approx(list(chances.values()), abs=0.03)


def test_training_ends_with_the_held_out_evaluation_which_eval_repeats_under_any_seed(trained):
    kept = json.loads((trained[0] / "ope.json").read_text())
    assert kept.pop("steps") == 2 * (60_000 - kept["rows"])
    assert (kept["policy"], kept["verdict"]) == ("greedy", "better")
    assert graftrl.evaluate(trained[0], seed=5).summary() == kept
    assert "not as it was in training" in str(graftrl.evaluate(trained[0], holdout_seed=1))
    assert "trained on this log" in str(ope(*trained))


def test_ope_on_the_command_line_takes_its_columns_from_the_run(trained, example, tmp_path):
    log, chances = example.simulate(30_000, seed=1)
    polars.DataFrame(log).rename({"click": "bought"}).write_parquet(tmp_path / "new.parquet")
    options = ["--data", tmp_path / "new.parquet", "reward=bought", "--stochastic", "--json"]
    found = json.loads(command_line.run("ope", trained[0], *options)[1])
    policy = np.array([list(row.values()) for row in graftrl.load_policy(trained[0]).probabilities(log)])
    ratio = policy[np.arange(30_000), np.searchsorted(example.ITEMS, log["item"])] / log["propensity"]
    assert found["policy"] == "stochastic"
    assert found["ips"] == pytest.approx(np.mean(ratio * log["click"]), rel=1e-5)
    assert found["snips"] == pytest.approx(np.average(log["click"], weights=ratio), rel=1e-5)
    assert found["ess"] == pytest.approx(ratio.sum() ** 2 / np.square(ratio).sum(), rel=1e-5)
    assert found["dr"] == pytest.approx((policy * chances).sum(1).mean(), abs=0.012)


def test_a_run_resumes_bit_for_bit_but_not_on_other_data(example, tmp_path):
    log, _ = example.simulate(3000, seed=0)
    settings = example.COLUMNS | {"features": "*", "keep_negatives": 0.5, "epochs": 3, "rollout_steps": 500} | QUIET
    whole = graftrl.make("reinforce", data=log, baseline=True, **settings).train()
    graftrl.make("reinforce", data=log, baseline=True, out=tmp_path, **settings).train(until=1500)
    with pytest.raises(graftrl.GraftError, match=r"The log.* has changed"):
        graftrl.load(tmp_path, data=log | {"click": 1 - log["click"]})
    assert_same_state(graftrl.load(tmp_path, data=log, quiet=True).train().state_dict(), whole.state_dict())


def test_a_run_that_starts_from_another_keeps_its_encoding(trained, example, notices):
    log, _ = example.simulate(500, seed=3)
    log["segment"][:300] = "fan"
    run = graftrl.make("reinforce", data=log, init_from=trained[0], features="age,segment", **example.COLUMNS)
    assert TablePolicy(run.module).probabilities(log) == graftrl.load_policy(trained[0]).probabilities(log)
    with pytest.raises(graftrl.GraftError, match="features are not those"):
        graftrl.make("reinforce", data=log, init_from=trained[0], features="age", **example.COLUMNS)
    graftrl.make("reinforce", data=log, init_from=trained[0], actions="novelty", **example.COLUMNS)
    assert "does not get 'novelty'" in notices()[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holdout": 0.3}, "holdout.*no effect"),
        ({"step": "p"}, "step.*no effect"),
        ({"steps": 10, "epochs": 2}, "Give one of them"),
        ({"reward": None}, "needs rewards"),
        ({"off_policy": True}, "propensity=COLUMN"),
        ({"memory": "gru"}, "cannot have memory"),
        ({"weight": "zero"}, "no row with any weight"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(graftrl.GraftError, match=message):
        graftrl.make("reinforce", data=numbered(20, zero=[0] * 20), **settings, **QUIET).train()


def test_an_algorithm_whose_collector_takes_data_keeps_it():
    class Prompts(graftrl.GymCollector):
        class Config(graftrl.GymCollector.Config):
            data: str

    class Own(Reinforce):
        defaults = {"collector": Prompts}

    assert type(graftrl.make(Own, "CartPole-v1", data="prompts.jsonl").collector) is Prompts


def test_the_update_on_a_table_is_captured_and_agrees_with_the_eager_one(example):
    log, _ = example.simulate(1000, seed=0)
    log |= {f"fit_{item}": np.roll(log["age"], i + 1) for i, item in enumerate(example.ITEMS)}
    settings = {"features": "*", "action_features": "fit_*", "baseline": True, "ratio_cap": 3, "epochs": 2}
    losses = [
        graftrl.make("reinforce", data=log, accelerate=mode, **settings, **example.COLUMNS, **QUIET).train().history[-1]
        for mode in ("on", "off")
    ]
    assert losses[0]["loss"] == pytest.approx(losses[1]["loss"], rel=1e-3)


def test_the_example_shows_what_the_weights_are_for(example, capsys):
    runpy.run_path(str(example.path), run_name="__main__")
    lines = [list(map(float, re.findall(r"[\d.]+", line[24:]))) for line in capsys.readouterr().out.splitlines()[2:]]
    (rows, best, *_), (fewer, truth, estimate, _, _), (_, unweighted_truth, _, low, _) = lines
    assert fewer < rows / 7
    assert truth == pytest.approx(best, rel=0.02)
    assert estimate == pytest.approx(truth, rel=0.1)
    assert low > 4 * unweighted_truth


def test_listing_commands_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "graftrl", "--help"], capture_output=True, text=True
    )
    assert {"ope", "record"} <= set(done.stdout.split())
    assert not {"torch", "numpy", "pyarrow", "minari"} & set(done.stderr.split())


def test_a_propensity_of_none_is_as_good_as_leaving_it_out():
    dumps = [
        graftrl.make("reinforce", data=numbered(20), **QUIET, **given).settings.dump()
        for given in ({}, {"propensity": "none"})
    ]
    assert dumps[0] == dumps[1]
