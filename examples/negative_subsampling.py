"""Train a recommender on a tenth of the rows that have no click, with the right weights and without.

The log is simulated, so each policy's true click rate is known, and can be set beside its estimate.
"""

import numpy as np

import graftrl
import graftrl_offline

ITEMS = ["book", "film", "game", "song", "toy"]
SEGMENTS = ["new", "casual", "regular", "fan"]
COLUMNS = {"action": "item", "reward": "click", "propensity": "propensity"}


def simulate(rows, seed):
    """A log as a dict of columns, and each row's true chance of a click on each item."""
    rng = np.random.default_rng(seed)
    segment, age = rng.integers(len(SEGMENTS), size=rows), rng.uniform(18, 70, rows)
    appeal = 1.2 * np.eye(4, 5)[segment] + (age[:, None] - 44) / 26 * [0.8, 0.4, -0.8, 0, -1.2]
    chances = 1 / (1 + np.exp(3.8 - appeal))
    # The logging policy has its favourites, whoever the user is.
    shown = np.array([0.1, 0.15, 0.15, 0.2, 0.4])
    item = rng.choice(len(ITEMS), rows, p=shown)
    log = {
        "segment": np.array(SEGMENTS)[segment],
        "age": age,
        "item": np.array(ITEMS)[item],
        "click": (rng.random(rows) < chances[np.arange(rows), item]).astype(int),
        "propensity": shown[item],
    }
    return log, chances


def true_value(policy):
    users, chances = simulate(50_000, seed=12345)
    chosen = [ITEMS.index(item) for item in policy.act(users)]
    return chances[np.arange(len(chosen)), chosen].mean()


def without_weights(log, seed):
    """The mistake: nine in ten of the rows with no click are thrown away, and nothing says so."""
    kept = (log["click"] == 1) | (np.random.default_rng(seed).random(len(log["click"])) < 0.1)
    return {name: column[kept] for name, column in log.items()}


def train(log, seed, **settings):
    """The number of rows trained on, the policy's true value, and its evaluation on held-out rows."""
    settings = COLUMNS | {"features": "segment,age", "seed": seed, "quiet": True} | settings
    with graftrl.make("reinforce", data=log, **settings) as run:
        run.train()
        return run.collector.store.size, true_value(graftrl_offline.TablePolicy(run.module)), run.evaluate()


if __name__ == "__main__":
    log, _ = simulate(500_000, seed=0)
    print(f"The logging policy's click rate is {log['click'].mean():.4f}.")
    print(f"{'':<24}{'rows':>8}{'true value':>12}   estimate [95% interval]")
    for title, data, settings in [
        ("every row", log, {}),
        ("10% kept, weighted", log, {"keep_negatives": 0.1}),
        ("10% kept, no weights", without_weights(log, seed=1), {}),
    ]:
        rows, truth, report = train(data, seed=0, **settings)
        print(f"{title:<24}{rows:>8}{truth:>12.4f}   {report.dr}")
